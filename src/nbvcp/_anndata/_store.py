"""The door: what is stored under a key, as plain records, and how those are written."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from anndata import AnnData

from .._base._fields import Record
from .._models import Fit, Plan, model_for
from .._normalise._depth import MIXED_GENES, Depth, gene_ids
from ._commit import Key, check_target
from ._ledger import check_free, read_entry
from ._private import array_key, mark
from ._reading import column, gene_expression, layer_names, names
from ._schema import PRIVATE, X_UNITS, Entry, Normalised, fields_of, is_fit, keys_of, layer_key, plain, values_of

DEFAULT_KEY = "nbvcp"
_CELLS = PRIVATE["obs"]
_SAME_DEPTH = 1e-12  # relative; a CSV file can change a float's last digit


@dataclass(frozen=True, kw_only=True)
class Stored:
    """What a call can know from earlier ones, for the cells and genes that the object now has."""

    adata: AnnData
    key: str
    entry: Entry
    depth: Depth | None
    fit: Fit | None
    why_no_fit: str
    x: Normalised | None  # under whichever key
    x_units: set[Key]  # the columns that state the units of `X`; after `concat` there may be several
    known_depths: list[Depth]  # the records that may know of dropped genes: this key's, that of `X`, and the default's

    def fitted(self) -> tuple[Fit, Depth]:
        """Return the fit and its depths, or say why there is none."""
        if self.fit is None or self.depth is None:
            call = "nv.tl.nbvcp(adata)" if self.key == DEFAULT_KEY else f"nv.tl.nbvcp(adata, key_added={self.key!r})"
            raise ValueError(f"{self.why_no_fit}: run `{call}` first. {mixed_references(self.adata)}".strip())
        return self.fit, self.depth


def read_stored(adata: AnnData, key: str = DEFAULT_KEY) -> Stored:
    """Read the records under `key`, and what is known of `X`."""
    if not isinstance(adata, AnnData):
        raise TypeError(f"Expected an AnnData object, not {type(adata).__name__}.")
    if not isinstance(key, str) or not key or "/" in key:
        raise ValueError(f"`key` and `key_added` must be a name without a slash, not {key!r}.")
    x_keys = [name.removesuffix(X_UNITS) for name in map(str, adata.obs.columns) if name.endswith(X_UNITS)]
    entries = {owner: read_entry(adata, owner) for owner in dict.fromkeys([key, *x_keys, DEFAULT_KEY])}
    depths = {owner: _depth(adata, entry) for owner, entry in entries.items()}
    of_x = [_normalised(adata, entries[owner]) for owner in x_keys]
    fit, why_no_fit = _fit(entries[key], depths[key])
    return Stored(
        adata=adata,
        key=key,
        entry=entries[key],
        depth=depths[key],
        fit=fit,
        why_no_fit=why_no_fit,
        x=next(filter(None, of_x), None),
        x_units={units for owner in x_keys if (units := ("obs", owner + X_UNITS)) in entries[owner].owned},
        known_depths=[depth for depth in depths.values() if depth and not depth.estimated],
    )


def read_fit(adata: AnnData, key: str) -> tuple[Fit, Depth]:
    """Return the stored fit and its depths, to a caller that needs nothing else."""
    return read_stored(adata, key).fitted()


def _depth(adata: AnnData, entry: Entry) -> Depth | None:
    fields, lost = fields_of(entry, Depth)
    if lost:
        return None
    by_name = np.isnan(fields.get("gene_id", np.nan)).any()  # `concat` has dropped `varm`, or added genes
    if by_name:
        fields["gene_id"] = gene_ids(names(adata, "var"), gene_expression(adata))
    if np.isnan(fields.get("gene_seed", 0)).any():
        del fields["gene_seed"]
    gene_set = _common(entry, "gene_set")
    depth = Depth(
        **{name: values.astype(float if name == "reference" else np.int64) for name, values in fields.items()},
        layer=_layer_marked(adata, _common(entry, "source")),
        gene_set=MIXED_GENES if gene_set is None else int(gene_set),
        estimated=bool(_common(entry, "estimated")),
        mask_lost=bool(by_name and _common(entry, "masked") and fields["gene_id"].all()),
    )
    # Unless some gene is known by name, this may be another matrix that was only given the same cells' tables.
    unrelated = by_name and not depth.has_all_genes and depth.spot_check.any() and (depth.checked_columns() < 0).all()
    return None if unrelated else depth


def _normalised(adata: AnnData, entry: Entry) -> Normalised | None:
    fields, lost = fields_of(entry, Normalised)
    layer = _layer_marked(adata, _common(entry, "x_source")) or ("counts" if "counts" in adata.layers else None)
    return None if lost else Normalised(**fields, key=entry.owner, layer=layer)


def _fit(entry: Entry, depth: Depth | None) -> tuple[Fit | None, str]:
    """Return the fit, or else why there is none."""
    key = entry.owner
    uns = entry.values.get(("uns", key), {})
    if not is_fit(uns):
        return None, f"There is no fit under {key!r}"
    if "outdated" in uns:
        return None, f"The fit under {key!r} is of other counts or genes than `nv.pp.normalize` last used"
    if (_CELLS, "fit_id") in entry.values and _common(entry, "fit_id") != plain(uns["fit_id"]):
        return None, f"Not all cells belong to the fit under {key!r}"
    model = model_for(Plan.from_params(plain(uns["params"])))
    fields, lost = fields_of(entry, model)
    if lost or depth is None or depth.seed is None or depth.gene_seed is None:
        return None, f"The fit under {key!r} has lost {lost[0] if lost else 'its depths'}, as happens in `concat`"
    if not np.allclose(depth.reference, plain(uns["reference_depth"]), rtol=_SAME_DEPTH, atol=0):
        return None, f"Not all cells belong to the fit under {key!r}"
    return model(**fields), ""


def _common(entry: Entry, name: str) -> float | None:
    """Return the private value that every cell has, unless `concat` has joined cells that differ in it."""
    values = entry.values.get((_CELLS, name))
    return float(values[0]) if values is not None and (values == values[0]).all() else None


def _layer_marked(adata: AnnData, number: float | None) -> str | None:
    return next((name for name in layer_names(adata) if mark(("layers", name)) == number), None)


def depth_values(depth: Depth, key: str) -> dict[Key, Any]:
    """Return what to write for a record of depth. Every cell repeats what is true of all, so that it survives."""
    of_all = {
        "gene_set": depth.gene_set,
        "masked": not depth.genes.all(),
        "estimated": depth.estimated,
        "source": mark(("layers", depth.layer)),
    }
    return values_of(depth, key) | {(_CELLS, name): value for name, value in of_all.items()}


def x_values(x: Normalised) -> dict[Key, Any]:
    """Return what to write for the record of `X`."""
    return values_of(x, x.key) | {(_CELLS, "x_source"): mark(("layers", x.layer))}


def fit_values(stored: Stored, fit: Fit, depth: Depth, inputs: Iterable[Key]) -> dict[Key, Any]:
    """Return what to write for a fit, with `None` for all that it replaces. The columns that it read are kept."""
    key = stored.key
    lasting = {*inputs, ("obsm", f"X_{key}"), ("obs", key + X_UNITS), (_CELLS, "x_total"), (_CELLS, "x_source")}
    values: dict[Key, Any] = dict.fromkeys((stored.entry.owned | stored.entry.values.keys()) - lasting)
    values |= depth_values(depth, key) | values_of(fit, key)
    values["uns", key]["reference_depth"] = float(depth.reference[0])
    values[_CELLS, "fit_id"] = fit.fit_id
    return values


def layer_values(key: str, layers: Mapping[str, Any]) -> dict[Key, Any]:
    """Return what to write for these outputs."""
    return {layer_key(key, output): layer for output, layer in layers.items()}


def check_writable(
    stored: Stored, kinds: Iterable[type[Record]], outputs: Iterable[str], layer: str | None, *, copy: bool
) -> None:
    """Refuse, before any work, records and outputs that could not be written without loss."""
    key = stored.key
    check_target(stored.adata, key, copy=copy)
    if ("layers", layer) in stored.entry.owned:
        raise ValueError(f"The counts in layer {layer!r} would be overwritten: choose another `key_added`.")
    of_records = [place for kind in kinds for place in keys_of(kind, key, optional=False)]
    of_outputs = [layer_key(key, output) for output in outputs]
    check_free(stored.adata, stored.entry, [*of_records, *of_outputs, array_key(key, "var")])


def mixed_references(adata: AnnData, *, of_x: bool = False) -> str:
    """Describe how to mend an object whose cells were normalised to different depths; empty if they were not."""
    for name in adata.obs.columns:
        if isinstance(name, str) and name.endswith(X_UNITS if of_x else "_reference_depth"):
            depths = column(adata, "obs", name, name).dropna().unique()
            if len(depths) > 1:
                return (
                    f"These cells were normalised apart, to reference depths from {min(depths):,.0f} to "
                    f"{max(depths):,.0f} UMIs (`obs[{name!r}]`), so their values are in different units. Run "
                    "`nv.pp.normalize` (to mend `X`) or `nv.tl.nbvcp` (the layers) once on the counts of all of them."
                )
    return ""
