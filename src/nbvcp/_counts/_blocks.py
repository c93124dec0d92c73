"""Passes over a matrix in memory or in a backed file, one block of rows at a time."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from anndata.abc import CSCDataset, CSRDataset
from scipy import sparse

from .._base._types import Matrix
from ._checks import Converter, Piece
from ._columns import backed_csc_rows, csc_rows, n_stored
from ._csr import csr_rows, is_sparse, pick_entries, rounded_up, without_zeros
from ._interface import Counts, PerCell, Summary, merge, rows_of
from ._threads import in_threads, serial_blas

# Non-zeros in a block: small enough for the processor's cache, large enough to hide Python's overhead.
BLOCK_SIZE = 2_000_000
MAX_BLOCK_CELLS = 20_000  # bounds the per-cell scratch space where rows are nearly empty
_DENSE_INPUT_SCALE = 4  # dense entries are cheap to skip, so a block takes this many times more of them
_BACKED_CSC_SCALE = 10  # each block of a CSC file reads the whole file, so they are this many times larger
_DENSE_TEMPORARIES = 4  # about how many arrays of its own size a dense result needs, which should stay in the cache


class _CsrArrays(NamedTuple):
    """A sparse layer that is being filled."""

    data: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray


class LocalCounts(Counts):
    """Blocks are sliced from the matrix and processed by a pool of threads."""

    def __init__(self, matrix: Matrix, convert: Converter) -> None:
        if is_sparse(matrix) and matrix.format == "csc" and not matrix.has_sorted_indices:
            matrix = matrix.sorted_indices()
        self.shape = (matrix.shape[0], matrix.shape[1])
        self._matrix = matrix
        self._convert = convert
        self._row_sizes: np.ndarray | None = None  # non-zeros in each row, known after one pass
        self._checked = False  # whether a pass has found every piece in need of no check or repair

    def reduce(
        self,
        summarise: Callable[..., Summary],
        *per_cell: PerCell,
        enlarge: float = 1,
        on_block: Callable[[], object] | None = None,
    ) -> Summary:
        row_sizes = np.empty(self.shape[0], dtype=np.int64)
        repaired = []

        def work(rows: slice) -> Summary:
            piece = read_rows(self._matrix, rows)
            block = self._convert(piece, rows.start, checked=self._checked)
            row_sizes[rows] = np.diff(block.indptr)
            if not _was_canonical(piece, block):
                repaired.append(rows)
            summary = summarise(rounded_up(block), *rows_of(per_cell, rows))
            if on_block:
                on_block()
            return summary

        with serial_blas():
            summary = merge(in_threads(work, self._slices(enlarge)))
        self._row_sizes = row_sizes
        self._checked = not repaired
        return summary

    def sparse_layer(
        self, values: Callable[..., np.ndarray], *per_cell: PerCell, dtype: type = np.float32, never_zero: bool = False
    ) -> Matrix:
        if self._row_sizes is None:
            self.reduce(lambda _: Summary({}, {}))
        assert self._row_sizes is not None
        n_entries = self._row_sizes.sum()
        index_type = np.int32 if n_entries < 2**31 else np.int64
        layer = _CsrArrays(
            data=np.empty(n_entries, dtype),
            indices=np.empty(n_entries, index_type),
            indptr=np.append(0, np.cumsum(self._row_sizes)).astype(index_type),
        )
        if never_zero:
            self._fill_every_entry(layer, values, per_cell)
        else:
            self._fill_non_zeros(layer, values, per_cell)
        return sparse.csr_matrix(tuple(layer), shape=self.shape)

    def _fill_every_entry(
        self, layer: _CsrArrays, values: Callable[..., np.ndarray], per_cell: tuple[PerCell, ...]
    ) -> None:
        """Let each thread write its block in place."""

        def fill(rows: slice) -> None:
            block = self._block(rows)
            entries = slice(layer.indptr[rows.start], layer.indptr[rows.stop])
            layer.data[entries] = values(block, *rows_of(per_cell, rows))
            layer.indices[entries] = block.indices

        list(in_threads(fill, self._slices()))

    def _fill_non_zeros(
        self, layer: _CsrArrays, values: Callable[..., np.ndarray], per_cell: tuple[PerCell, ...]
    ) -> None:
        """Append each block while the threads work on the next. Its place depends on what the earlier ones kept."""

        def non_zeros(rows: slice) -> sparse.csr_array:
            block = self._block(rows)
            return without_zeros(block, values(block, *rows_of(per_cell, rows)), layer.data.dtype.type)

        slices = self._slices()
        for rows, part in zip(slices, in_threads(non_zeros, slices), strict=True):
            first = layer.indptr[rows.start]
            entries = slice(first, first + part.nnz)
            layer.data[entries] = part.data
            layer.indices[entries] = part.indices
            layer.indptr[rows.start : rows.stop + 1] = first + part.indptr
        # This hands back the end, which was never written, without a copy. No view of the arrays exists.
        layer.data.resize(layer.indptr[-1], refcheck=False)
        layer.indices.resize(layer.indptr[-1], refcheck=False)

    def dense_layer(self, values: Callable[..., np.ndarray], *per_cell: PerCell) -> Matrix:
        layer = np.empty(self.shape, dtype=np.float32)

        def fill(rows: slice) -> None:
            layer[rows] = values(self._block(rows), *rows_of(per_cell, rows))

        with serial_blas():
            list(in_threads(fill, dense_slices(self.shape)))
        return layer

    def on_rows[Result](
        self, function: Callable[[sparse.csr_array], Result], rows: np.ndarray, columns: np.ndarray | None = None
    ) -> Result:
        def pick(span: slice) -> sparse.csr_array | None:
            first, last = np.searchsorted(rows, [span.start, span.stop])
            if first == last:
                return None
            return pick_entries(self._block(span), rows[first:last] - span.start, columns=columns)

        parts = [part for part in in_threads(pick, self._slices()) if part is not None]
        return function(sparse.vstack(parts, format="csr"))

    def _block(self, rows: slice) -> sparse.csr_array:
        return self._convert(read_rows(self._matrix, rows), rows.start, checked=self._checked)

    def _slices(self, enlarge: float = 1) -> list[slice]:
        """Cut the rows into blocks of about `enlarge` times the usual number of non-zeros."""
        matrix = self._matrix
        n_cells, n_genes = self.shape
        size = math.ceil(enlarge * BLOCK_SIZE)
        if is_sparse(matrix) and matrix.format == "csr":
            return _csr_slices(matrix, size)
        if isinstance(matrix, CSCDataset):
            return even_slices(n_cells, _BACKED_CSC_SCALE * BLOCK_SIZE * n_cells // max(n_stored(matrix), 1))

        if isinstance(matrix, CSRDataset):
            n_entries = n_stored(matrix)
        elif is_sparse(matrix):
            n_entries = matrix.nnz
        else:
            n_entries = n_cells * n_genes // _DENSE_INPUT_SCALE
        cells_in_block = size * n_cells // max(n_entries, 1)
        return even_slices(n_cells, min(cells_in_block, MAX_BLOCK_CELLS))


def read_rows(matrix: Matrix, rows: slice) -> Piece:
    """Return these rows as they are stored, unchecked."""
    if isinstance(matrix, CSCDataset):
        return backed_csc_rows(matrix, rows, BLOCK_SIZE)
    if is_sparse(matrix):
        return csc_rows(matrix, rows) if matrix.format == "csc" else csr_rows(matrix, rows)
    return matrix[rows]


def even_slices(length: int, step: int) -> list[slice]:
    """Cut `range(length)` into slices of `step` items, or of one if `step` is zero."""
    step = max(step, 1)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def dense_slices(shape: tuple[int, int]) -> list[slice]:
    """Cut the rows of a dense result into blocks."""
    n_cells, n_genes = shape
    return even_slices(n_cells, BLOCK_SIZE // (_DENSE_TEMPORARIES * n_genes))


def _csr_slices(matrix: sparse.csr_array, size: int) -> list[slice]:
    """Cut after every `size` non-zeros, which the row pointers locate exactly."""
    n_cells = matrix.shape[0]
    by_entries = np.searchsorted(matrix.indptr, np.arange(size, matrix.nnz, size))
    by_cells = np.arange(0, n_cells, MAX_BLOCK_CELLS)
    cuts = np.unique(np.concatenate([by_entries, by_cells, [n_cells]]))
    return [slice(start, stop) for start, stop in pairwise(cuts.tolist())]


def _was_canonical(piece: Piece, block: sparse.csr_array) -> bool:
    """Tell whether the piece held whole numbers only, with nothing to sort, sum or drop."""
    if block.data.dtype != np.int32:
        return False
    if is_sparse(piece):
        return np.may_share_memory(block.indices, piece.indices) or np.array_equal(block.indices, piece.indices)
    return True
