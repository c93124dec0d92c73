"""Which keys an owner wrote, and what it summed, where no private array says so.

Format 2 listed that in a column of JSON. Format 1 did not, and nor do tables that were copied without `obsm`.
"""

import json
from typing import Any, NamedTuple

import numpy as np
from anndata import AnnData

from .._analysis._goodness import Goodness
from .._analysis._layers import OUTPUTS
from .._base._options import Priors
from .._models import MODELS, Plan, model_for
from .._normalise._depth import Depth
from ._commit import Key
from ._depth_records import X_UNITS
from ._private import array_key
from ._reading import column, has
from ._schema import is_fit, is_intact, keys_of, layer_key, plain

LEDGER: Key = "obs", "_nbvcp_ledger"
# The columns that are private now, and their fields.
NOW_PRIVATE = {
    ("obs", "{}_seed"): "seed",
    ("obs", "{}_fit_id"): "fit_id",
    ("obs", "{}_mass"): "mass",
    ("obs", "_{}_check"): "spot_check",
    ("var", "_{}_gene_id"): "gene_id",
    ("var", "{}_seed"): "gene_seed",
}


class Ledger(NamedTuple):
    """What format 2's column says of one owner."""

    keys: set[Key]
    notes: dict[str, Any]  # of what was summed; after `concat`, those on which all parts agree
    can_go: bool  # whether the column is there, and no other owner still needs it


def read_ledger(adata: AnnData, owner: str) -> Ledger:
    """Read the column, which after `concat` has another text for each part."""
    if not has(adata, LEDGER) or adata.n_obs == 0:
        return Ledger(set(), {}, can_go=False)
    texts = column(adata, *LEDGER, "ledger").unique()
    parts: list[dict[str, Any]] = [json.loads(text) if isinstance(text, str) else {} for text in texts]
    versions = [part.get(owner, {}) for part in parts]

    prefix = owner.split("/")[0]
    keys = set()
    notes = versions[0]
    for version in versions:
        notes = {name: note for name, note in notes.items() if version.get(name) == note}
        for attribute, names in version.get("keys", {}).items():
            keys |= {(attribute, name.replace("*", prefix)) for name in names.split()}

    others = set().union(*parts) - {owner}
    return Ledger(keys, notes, can_go=all(has(adata, array_key(other, "obs")) for other in others))


def recognised_keys(adata: AnnData, key: str) -> set[Key]:
    """Know our keys by the company that they keep, where nothing lists them."""

    def has_columns(axis: str, *suffixes: str) -> bool:
        return all(has(adata, (axis, f"{key}_{suffix}")) for suffix in suffixes)

    gene_ids = ("var", f"_{key}_gene_id")
    of_depth = keys_of(Depth, key) | {("obs", key + X_UNITS), gene_ids}
    of_fit = keys_of(Goodness, key) | {(axis, template.format(key)) for axis, template in NOW_PRIVATE}
    if is_intact(adata.uns.get(key)):
        params = valid_params(plain(adata.uns[key]["params"]))
        layers = {layer_key(key, output) for output in params["outputs"]}
        return of_depth | of_fit | layers | keys_of(model_for(Plan.from_params(params)), key)

    # Without `uns`, it may have been any model with any outputs.
    of_fit |= {layer_key(key, output) for output in OUTPUTS}
    for model in MODELS:
        of_fit |= keys_of(model, key)
    if not has_columns("obs", "fit_id"):  # only beside that column is so common a name surely not the user's
        of_fit.remove(("obs", f"{key}_group"))

    keys = of_depth if has_columns("obs", "total", "reference_depth") else {gene_ids}
    if has_columns("obs", "relative_capture", "capture_sd"):
        keys |= {(attribute, name) for attribute, name in of_fit if attribute in ("obs", "obsm", "layers")}
    if has_columns("var", "share", "r_sd"):
        keys |= {(attribute, name) for attribute, name in of_fit if attribute in ("var", "varm")}
    if is_fit(adata.uns.get(key)):
        keys.add(("uns", key))
    return keys


def valid_params(params: dict[str, Any]) -> dict[str, Any]:
    """Reset the arguments that older formats may hold although they had no effect, and that `Plan` refuses."""
    if params.get("n_factors"):
        return params | {"shared_p": True}
    if not params.get("zero_inflated"):
        priors = params["priors"] | {"gate": np.array(Priors().gate)}
        return params | {"priors": priors}
    return params
