"""Names for the kinds of array that cross from one folder to another."""

from typing import TYPE_CHECKING, TypeAlias, TypeVar

import numpy as np

if TYPE_CHECKING:
    import dask.array
    import jax
    from anndata.abc import CSCDataset, CSRDataset
    from h5py import Dataset
    from scipy.sparse import sparray, spmatrix

# A formula that both NumPy and JAX evaluate takes these.
Array: TypeAlias = "np.ndarray | jax.Array"
ArrayT = TypeVar("ArrayT", bound=Array)  # where the result is of the same kind as the argument
# Whatever `X` or a layer may be. Only `_counts` asks which.
Matrix: TypeAlias = "np.ndarray | sparray | spmatrix | dask.array.Array | Dataset | CSRDataset | CSCDataset"
