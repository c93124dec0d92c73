"""Names for the kinds of array that cross from one folder to another."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import dask.array
    import jax
    from anndata.abc import CSCDataset, CSRDataset
    from h5py import Dataset
    from scipy.sparse import sparray, spmatrix

# A formula that both NumPy and JAX evaluate takes these.
type Array = np.ndarray | jax.Array
# Whatever `X` or a layer may be. Only `_counts` asks which.
type Matrix = np.ndarray | sparray | spmatrix | dask.array.Array | Dataset | CSRDataset | CSCDataset
