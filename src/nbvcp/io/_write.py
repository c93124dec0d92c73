"""Saving an object whose matrices are still being read from a file."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from anndata import AnnData

from .._anndata._reading import layer_names


def write(adata: AnnData, path: str | Path) -> None:
    """Save a lazily read object to a new `.h5ad` file or `.zarr` store, computing its matrices chunk by chunk.

    anndata refuses to write such an object, because writing over its source would erase the counts before they
    are read. This loads the tables, and refuses only a path that exists.

    Parameters
    ----------
    adata
        An object from `anndata.experimental.read_lazy`, or any other. It is not changed.
    path
        Where to write. Nothing is left there if writing fails.
    """
    path = Path(path)
    if path.suffix not in (".h5ad", ".zarr"):
        raise ValueError(f"`path` must end in .h5ad or .zarr, unlike {str(path)!r}.")
    if path.exists():
        raise FileExistsError(f"{path} exists, and the counts may still be read from it: write to a new path.")
    saved = _with_loaded_tables(adata)
    save = saved.write_h5ad if path.suffix == ".h5ad" else saved.write_zarr
    with TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        save(draft)
        draft.rename(path)


def _with_loaded_tables(adata: AnnData) -> AnnData:
    """Return an object with the same matrices, lazy or not, and all else in memory."""
    obs = _loaded(adata.obs).copy()
    var = _loaded(adata.var).copy()
    layers = {name: adata.layers[name] for name in layer_names(adata)}
    others = {name: _loaded(dict(getattr(adata, name))) for name in ("uns", "obsm", "varm", "obsp", "varp")}
    loaded = AnnData(adata.X, obs=obs, var=var, layers=layers, **others)
    raw = adata.raw
    if raw is not None:
        loaded.raw = AnnData(raw.X, var=_loaded(raw.var), varm=_loaded(dict(raw.varm)))
    return loaded


def _loaded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _loaded(entry) for name, entry in value.items()}
    return value.to_memory() if hasattr(value, "to_memory") else value
