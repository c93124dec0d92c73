"""The door: what earlier calls have stored, as plain records, and whether this call will be able to write."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from anndata import AnnData

from .._base._fields import Record
from .._models import Fit
from .._normalise._depth import Depth
from ._commit import Key, check_key, check_target
from ._depth_records import X_UNITS, depth_of, x_depth_of
from ._fits import NoFitError, fit_of
from ._ledger import check_free, read_entry
from ._private import array_key
from ._reading import column
from ._schema import Entry, keys_of, layer_key

DEFAULT_KEY = "nbvcp"


@dataclass(frozen=True, kw_only=True)
class Stored:
    """What a call can know from earlier ones, for the cells and genes that the object now has."""

    adata: AnnData  # for the user's side, such as the matrices, which are too large to read here
    entry: Entry  # under the call's key
    depth: Depth | None  # from that entry, if every cell has one
    known_depths: list[Depth]  # that may know of dropped genes: under the call's key, that of `X`, and the default
    x: Depth | None  # what `X` was normalised with, under whichever key
    x_units: set[Key]  # the columns that say so; after `concat` there may be several

    @property
    def key(self) -> str:
        return self.entry.owner

    @cached_property
    def fit(self) -> Fit | None:
        """The fit under the call's key, if there is one that can be used."""
        with suppress(NoFitError):
            fit, _ = fit_of(self.entry, self.depth)
            return fit
        return None

    def fitted(self) -> tuple[Fit, Depth]:
        """Return the fit and its depths, or say why there is none."""
        try:
            return fit_of(self.entry, self.depth)
        except NoFitError as reason:
            arguments = "adata" if self.key == DEFAULT_KEY else f"adata, key_added={self.key!r}"
            remedy = f"run `nv.tl.nbvcp({arguments})` first. {mixed_references(self.adata)}"
            raise ValueError(f"{reason}: {remedy}".strip()) from None


def read_stored(adata: AnnData, key: str = DEFAULT_KEY) -> Stored:
    """Rule 1. Read the records under `key`, and what other keys know of `X` and of dropped genes."""
    if not isinstance(adata, AnnData):
        raise TypeError(f"Expected an AnnData object, not {type(adata).__name__}.")
    check_key(key, "`key` and `key_added`")
    x_keys = [name.removesuffix(X_UNITS) for name in _columns_ending(adata, X_UNITS)]
    entries = {owner: read_entry(adata, owner) for owner in dict.fromkeys([key, *x_keys, DEFAULT_KEY])}
    depths = {owner: depth_of(adata, entry) for owner, entry in entries.items()}

    x = None
    x_units = set()
    for owner in x_keys:
        units = ("obs", owner + X_UNITS)
        if units in entries[owner].owned:
            x = x or x_depth_of(adata, entries[owner])
            x_units.add(units)

    # The totals of a projection may be scaled up for genes that these cells never had.
    known_depths = [depth for depth in depths.values() if depth is not None and not depth.estimated]
    return Stored(adata=adata, entry=entries[key], depth=depths[key], known_depths=known_depths, x=x, x_units=x_units)


def read_fit(adata: AnnData, key: str) -> tuple[Fit, Depth]:
    """Return the stored fit and its depths, to a caller that needs nothing else."""
    return read_stored(adata, key).fitted()


def check_writable(
    stored: Stored, kinds: Iterable[type[Record]], outputs: Iterable[str], layer: str | None, *, copy: bool
) -> None:
    """Refuse, before any work, records and outputs that could not be written without loss."""
    check_target(stored.adata, stored.key, copy=copy)
    if ("layers", layer) in stored.entry.owned:
        raise ValueError(f"The counts in layer {layer!r} would be overwritten: choose another `key_added`.")
    keys = {layer_key(stored.key, output) for output in outputs}
    keys.add(array_key(stored.key, "var"))
    for kind in kinds:
        keys |= keys_of(kind, stored.key, optional=False)
    check_free(stored.adata, stored.entry, keys)


def mixed_references(adata: AnnData, suffix: str = "_reference_depth") -> str:
    """Describe how to mend an object whose cells were normalised to different depths; empty if they were not."""
    for name in _columns_ending(adata, suffix):
        depths = column(adata, "obs", name, name).dropna().unique()
        if len(depths) > 1:
            return (
                f"These cells were normalised apart, to reference depths from {min(depths):,.0f} to "
                f"{max(depths):,.0f} UMIs (`obs[{name!r}]`), so their values are in different units. Run "
                "`nv.pp.normalize` (to mend `X`) or `nv.tl.nbvcp` (the layers) once on the counts of all of them."
            )
    return ""


def _columns_ending(adata: AnnData, suffix: str) -> list[str]:
    return [name for name in adata.obs.columns if isinstance(name, str) and name.endswith(suffix)]
