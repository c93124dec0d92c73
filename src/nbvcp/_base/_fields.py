"""Records whose fields say where in an AnnData object they are stored, so that each is declared only once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np


class Place(NamedTuple):
    """Where a field is stored. Those in `uns` go into the one dictionary `uns[key]`."""

    attribute: str  # "obs", "obsm", "var", "varm" or "uns"
    name: str | None = None  # a template with {key}; by default "{key}_" and the field's name
    optional: bool = False
    private: bool = False  # whether it goes into the private array of its axis
    among: str | None = None  # for a categorical of labels, the field in `uns` that lists its categories

    def stored_name(self, key: str, field_name: str) -> str:
        default = field_name if self.attribute == "uns" else f"{{key}}_{field_name}"
        return (self.name or default).format(key=key)


def stored(attribute: str, name: str | None = None, *, optional: bool = False, among: str | None = None) -> Any:
    """Declare a field that is written and read back."""
    return field(default=None, metadata={"place": Place(attribute, name, optional, among=among)})


def private(axis: Literal["obs", "var"], *, optional: bool = False) -> Any:
    """Declare a vector or a matrix of numbers, with a row for each cell or gene, that users need not see."""
    return field(default=None, metadata={"place": Place(axis, optional=optional, private=True)})


def reported(attribute: str, name: str | None = None, *, optional: bool = False) -> Callable[[Any], Any]:
    """Declare a property that is written for users, and computed again when the record is read."""
    return type("Reported", (property,), {"place": Place(attribute, name, optional)})


@dataclass(frozen=True)
class Columns:
    """Arrays that share their first axis, and are indexed together."""

    named: dict[str, Any]

    def __getitem__(self, index: Any) -> "Columns":
        return Columns({name: values[index] for name, values in self.named.items()})


class Record:
    """The base of a frozen data class with `stored` fields."""

    @classmethod
    def places(cls, *, with_reported: bool = False) -> Iterator[tuple[str, Place]]:
        """Yield the name and the place of each field."""
        yield from ((entry.name, entry.metadata["place"]) for entry in fields(cls) if entry.metadata)  # type: ignore[arg-type]
        if with_reported:
            yield from ((name, getattr(cls, name).place) for name in dir(cls) if hasattr(getattr(cls, name), "place"))

    def columns(self, axis: str) -> Columns:
        """Return the fields that have a row for each cell ("obs") or each gene ("var")."""
        named = {name: getattr(self, name) for name, place in self.places() if place.attribute.startswith(axis)}
        return Columns({name: values for name, values in named.items() if values is not None})

    def changed(self, **values: Any) -> Self:
        return replace(self, **values)  # type: ignore[type-var]

    def subset(self, cells: Any = slice(None), genes: Any = slice(None)) -> Self:
        return self.changed(**self.columns("obs")[cells].named, **self.columns("var")[genes].named)

    def spread(self, mask: np.ndarray) -> Self:
        """Put the record's genes where `mask` is true, and NaN elsewhere."""
        return self.changed(**{name: spread(values, mask) for name, values in self.columns("var").named.items()})


def spread(values: np.ndarray, mask: np.ndarray, fill: Any = np.nan) -> np.ndarray:
    """Put the rows of `values` where `mask` is true, and `fill` elsewhere. A mask is filled with False."""
    if values.dtype == bool:
        return spread(values.astype(np.float32), mask, 0) > 0
    full = np.full((len(mask), *values.shape[1:]), fill, dtype=np.result_type(values, np.float32))
    full[mask] = values
    return full
