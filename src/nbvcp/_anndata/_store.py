"""How a fit is written, and read back."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from anndata import AnnData

from .._models import Fit, Plan, model_for
from .._normalise._depth import Depth
from . import _format_1 as format_1
from ._commit import Key, check_target
from ._depths import depth_values, read_depth
from ._ledger import Ledger
from ._locating import mixed_references
from ._schema import FORMAT, X_UNITS, has_fit, keys_of, layer_keys, plain, read_fields, values_of


class NoFitError(ValueError):
    """No whole fit is stored, or not one that covers all the cells."""


def check_fit_target(
    adata: AnnData, key: str, model: type[Fit], outputs: list[str], layer: str | None, *, copy: bool
) -> None:
    """Refuse, before any work, a fit that could not be written without loss."""
    check_target(adata, key, copy=copy)
    ledger = Ledger(adata)
    if ("layers", layer) in ledger.owned(key):
        raise ValueError(f"The counts in layer {layer!r} would be overwritten: choose another `key_added`.")
    ledger.check(key, [*keys_of(model, key, optional=False), *keys_of(Depth, key), *layer_keys(key, outputs)])


def write_fit(
    adata: AnnData, key: str, fit: Fit, depth: Depth, layers: dict[str, Any], *, made_x: bool, inputs: Iterable[Key]
) -> str:
    """Replace what we had stored under `key`, but for the `inputs` of this fit, and describe what was added."""
    ledger = Ledger(adata)
    values: dict[Key, Any] = dict.fromkeys(ledger.owned(key) - {*inputs, ("obs", key + X_UNITS)})
    values |= depth_values(ledger, key, depth, made_x=made_x) | values_of(fit, key)
    values["uns", key] |= {"fit_id": int(fit.fit_id[0]), "reference_depth": float(depth.reference[0])}
    return ledger.write(adata, key, values | dict(zip(layer_keys(key, layers), layers.values(), strict=True)))


def read_fit(adata: AnnData, key: str) -> tuple[Fit, Depth]:
    """Return the stored fit and its depths, for the cells and genes that the object now has."""

    def unusable(reason: str) -> NoFitError:
        call = "nv.tl.nbvcp(adata)" if key == "nbvcp" else f"nv.tl.nbvcp(adata, key_added={key!r})"
        return NoFitError(f"{reason}: run `{call}` first. {mixed_references(adata)}".strip())

    if not has_fit(adata, key):
        raise unusable(f"There is no fit under {key!r}")
    uns, depth = plain(adata.uns[key]), read_depth(adata, key)
    if uns["format"] > FORMAT:
        raise ValueError(f"The fit under {key!r} has format {uns['format']}, which needs a newer nbvcp.")
    if uns.get("outdated"):
        raise unusable(f"The fit under {key!r} is of other counts or genes than `nv.pp.normalize` last used")
    model = model_for(Plan.from_params(uns["params"]))
    fields = read_fields(adata, model, key, uns)
    if uns["format"] == 1 and depth and {"relative_capture", "r", "r_sd"} <= fields.keys():
        fields |= format_1.fit_fields(adata, key, fields, depth.total)
    lost = [place.stored_name(key, name) for name, place in model.places() if not place.optional and name not in fields]
    if lost or depth is None or depth.seed is None or depth.gene_seed is None:
        raise unusable(f"The fit under {key!r} has lost {lost[0] if lost else 'its depths'}, as happens in `concat`")
    if np.any(depth.reference != uns["reference_depth"]) or np.any(fields["fit_id"] != uns["fit_id"]):
        raise unusable(f"Not all cells belong to the fit under {key!r}")
    return model(**fields), depth
