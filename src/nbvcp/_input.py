"""Reading the user's side of an AnnData object: counts, masks, labels and selections."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from . import _messages as messages
from ._counts import Counts, NotCountsError, Summary, open_counts
from ._options import MAX_GROUPS

type Selection = str | int | slice | Sequence[Any] | set[str] | np.ndarray | pd.Index | pd.Series | None

UNLABELLED = "(unlabelled)"


def table(frame: Any) -> pd.DataFrame:
    """Return `obs` or `var` as a data frame; those of a lazily read object are not."""
    return frame if isinstance(frame, pd.DataFrame) else frame.to_memory()


def column(adata: AnnData, axis: str, name: Any, argument: str) -> pd.Series:
    """Return the column of `obs` or `var` that `argument` names."""
    frame = getattr(adata, axis)
    if not isinstance(name, str) or name not in frame.columns:
        raise KeyError(
            f"`{argument}` must name a column of `adata.{axis}`, one of {list(frame.columns)}; got {name!r}."
        )
    return table(frame[[name]])[name]


def matrix_of(adata: AnnData, layer: str | None) -> Any:
    """Return `X` or a layer."""
    if not isinstance(adata, AnnData):
        raise TypeError(f"Expected an AnnData object, not {type(adata).__name__}.")
    if layer is not None and layer not in adata.layers:
        raise KeyError(f"There is no layer {layer!r}; the layers are {_layer_names(adata)}.")
    matrix = adata.X if layer is None else adata.layers[layer]
    if matrix is None:
        raise ValueError(f"`adata.X` is empty. {_where_counts_are(adata, layer)}")
    if 0 in adata.shape:
        raise ValueError(f"There are no molecules: the matrix has {adata.n_obs} cells and {adata.n_vars} genes.")
    return matrix


@contextmanager
def reading_counts(adata: AnnData, layer: str | None) -> Iterator[Counts]:
    """Open the counts. If a pass finds that they are none, say where the counts may be."""
    counts = open_counts(matrix_of(adata, layer))
    try:
        yield counts
    except NotCountsError as error:
        name = "`adata.X`" if layer is None else f"`adata.layers[{layer!r}]`"
        remedy = f"{_where_counts_are(adata, layer)} {mixed_references(adata)}".strip()
        raise ValueError(f"Raw UMI counts are needed, but {name} {error} {remedy}") from None


def mixed_references(adata: AnnData) -> str:
    """Describe how to mend an object whose cells were normalised to different depths; empty if they were not."""
    for name in adata.obs.columns:
        if isinstance(name, str) and name.endswith("_reference_depth"):
            depths = column(adata, "obs", name, name).dropna().unique()
            if len(depths) > 1:
                return (
                    f"These cells were normalised apart, to reference depths from {min(depths):,.0f} to "
                    f"{max(depths):,.0f} UMIs (`obs[{name!r}]`), so their values are in different units. Run "
                    "`nv.pp.normalize` (to mend `X`) or `nv.tl.nbvcp` (the layers) once on the counts of all of them."
                )
    return ""


def gene_mask(adata: AnnData, mask_var: Any) -> np.ndarray:
    """Return the features to fit: those asked for, or else gene expression."""
    if mask_var is None:
        return _gene_expression(adata)
    mask = np.asarray(column(adata, "var", mask_var, "mask_var") if isinstance(mask_var, str) else mask_var)
    if mask.dtype != bool or mask.shape != (adata.n_vars,):
        raise ValueError(f"`mask_var` must hold True or False for each of the {adata.n_vars} genes.")
    if not mask.any():
        raise ValueError("`mask_var` selects no genes.")
    return mask


def spike_amounts(adata: AnnData, name: str) -> np.ndarray:
    """Return each feature's input molecules per cell, with NaN for ordinary genes."""
    values = column(adata, "var", name, "spike_ins")
    if values.dtype.kind in "iuf":
        amounts = values.to_numpy(dtype=float, na_value=np.nan)
        known = amounts[~np.isnan(amounts)]
        if len(known) and np.isfinite(known).all() and (known > 0).all():
            return amounts
    raise ValueError(
        f"`var[{name!r}]` must hold a positive number of input molecules for each spike-in, and NaN for other genes."
    )


