"""Reading a stored fit, and replacing it."""

import numpy as np

from .._models import Fit, Plan, model_for
from .._normalise._depth import Depth
from ._commit import Key, Values
from ._depth_records import Normalised, depth_values
from ._schema import PRIVATE, Entry, fields_of, is_fit, is_intact, keys_of, plain, values_of

FIT_IDS: Key = PRIVATE["obs"], "fit_id"  # each cell's copy of the number in `uns`
_SAME_DEPTH = 1e-12  # relative; a CSV file can change a float's last digit


class NoFitError(Exception):
    """Says why an entry has no fit that can be used."""


def fit_of(entry: Entry, depth: Depth | None) -> tuple[Fit, Depth]:
    """Rule 6. Return the entry's fit and its depths, if every cell belongs to it."""
    key = entry.owner
    uns = entry.uns
    mixed = f"Not all cells belong to the fit under {key!r}"
    if not is_fit(uns):
        raise NoFitError(f"There is no fit under {key!r}")
    if "outdated" in uns:
        raise NoFitError(f"The fit under {key!r} is of other counts or genes than `nv.pp.normalize` last used")
    if not is_intact(uns) or _has_cells_of_other_fits(entry):
        raise NoFitError(mixed)

    model = model_for(Plan.from_params(plain(uns["params"])))
    fields, lost = fields_of(entry, model)
    if lost or depth is None or depth.seed is None or depth.gene_seed is None:
        missing = lost[0] if lost else "its depths"
        raise NoFitError(f"The fit under {key!r} has lost {missing}, as happens in `concat`")
    if not np.allclose(depth.reference, plain(uns["reference_depth"]), rtol=_SAME_DEPTH, atol=0):
        raise NoFitError(mixed)
    return model(**fields), depth


def _has_cells_of_other_fits(entry: Entry) -> bool:
    if FIT_IDS not in entry.values:  # `concat` has dropped them, or the fit is older than they are
        return False
    return bool((entry.values[FIT_IDS] != plain(entry.uns.get("fit_id", np.nan))).any())


def fit_values(entry: Entry, fit: Fit, depth: Depth) -> Values:
    """Return what to write for a fit, with `None` for all that it replaces."""
    key = entry.owner
    lasting = {embedding_key(key), *keys_of(Normalised, key), *_inputs(fit)}
    values = depth_values(depth, key) | values_of(fit, key)
    values["uns", key]["reference_depth"] = float(depth.reference[0])
    values[FIT_IDS] = fit.fit_id
    replaced = (entry.owned | entry.values.keys()) - values.keys() - lasting
    return values | dict.fromkeys(sorted(replaced))


def embedding_key(key: str) -> Key:
    """Return the key of the embedding, which only another embedding replaces."""
    return "obsm", f"X_{key}"


def _inputs(fit: Fit) -> list[Key]:
    """Return the columns that the fit has read, any of which an earlier one may have written."""
    keys = [("obs", name) for name in Plan.from_params(fit.params).label_columns]
    for argument in ("mask_var", "mask_embedding", "spike_ins"):
        if fit.params.get(argument):
            keys.append(("var", fit.params[argument]))
    return keys
