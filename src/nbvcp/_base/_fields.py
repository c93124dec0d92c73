"""Records whose fields say where in an AnnData object they are stored, so that each is declared only once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np

type Attribute = Literal["obs", "obsm", "var", "varm", "uns"]
type Rows = int | slice | np.ndarray | list[int]


class Place(NamedTuple):
    """Where a field is stored. Those in `uns` go into the one dictionary `uns[key]`."""

    attribute: Attribute
    name: str | None = None  # a template with {key}; by default "{key}_" and the field's name
    optional: bool = False
    private: bool = False  # whether it goes into the private array of its axis
    repeated: bool = False  # whether it is one number, which every cell holds
    among: str | None = None  # for a categorical of labels, the field in `uns` that lists its categories

    def stored_name(self, key: str, field_name: str) -> str:
        if self.name is not None:
            return self.name.format(key=key)
        return field_name if self.attribute == "uns" else f"{key}_{field_name}"

    def has_rows_of(self, axis: str) -> bool:
        """Tell whether the field has a row for each cell ("obs") or each gene ("var")."""
        return self.attribute.startswith(axis) and not self.repeated


# Like `dataclasses.field`, a declaration stands for a value of whatever type the field has.
def stored(attribute: Attribute, name: str | None = None, *, optional: bool = False, among: str | None = None) -> Any:
    """Declare a field that is written and read back."""
    return field(default=None, metadata={"place": Place(attribute, name, optional, among=among)})


def private(axis: Literal["obs", "var"], *, optional: bool = False) -> Any:
    """Declare a vector or a matrix of numbers, with a row for each cell or gene, that users need not see."""
    return field(default=None, metadata={"place": Place(axis, optional=optional, private=True)})


def repeated() -> Any:
    """Declare a private number that every cell repeats, because `concat` drops `uns`. It is `None` if cells differ."""
    return field(default=None, metadata={"place": Place("obs", optional=True, private=True, repeated=True)})


class _Reported(property):
    place: Place


def reported(attribute: Attribute, name: str | None = None, *, optional: bool = False) -> Callable[[Callable], Any]:
    """Declare a property that is written for users, and computed again when the record is read."""

    def declare(method: Callable) -> _Reported:
        declared = _Reported(method)
        declared.place = Place(attribute, name, optional)
        return declared

    return declare


@dataclass(frozen=True)
class Columns:
    """Arrays that share their first axis, and are indexed together."""

    named: dict[str, np.ndarray]

    def __getitem__(self, rows: Rows) -> Columns:
        return Columns({name: values[rows] for name, values in self.named.items()})


@dataclass(frozen=True)
class Record:
    """The base of a frozen data class with `stored` fields."""

    @classmethod
    def places(cls, *, with_reported: bool = False) -> Iterator[tuple[str, Place]]:
        """Yield the name and the place of each field."""
        for declared in fields(cls):
            if "place" in declared.metadata:
                yield declared.name, declared.metadata["place"]
        if with_reported:
            for name in dir(cls):
                member = getattr(cls, name)
                if isinstance(member, _Reported):
                    yield name, member.place

    def columns(self, axis: str) -> Columns:
        """Return the fields that have a row for each cell ("obs") or each gene ("var")."""
        named = {name: getattr(self, name) for name, place in self.places() if place.has_rows_of(axis)}
        return Columns({name: values for name, values in named.items() if values is not None})

    def changed(self, **values: Any) -> Self:
        return replace(self, **values)

    def subset(self, cells: Rows = slice(None), genes: Rows = slice(None)) -> Self:
        of_cells = self.columns("obs")[cells]
        of_genes = self.columns("var")[genes]
        return self.changed(**of_cells.named, **of_genes.named)

    def spread(self, mask: np.ndarray) -> Self:
        """Put the record's genes where `mask` is true, and NaN elsewhere."""
        of_genes = self.columns("var").named
        return self.changed(**{name: spread(values, mask) for name, values in of_genes.items()})


def spread(values: np.ndarray, mask: np.ndarray, fill: np.ndarray | float = np.nan) -> np.ndarray:
    """Put the rows of `values` where `mask` is true, and `fill` elsewhere. A mask is filled with False."""
    shape = (len(mask), *values.shape[1:])
    if values.dtype == bool:
        full = np.zeros(shape, dtype=bool)
    else:
        full = np.full(shape, fill, dtype=np.result_type(values, np.float32))
    full[mask] = values
    return full
