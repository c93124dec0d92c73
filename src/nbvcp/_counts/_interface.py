"""What every container of counts offers: passes, each of which is a function of one block of rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import sparse

from .._base._types import Matrix

COARSE = 8  # the `enlarge` of summaries that hold dozens of numbers for each gene, and so are costly to add up


class PerCell(Protocol):
    """An array, or a bundle of arrays, with a row for each cell."""

    def __getitem__(self, rows: slice, /) -> object: ...


class Summary(NamedTuple):
    """What a block contributes to a pass."""

    cells: dict[str, np.ndarray]  # one row a cell; concatenated over blocks
    sums: dict[str, Any]  # added up over blocks; each pass chooses among numbers, dense arrays and sparse ones


def merge(parts: Iterable[Summary]) -> Summary:
    """Combine the summaries of consecutive blocks."""
    of_cells = []
    merged = Summary({}, {})
    for part in parts:
        of_cells.append(part.cells)
        for name, value in part.sums.items():
            if name in merged.sums:
                merged.sums[name] += value
            else:
                roomy = np.int64 if value.dtype == np.int32 else value.dtype
                merged.sums[name] = value.astype(roomy)  # a copy, since it is added to in place
    for name in of_cells[0]:
        merged.cells[name] = np.concatenate([cells[name] for cells in of_cells])
    return merged


def rows_of(per_cell: Iterable[PerCell], rows: slice) -> list[object]:
    """Return a block's share of each array."""
    return [values[rows] for values in per_cell]


class Counts(ABC):
    """A cells × genes matrix. Functions get a block and the matching rows of each array in `per_cell`."""

    shape: tuple[int, int]
    lazy = False  # whether layers come back as Dask arrays

    @abstractmethod
    def reduce(
        self,
        summarise: Callable[..., Summary],
        *per_cell: PerCell,
        enlarge: float = 1,
        on_block: Callable[[], object] | None = None,
    ) -> Summary:
        """Summarise every block. Blocks are `enlarge` times as large as usual, if summaries are costly to add.

        `on_block` is called after each block, except on Dask, which has its own displays of progress.
        """

    @abstractmethod
    def sparse_layer(
        self, values: Callable[..., np.ndarray], *per_cell: PerCell, dtype: type = np.float32, never_zero: bool = False
    ) -> Matrix:
        """Build a CSR matrix from new `values` for the non-zeros, leaving out those that become zero.

        `never_zero` promises that none does, which saves a copy in memory.
        """

    @abstractmethod
    def dense_layer(self, values: Callable[..., np.ndarray], *per_cell: PerCell) -> Matrix:
        """Build a dense float32 matrix."""

    @abstractmethod
    def on_rows[Result](
        self, function: Callable[[sparse.csr_array], Result], rows: np.ndarray, columns: np.ndarray | None = None
    ) -> Result:
        """Call `function` once, on the chosen `rows` (ascending) and `columns` as one block."""

    def take(self, rows: np.ndarray, columns: np.ndarray | None = None) -> sparse.csr_array:
        """Return the chosen entries in memory, in any order."""
        ascending, order = np.unique(rows, return_inverse=True)
        return self.on_rows(lambda block: block[order], ascending, columns)
