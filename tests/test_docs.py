"""The Python blocks of the Markdown pages run. Building the manual runs the notebooks."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import anndata as ad
import numpy as np
import pytest
import scanpy as sc
from dask.distributed import LocalCluster
from tissues import cell_types

import nbvcp as nv

ROOT = Path(__file__).parents[1]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
CLIENT_ADDRESS = re.compile(r'(?<=Client\()"[^"]*"')
MARKDOWN = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
PAGES = [page for page in MARKDOWN if PYTHON_BLOCK.search(page.read_text(encoding="utf-8"))]


def study():
    """Eight donors in two conditions, with every column and gene that an example names."""
    adata = cell_types(np.random.default_rng(0), sizes=(160, 160, 160), n_genes=150)
    adata.var_names = ["ISG15", "CCL8", *(f"gene{number}" for number in range(2, adata.n_vars))]
    adata.var["input_molecules"] = np.nan
    adata.var.loc[adata.var_names[-5:], "input_molecules"] = 100

    sample = np.arange(adata.n_obs) % 16
    donor = sample // 2
    obs = adata.obs
    obs["sample"] = [f"sample{number}" for number in sample]
    obs["donor"] = [f"donor{number}" for number in donor]
    obs["condition"] = np.where(sample % 2, "stim", "ctrl")
    obs["sex"] = np.where(donor % 2, "female", "male")
    obs["age"] = 30 + 5 * donor
    obs["leiden"] = obs["type"].astype(str)
    obs["cell_type"] = obs["type"].map({0: "T", 1: "B", 2: "Monocyte"})
    obs["label"] = obs["cell_type"]
    adata.strings_to_categoricals()
    return adata


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    study().write_h5ad(folder / "counts.h5ad")
    study().write_zarr(folder / "atlas.zarr")
    return folder


@pytest.fixture(scope="module")
def cluster():
    options = {"n_workers": 1, "protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(processes=False, **options) as cluster:
        yield cluster


@pytest.fixture
def readers_names(folder, monkeypatch):
    """The imports and objects that the pages take a reader to have."""
    monkeypatch.chdir(folder)
    # The default kernel needs UMAP's library, which takes longer to compile than all the pages take to run.
    monkeypatch.setattr(sc.pp, "neighbors", partial(sc.pp.neighbors, method="gauss"))

    adata = study()
    is_new = adata.obs["donor"] == "donor7"
    return {
        "ad": ad,
        "nv": nv,
        "sc": sc,
        "multiprocessing": multiprocessing,
        "ProcessPoolExecutor": ProcessPoolExecutor,
        "adata": adata,
        "samples": {name: adata[adata.obs["donor"] == name].copy() for name in ("donor0", "donor1")},
        "reference": adata[~is_new].copy(),
        "query": adata[is_new].copy(),
        "paths": [Path("counts.h5ad")],
        "fit_and_save": Path.stat,  # stands for the reader's own function
    }


@pytest.mark.filterwarnings("ignore::UserWarning")  # remarks on the small study; a deprecation still fails
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page, readers_names, cluster):
    text = page.read_text(encoding="utf-8")
    for block in PYTHON_BLOCK.finditer(text):
        code = CLIENT_ADDRESS.sub(repr(cluster.scheduler_address), block[1])
        code = code.replace("/data/", "")
        lines_above = "\n" * text.count("\n", 0, block.start(1))  # so that a traceback shows the page's own line
        exec(compile(lines_above + code, page, "exec"), readers_names)
