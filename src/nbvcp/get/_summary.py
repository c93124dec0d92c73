"""Depth by sample, for a methods section."""

from functools import partial

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._analysis._cells import cells_of_samples
from .._anndata import _reading as read
from .._anndata._depths import Measured, measure, recall
from .._anndata._locating import candidate_layers, counts_layer
from .._anndata._store import Stored, read_stored
from .._base._docs import documented
from .._counts import Summary, with_values
from .._normalise._reference import default_reference_depth


@documented
def summary(
    adata: AnnData, groupby: str | None = None, *, layer: str | None = None, key: str = "nbvcp"
) -> pd.DataFrame:
    """Describe how deeply each sample was measured. It needs no fit, and nothing in it rests on an assumed scale.

    Parameters
    ----------
    adata
        An object that holds raw UMI counts.
    groupby
        A column of `obs`, such as the sample. By default all cells are described together.
    key
        The key of the fit or normalisation whose reference depth is reported. Without one, it is the default.
    {layer}

    Returns
    -------
    One row a group, with these columns.

    `cells`, `barcodes`
        How many cells there are, and how many near-empty barcodes, which the other columns leave out. Each group is
        judged alone, and shallow rows count as cells unless they are clearly barcodes.
    `median_molecules`, `median_genes`
        The median UMIs and detected genes of a cell. Genes that have been dropped still count in the first only.
    `relative_capture`
        The mean total over that of all cells. It is a ratio between samples and no efficiency, and includes any
        difference in the cells' size.
    `reference_depth`, `share_below_reference`
        The depth to which the layers bring cells, and the share of cells that have fewer UMIs.

    Examples
    --------
    >>> import nbvcp as nv
    >>> int(nv.get.summary(nv.datasets.pbmc(), "label").loc["CD19+ B", "cells"])
    95
    """
    stored = read_stored(adata, key)
    codes, names = read.group_labels(adata, groupby)
    statistics, depth = _as_last_used(stored, layer)
    if depth.reference is None:
        depth = depth.at(default_reference_depth(depth.total))

    rows = pd.DataFrame(
        {
            "total": depth.total,
            "genes": statistics.reduce(partial(_detected, depth.genes)).cells["genes"],
            "reference": depth.reference,
            "below": depth.total < depth.reference,
        }
    )
    above_floor = cells_of_samples(depth.total, codes)
    grouped = rows[above_floor].groupby(codes[above_floor])
    columns = {
        "cells": pd.Series(np.bincount(codes[above_floor], minlength=len(names))),
        "barcodes": pd.Series(np.bincount(codes[~above_floor], minlength=len(names))),
        "median_molecules": grouped["total"].median(),
        "median_genes": grouped["genes"].median(),
        "relative_capture": grouped["total"].mean() / depth.total[above_floor].mean(),
        "reference_depth": grouped["reference"].median(),
        "share_below_reference": grouped["below"].mean(),
    }
    index = pd.Index(["all"] if groupby is None else names, name=groupby)
    return pd.DataFrame(columns).set_axis(index)


def _as_last_used(stored: Stored, layer: str | None) -> Measured:
    """Measure the genes that an earlier call used, and keep its reference depth if these are its counts."""
    record = stored.depth or next(iter(stored.known_depths), None)
    if record is None:
        return measure(stored, counts_layer(stored, layer))
    if layer is None:
        layer = next(candidate_layers(stored, record), None) if stored.fit else counts_layer(stored, None)
    return recall(stored, record, layer) or measure(stored, layer, record.genes)


def _detected(genes: np.ndarray, block: sparse.csr_array) -> Summary:
    is_detected = with_values(block, np.ones(block.nnz, dtype=np.int32))
    return Summary({"genes": is_detected @ genes}, {})
