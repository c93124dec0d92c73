"""Backed files, lazily read files and Dask."""

import sys

import anndata as ad
import dask
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
from dask.distributed import Client, LocalCluster
from helpers import NOISE_ALONE, VARIANTS, assert_same_results, dense
from scipy import sparse

import nbvcp as nv
from nbvcp._analysis._layers import OUTPUTS
from nbvcp._counts import _blocks

CONTAINERS = pytest.mark.parametrize("container", [sparse.csr_matrix, sparse.csc_matrix, np.asarray])


def chunked(adata, chunks, container=sparse.csr_matrix):
    meta = container(np.zeros((0, 0), np.int32))
    matrix = da.from_array(dense(adata.X), chunks=chunks).map_blocks(container, meta=meta)
    return ad.AnnData(matrix, obs=adata.obs[["true_group"]].copy(), var=adata.var[[]].copy())


@CONTAINERS
@pytest.mark.parametrize("chunks", [(50, -1), (-1, 25), (7, 31), ((0, 119, 1), -1)])
def test_any_chunking_gives_the_same_lazy_layers(small, container, chunks):
    lazy = chunked(small, chunks, container)
    nv.tl.nbvcp(lazy, outputs=OUTPUTS)
    assert all(isinstance(lazy.layers[f"nbvcp_{name}"], da.Array) for name in OUTPUTS)
    assert_same_results(lazy, nv.tl.nbvcp(small, outputs=OUTPUTS, copy=True), rtol=0)


def test_the_default_fit_reads_each_chunk_once(small):
    reads = []
    lazy = chunked(small, (30, -1))

    def noted(chunk):
        reads.append(chunk.shape)
        return chunk

    lazy.X = lazy.X.map_blocks(noted, meta=lazy.X._meta)
    nv.tl.nbvcp(lazy)
    assert reads == [(30, 60)] * 4


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(processes=True, **options) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


@NOISE_ALONE
@pytest.mark.parametrize("variant", VARIANTS)
def test_worker_processes_give_the_same_results(client, fits, variant):
    expected = fits(variant)
    lazy = chunked(expected, (70, -1))
    with client.as_current():
        before = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
        nv.tl.nbvcp(lazy, outputs=OUTPUTS, **VARIANTS[variant])
        assert client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks) > before
        # BLAS rounds a row of a float32 product differently by its place in a block, and factors pass through zero.
        assert_same_results(lazy, expected, rtol=1e-5, atol=1e-5 if variant == "factors" else 0)
    # A worker that started JAX would reserve most of a shared GPU.
    started = client.run(lambda: bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None)))
    assert not any(started.values())


def test_a_csc_file_is_rechunked_by_a_method_that_takes_sparse_chunks(client, fits, tmp_path):
    expected = fits("default")
    ad.AnnData(sparse.csc_matrix(expected.X)).write_h5ad(tmp_path / "csc.h5ad")
    with h5py.File(tmp_path / "csc.h5ad") as file:
        lazy = ad.AnnData(ad.experimental.read_elem_lazy(file["X"], chunks=(200, 40)))
    # Dask chooses this for itself in a large file.
    with client.as_current(), dask.config.set({"array.rechunk.method": "p2p"}):
        nv.tl.nbvcp(lazy, outputs=())
    np.testing.assert_allclose(lazy.var["nbvcp_r"], expected.var["nbvcp_r"], rtol=1e-6)


@pytest.mark.parametrize("how", ["workers", "backed"])
def test_the_test_by_sample_needs_no_counts_in_memory(client, how, tmp_path):
    local = nv.datasets.simulate(200, 150, n_groups=2)
    local.obs["donor"] = np.arange(200) % 5
    local.obs["type"] = np.arange(200) // 100
    local.write_h5ad(tmp_path / "x.h5ad")
    other = ad.read_h5ad(tmp_path / "x.h5ad", backed="r") if how == "backed" else chunked(local, (70, -1))
    other.obs = local.obs.copy()
    with client.as_current():
        for adata in (local, other):
            nv.tl.markers(adata, "true_group", sample="donor", within="type")
    pd.testing.assert_frame_equal(nv.get.markers(other), nv.get.markers(local))


