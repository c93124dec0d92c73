"""Passes over a matrix in memory or in a backed file, one block of rows at a time."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
from anndata.abc import CSCDataset, CSRDataset
from scipy import sparse

from ._checks import csr_view, rounded_up
from ._columns import backed_csc_rows, csc_rows
from ._threads import in_threads, serial_blas

T = TypeVar("T")

# Non-zeros in a block: small enough for the processor's cache, large enough to hide Python's overhead.
BLOCK_SIZE = 2_000_000
COARSE = 8  # times that, for summaries that hold dozens of numbers for each gene
MAX_BLOCK_CELLS = 20_000  # bounds the per-cell scratch space where rows are nearly empty
# Dense entries are cheap to skip, so a block takes this many times more of them.
_DENSE_FACTOR = 4


class Summary(NamedTuple):
    """What a block contributes to a pass."""

    cells: dict[str, Any]  # one row a cell; concatenated over blocks
    sums: dict[str, Any]  # added up over blocks


def merge(parts: Iterable[Summary]) -> Summary:
    """Combine the summaries of consecutive blocks."""
    cells: list[dict[str, Any]] = []
    sums: dict[str, Any] = {}
    for part in parts:
        cells.append(part.cells)
        for name, value in part.sums.items():
            if name in sums:
                sums[name] += value
            else:
                sums[name] = value.astype(
                    np.int64 if value.dtype == np.int32 else value.dtype
                )  # a copy, with room to grow
    return Summary({name: np.concatenate([part[name] for part in cells]) for name in cells[0]}, sums)


class Counts(ABC):
    """A cells × genes matrix. Functions get a block and the matching rows of each array in `per_cell`."""

    shape: tuple[int, int]
    lazy = False  # whether layers come back as Dask arrays

    @abstractmethod
    def reduce(
        self, summarise: Callable[..., Summary], *per_cell: Any, enlarge: float = 1, on_block: Any = None
    ) -> Summary:
        """Summarise every block. Blocks are `enlarge` times as large as usual, if summaries are costly to add.

        `on_block` is called after each block, except on Dask, which has its own displays of progress.
        """

    @abstractmethod
    def sparse_layer(self, values: Callable[..., np.ndarray], *per_cell: Any, dtype: type = np.float32) -> Any:
        """Build a CSR matrix from new `values` for the non-zeros."""

    @abstractmethod
    def dense_layer(self, values: Callable[..., np.ndarray], *per_cell: Any) -> Any:
        """Build a dense float32 matrix."""

    @abstractmethod
    def on_rows(self, function: Callable[[sparse.csr_array], T], rows: np.ndarray, columns: Any = None) -> T:
        """Call `function` once, on the chosen `rows` (ascending) and `columns` as one block."""

    def take(self, rows: np.ndarray, columns: np.ndarray | None = None) -> sparse.csr_array:
        """Return the chosen entries in memory, in any order."""
        ascending, order = np.unique(rows, return_inverse=True)
        return self.on_rows(lambda block: block[order], ascending, columns)


class LocalCounts(Counts):
    """Blocks are sliced from the matrix and processed by a pool of threads."""

    def __init__(self, matrix: Any, convert: Callable[..., sparse.csr_array]) -> None:
        self.shape, self._convert = matrix.shape, convert
        if sparse.issparse(matrix) and matrix.format == "csc" and not matrix.has_sorted_indices:
            matrix = matrix.sorted_indices()
        self._matrix = matrix
        self._row_sizes: np.ndarray | None = None  # non-zeros in each row, known after one pass
        self._canonical = False  # whether a pass has found every piece in need of no check or repair

    def reduce(
        self, summarise: Callable[..., Summary], *per_cell: Any, enlarge: float = 1, on_block: Any = None
    ) -> Summary:
        sizes = np.empty(self.shape[0], dtype=np.int64)
        rewritten = []

        def work(rows: slice) -> Summary:
            piece = self.piece(rows)
            block = self._convert(piece, rows.start, checked=self._canonical)
            sizes[rows] = np.diff(block.indptr)
            if block.data.dtype != np.int32 or (sparse.issparse(piece) and not _same_structure(block, piece)):
                rewritten.append(rows)
            summary = summarise(rounded_up(block), *(values[rows] for values in per_cell))
            if on_block:
                on_block()
            return summary

        with serial_blas():
            summary = merge(in_threads(work, self.slices(int(np.ceil(enlarge * BLOCK_SIZE)))))
        self._row_sizes, self._canonical = sizes, not rewritten
        return summary

    def sparse_layer(self, values: Callable[..., np.ndarray], *per_cell: Any, dtype: type = np.float32) -> Any:
        if self._row_sizes is None:
            self.reduce(lambda _: Summary({}, {}))
        assert self._row_sizes is not None
        index_type = np.int32 if self._row_sizes.sum() < 2**31 else np.int64
        indptr = np.append(0, np.cumsum(self._row_sizes)).astype(index_type)
        data: np.ndarray = np.empty(indptr[-1], dtype)
        indices = np.empty(indptr[-1], index_type)

        def fill(rows: slice) -> bool:
            block = self._block(rows)
            entries = slice(indptr[rows.start], indptr[rows.stop])
            data[entries] = new = values(block, *(column[rows] for column in per_cell))
            indices[entries] = block.indices
            return new.dtype != np.float32 and not new.all()  # the float32 outputs are never zero

        has_zeros = list(in_threads(fill, self.slices(BLOCK_SIZE)))
        layer = sparse.csr_matrix((data, indices, indptr), shape=self.shape)
        if any(has_zeros):
            layer.eliminate_zeros()
        return layer

    def dense_layer(self, values: Callable[..., np.ndarray], *per_cell: Any) -> Any:
        layer = np.empty(self.shape, dtype=np.float32)

        def fill(rows: slice) -> None:
            layer[rows] = values(self._block(rows), *(column[rows] for column in per_cell))

        with serial_blas():
            deque(in_threads(fill, dense_slices(self.shape)), maxlen=0)
        return layer

    def on_rows(self, function: Callable[[sparse.csr_array], T], rows: np.ndarray, columns: Any = None) -> T:
        def pick(span: slice) -> sparse.csr_array | None:
            chosen = rows[slice(*np.searchsorted(rows, [span.start, span.stop]))]
            return pick_entries(self._block(span), chosen - span.start, columns=columns) if len(chosen) else None

        parts = [part for part in in_threads(pick, self.slices(BLOCK_SIZE)) if part is not None]
        return function(sparse.vstack(parts, format="csr"))

    def _block(self, rows: slice) -> sparse.csr_array:
        return self._convert(self.piece(rows), rows.start, checked=self._canonical)

    def piece(self, rows: slice) -> Any:
        """Return these rows as they are stored, unchecked."""
        matrix = self._matrix
        if isinstance(matrix, CSCDataset):
            return backed_csc_rows(matrix, rows, BLOCK_SIZE)
        if not sparse.issparse(matrix):
            return matrix[rows]
        if matrix.format == "csc":
            return csc_rows(matrix, rows)
        indptr = matrix.indptr[rows.start : rows.stop + 1]
        entries = slice(indptr[0], indptr[-1])
        shape = len(indptr) - 1, self.shape[1]
        return csr_view(matrix.data[entries], matrix.indices[entries], indptr - indptr[0], shape)

    def slices(self, size: int) -> list[slice]:
        """Cut the rows into blocks of about `size` non-zeros."""
        matrix, n_cells = self._matrix, self.shape[0]
        if sparse.issparse(matrix) and matrix.format == "csr":
            cuts = np.searchsorted(matrix.indptr, np.arange(size, matrix.nnz, size))
            cuts = np.unique(np.concatenate([cuts, np.arange(0, n_cells, MAX_BLOCK_CELLS), [n_cells]]))
            return [slice(start, stop) for start, stop in pairwise(cuts.tolist())]
        if isinstance(matrix, CSRDataset | CSCDataset):
            entries = self._matrix.group["data"].size
            if isinstance(matrix, CSCDataset):  # each block reads the whole file, so take few
                return even_slices(n_cells, 10 * BLOCK_SIZE * n_cells // max(entries, 1))
        else:
            entries = matrix.nnz if sparse.issparse(matrix) else matrix.size // _DENSE_FACTOR
        return even_slices(n_cells, min(size * n_cells // max(entries, 1), MAX_BLOCK_CELLS))


def even_slices(length: int, step: int) -> list[slice]:
    """Cut `range(length)` into slices of `step` items, or of one if `step` is zero."""
    step = max(step, 1)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def dense_slices(shape: tuple[int, int]) -> list[slice]:
    """Cut the rows of a dense result into blocks, small enough that its several temporaries stay in the cache."""
    return even_slices(shape[0], BLOCK_SIZE // (4 * shape[1]))


def pick_entries(block: sparse.csr_array, rows: np.ndarray, *, columns: np.ndarray | None) -> sparse.csr_array:
    """Index a block."""
    return block[rows] if columns is None else block[rows][:, columns]


def _same_structure(block: sparse.csr_array, piece: Any) -> bool:
    return np.may_share_memory(block.indices, piece.indices) or np.array_equal(block.indices, piece.indices)
