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
    parts = {name: _loaded(dict(getattr(adata, name))) for name in ("uns", "obsm", "varm", "obsp", "varp")}
    layers, raw = {name: adata.layers[name] for name in layer_names(adata)}, adata.raw
    saved = AnnData(adata.X, obs=_loaded(adata.obs).copy(), var=_loaded(adata.var).copy(), layers=layers, **parts)
    if raw is not None:
        saved.raw = AnnData(raw.X, var=_loaded(raw.var), varm=_loaded(dict(raw.varm)))
    with TemporaryDirectory(dir=path.parent) as folder:
        getattr(saved, f"write_{path.suffix[1:]}")(Path(folder, path.name))
        Path(folder, path.name).rename(path)


def _loaded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _loaded(entry) for name, entry in value.items()}
    return value.to_memory() if hasattr(value, "to_memory") else value
