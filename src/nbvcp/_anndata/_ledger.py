"""The ledger of the keys that nbvcp has written, which are the only ones that it will remove or replace.

It is JSON in a categorical column of `obs`, because `concat` drops `uns` but keeps our columns and layers.
"""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ._commit import Key, commit
from ._reading import column, has
from ._schema import unlisted_keys

_COLUMN = "_nbvcp_ledger"


class Ledger:
    """Each owner's keys, and a few notes. An owner is a `key_added`, followed by "/" and the tool if that is no fit."""

    def __init__(self, adata: AnnData) -> None:
        self.adata = adata
        texts = column(adata, "obs", _COLUMN, _COLUMN).unique() if has(adata, ("obs", _COLUMN)) else []
        # Concatenated objects bring one version each. They keep all their keys, but only the notes that agree.
        versions: list[dict[str, Any]] = [json.loads(text) if isinstance(text, str) else {} for text in texts]
        self.notes: dict[str, dict[str, Any]] = {}
        self._keys: dict[str, set[Key]] = {}
        for owner in sorted({owner for version in versions for owner in version}):
            entries = [version.get(owner, {}) for version in versions]
            self._keys[owner] = {key for entry in entries for key in _unpacked(owner, entry.pop("keys", {}))}
            self.notes[owner] = {
                name: value if all(other.get(name) == value for other in entries) else None
                for entry in entries
                for name, value in entry.items()
            }

    def owned(self, owner: str) -> set[Key]:
        keys = self._keys[owner] if owner in self._keys else unlisted_keys(self.adata, owner)
        return {key for key in keys if has(self.adata, key)}

    def check(self, owner: str, keys: Iterable[Key]) -> None:
        """Refuse keys that hold something else."""
        if taken := sorted({key for key in keys if has(self.adata, key)} - self.owned(owner)):
            raise ValueError(
                f"{', '.join(f'`{attribute}[{name!r}]`' for attribute, name in taken)} would be overwritten, but nbvcp "
                f"did not write that under {_prefix(owner)!r}. Choose another `key_added`, or delete or rename it."
            )

    def write(self, target: AnnData, owner: str, values: dict[Key, Any], others: dict[Key, Any] | None = None) -> str:
        """Commit the owner's `values` (`None` removes) with `others` that are not its own, and list what was added."""
        written = [key for key, value in values.items() if value is not None]
        self.check(owner, written)
        owned = self.owned(owner)
        self._keys[owner] = (owned - set(values)) | set(written)
        entries = {name: self.notes.get(name, {}) | {"keys": _packed(name, self._keys[name])} for name in self._keys}
        text = pd.Categorical.from_codes(np.zeros(target.n_obs, np.int8), [json.dumps(entries, sort_keys=True)])
        changes = {key: value for key, value in values.items() if value is not None or key in owned}
        commit(target, changes | (others or {}) | {("obs", _COLUMN): text})
        shown = pd.DataFrame([key for key in written if not key[1].startswith("_")], columns=["place", "name"])
        return "".join(f"\n        {place}: {', '.join(names)}" for place, names in shown.groupby("place")["name"])


def _prefix(owner: str) -> str:
    return owner.split("/")[0]


def _packed(owner: str, keys: set[Key]) -> dict[str, str]:
    """Join the names in each place, with a star for the prefix, which may be long or hold spaces."""
    return {
        place: " ".join(sorted(name.replace(_prefix(owner), "*", 1) for attribute, name in keys if attribute == place))
        for place, _ in keys
    }


def _unpacked(owner: str, packed: dict[str, str]) -> list[Key]:
    return [(place, name.replace("*", _prefix(owner))) for place, names in packed.items() for name in names.split()]