def group_labels(adata: AnnData, groupby: str) -> tuple[np.ndarray, list[str]]:
    """Return each cell's group number, and the groups' names. Cells without a label come last, as one group."""
    labels = pd.Categorical(column(adata, "obs", groupby, "groupby")).remove_unused_categories()
    labels = labels.remove_categories([name for name in labels.categories if name == ""])
    codes, names = labels.codes.astype(np.int64), [str(name) for name in labels.categories]
    if len(names) > MAX_GROUPS:
        raise ValueError(f"`obs[{groupby!r}]` has {len(names):,} different values; at most {MAX_GROUPS} are supported.")
    if (codes < 0).any():
        names += [UNLABELLED] * (UNLABELLED not in names)
        codes[codes < 0] = names.index(UNLABELLED)
    return codes, names


def positions(names: pd.Index, selection: Selection, what: str) -> np.ndarray:
    """Turn names, positions, a slice or a mask into positions. A repeated name selects all that bear it."""
    everything = np.arange(len(names))
    if selection is None or isinstance(selection, slice):
        return everything[selection or slice(None)]
    chosen = np.atleast_1d(np.asarray(sorted(selection) if isinstance(selection, set) else selection))
    if not (chosen.any() if chosen.dtype == bool else len(chosen)):
        raise ValueError(f"`{what}` selects nothing.")
    if chosen.dtype.kind in "biu":
        return everything[chosen]
    found, missing = names.get_indexer_non_unique(pd.Index(chosen))
    if len(missing):
        raise KeyError(f"`{what}` has {len(missing)} unknown names, such as {chosen[missing[:5]].tolist()}.")
    return found


def require_molecules(totals: np.ndarray) -> None:
    """Refuse a matrix with nothing to fit."""
    if not totals.any():
        raise ValueError("There are no molecules: every count of the chosen genes is zero.")


def _gene_expression(adata: AnnData) -> np.ndarray:
    everything = np.ones(adata.n_vars, dtype=bool)
    if "feature_types" not in adata.var.columns:
        return everything
    kinds = column(adata, "var", "feature_types", "feature_types")
    genes = kinds.astype(str).str.lower().isin(["gene expression", "gex"]).to_numpy()
    mask = genes | kinds.isna().to_numpy()
    if mask.all() or not genes.any():
        return everything
    others = ", ".join(map(str, kinds[~mask].unique()))
    messages.info(f"    using the {mask.sum():,} gene expression features only, not the {(~mask).sum():,} of: {others}")
    return mask


def _layer_names(adata: AnnData) -> list[str]:
    return [name for name in dict(adata.layers) if name is not None]


def _where_counts_are(adata: AnnData, tried: str | None) -> str:
    places = {f"`layer={name!r}`": adata.layers[name] for name in _layer_names(adata) if name != tried}
    if tried is not None and adata.X is not None:
        places["`layer=None`, for `adata.X`"] = adata.X
    if adata.raw is not None:
        places["`adata.raw.to_adata()`, for `.raw`"] = adata.raw.X
    found = [advice for advice, matrix in places.items() if "_resampled'" not in advice and holds_counts(matrix)]
    if found:
        return f"Counts are in this object: pass {' or '.join(found)}."
    return "No layer or `.raw` holds counts: load the raw counts, or round these if they are only estimated counts."


def holds_counts(matrix: Any) -> bool:
    """Tell whether every value is a count."""
    try:
        open_counts(matrix).reduce(lambda _: Summary({}, {}))
    except (NotCountsError, TypeError):
        return False
    return True
