"""Opening a matrix of any container type."""

from functools import partial
from typing import TYPE_CHECKING, TypeGuard

import h5py
import numpy as np
import zarr
from anndata.abc import CSCDataset, CSRDataset

from .._base._types import Matrix
from ._backed import BackedCounts
from ._blocks import LocalCounts
from ._checks import Converter, as_block
from ._csr import is_sparse
from ._interface import Counts

if TYPE_CHECKING:
    import dask.array


def open_counts(matrix: Matrix, fractional: np.ndarray | bool = False) -> Counts:
    """Wrap a NumPy, JAX, SciPy, backed or Dask matrix. `fractional` marks the columns that may hold fractions."""
    return open_with(matrix, partial(as_block, fractional=fractional))


def open_with(matrix: Matrix, convert: Converter) -> Counts:
    """Wrap a matrix whose pieces `convert` turns into blocks."""
    if np.dtype(matrix.dtype).kind not in "biuf":
        raise TypeError(f"Counts must be real numbers, but the matrix has dtype {matrix.dtype}.")
    if is_dask(matrix):
        from ._dask import DaskCounts

        return DaskCounts(matrix, convert)
    if isinstance(matrix, h5py.Dataset | zarr.Array | CSRDataset | CSCDataset):
        return BackedCounts(matrix, convert)
    return LocalCounts(matrix if is_sparse(matrix) else np.asarray(matrix), convert)


def is_dask(matrix: Matrix) -> TypeGuard[dask.array.Array]:
    """Tell without importing Dask, which is optional."""
    return hasattr(matrix, "__dask_graph__")