def test_other_functions_on_workers(client, fits):
    local = fits("default")
    lazy = chunked(local, (70, -1))
    with client.as_current():
        for adata in (local, lazy):
            nv.tl.nbvcp(adata)
            nv.tl.goodness_of_fit(adata)
            nv.tl.markers(adata, "true_group")
            nv.pp.thin(adata, 0.5)
            nv.pp.split(adata, method="dirichlet-multinomial")
            nv.pp.normalize(adata, reference_depth=20)
            nv.pp.normalize(adata)
            assert "previous_X" not in adata.layers
        assert_same_results(lazy, local)
        for layer in ("thinned", "split_1"):
            np.testing.assert_array_equal(dense(lazy.layers[layer]), dense(local.layers[layer]))
        np.testing.assert_array_equal(dense(lazy.X), dense(local.X))
        assert nv.get.expression(lazy, "denoised", cells=[150, 3]).equals(
            nv.get.expression(local, "denoised", cells=[150, 3])
        )
        np.testing.assert_allclose(nv.get.markers(lazy)["scores"], nv.get.markers(local)["scores"], rtol=1e-5)
        del lazy.layers["counts"]
        with pytest.raises(ValueError, match="holds a fraction"):
            nv.tl.nbvcp(lazy)


@CONTAINERS
@pytest.mark.parametrize("how", ["backed", "lazy"])
def test_files_are_fitted_in_blocks_and_layers_streamed_to_disk(small, tmp_path, monkeypatch, container, how):
    expected = nv.tl.nbvcp(small, outputs=["log1p", "residuals"], groupby="true_group", copy=True)
    small.X = container(dense(small.X))
    small.write_h5ad(tmp_path / "counts.h5ad")
    monkeypatch.setattr(_blocks, "BLOCK_SIZE", 100)
    if how == "backed":
        adata = ad.read_h5ad(tmp_path / "counts.h5ad", backed="r")
        write = ad.AnnData.write_h5ad
    else:
        adata = ad.experimental.read_lazy(tmp_path / "counts.h5ad")
        write = nv.io.write
    nv.tl.nbvcp(adata, outputs=["log1p", "residuals"], groupby="true_group")
    assert isinstance(adata.layers["nbvcp_log1p"], da.Array)
    assert nv.get.expression(adata, "norm").equals(nv.get.expression(expected, "norm"))
    write(adata, tmp_path / "fitted.h5ad")
    assert_same_results(ad.read_h5ad(tmp_path / "fitted.h5ad"), expected, rtol=0)
    again = ad.experimental.read_lazy(tmp_path / "fitted.h5ad")
    np.testing.assert_allclose(nv.get.expression(again, "residuals"), expected.layers["nbvcp_residuals"], rtol=1e-5)


@pytest.mark.parametrize("step", [lambda adata: nv.pp.thin(adata, 0.5), nv.tl.nbvcp, nv.pp.normalize])
def test_files_keep_their_raw_and_stay_backed(small, tmp_path, step):
    small.raw = ad.AnnData(2 * small.X, obs=small.obs, var=small.var)
    small.write_h5ad(tmp_path / "in.h5ad")
    backed = ad.read_h5ad(tmp_path / "in.h5ad", backed="r")
    lazy = ad.experimental.read_lazy(tmp_path / "in.h5ad")
    if step is not nv.pp.normalize:
        step(backed)
        assert backed.isbacked
        np.testing.assert_array_equal(dense(backed.raw.X[:]), 2 * dense(small.X))
    step(lazy)
    nv.io.write(lazy, tmp_path / "out.h5ad")
    np.testing.assert_array_equal(dense(ad.read_h5ad(tmp_path / "out.h5ad").raw.X), 2 * dense(small.X))
