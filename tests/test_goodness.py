"""Goodness of fit, of genes and of cells."""

import numpy as np
import oracle
import pytest
from helpers import dense

import nbvcp as nv


def test_sparse_passes_equal_dense_sums(fitted):
    nv.tl.goodness_of_fit(fitted)
    above_floor = (fitted.obs["nbvcp_total"] >= fitted.uns["nbvcp"]["depth_floor"]).to_numpy()
    squares = fitted.layers["nbvcp_residuals"].astype(float) ** 2
    np.testing.assert_allclose(fitted.var["nbvcp_residual_variance"], squares[above_floor].mean(0), rtol=1e-5)
    np.testing.assert_allclose(
        fitted.obs["nbvcp_residual_score"], squares[:, fitted.var["nbvcp_mean"] >= 0.05].mean(1), rtol=1e-5
    )
    np.testing.assert_allclose(fitted.var["nbvcp_zeros_observed"], (dense(fitted.X)[above_floor] == 0).mean(0))
    if not {"nbvcp_r", "nbvcp_loadings"} & set(fitted.varm):
        p = fitted.var["nbvcp_p"].to_numpy() if "nbvcp_p" in fitted.var else fitted.uns["nbvcp"]["p"]
        gate = np.asarray(fitted.var.get("nbvcp_gate", 0.0))
        zeros = np.exp(oracle.log_pmf(0, fitted.var["nbvcp_r"].to_numpy(), p, fitted.obs["nbvcp_capture"], gate))
        np.testing.assert_allclose(fitted.var["nbvcp_zeros_expected"], zeros[above_floor].mean(0), atol=1e-6)


@pytest.mark.parametrize(("n_cells", "n_genes", "p"), [(1500, 2000, 0.9), (200, 1000, 0.99), (3000, 30, 0.9)])
def test_almost_nothing_is_flagged_under_the_model(n_cells, n_genes, p):
    adata = nv.datasets.simulate(n_cells, n_genes, p=p)
    nv.tl.nbvcp(adata, outputs=())
    nv.tl.goodness_of_fit(adata)
    assert (adata.var["nbvcp_misfit_fdr"] < 0.05).sum() <= 1


def test_planted_genes_and_cells_are_found():
    r = np.tile(np.geomspace(0.3, 10, 20), 50)
    p = np.full(1000, 0.9)
    gate = np.zeros(1000)
    r[:20] /= 4
    p[:20] = 36 / 37  # the same mean, with more variance
    r[20:40] = np.geomspace(3, 20, 20)
    gate[20:40] = 0.3
    adata = nv.datasets.simulate(1000, 1000, r=r, p=p, gate=gate)
    nv.tl.nbvcp(adata, outputs=())
    nv.tl.goodness_of_fit(adata)
    flagged = (adata.var["nbvcp_misfit_fdr"] < 0.05).to_numpy()
    assert flagged[1:40].all()  # the first has too few molecules to tell
    # The planted genes move the shared p, so a few others now misfit too, but far less.
    assert flagged[40:].mean() < 0.025
    assert adata.var["nbvcp_misfit"][40:].max() < adata.var["nbvcp_misfit"][:40].quantile(0.25)
    adata.X = dense(adata.X)
    adata.X[0] = adata.X[0, ::-1]
    nv.tl.nbvcp(adata, outputs=())
    nv.tl.goodness_of_fit(adata)
    assert adata.obs["nbvcp_residual_score"].argmax() == 0
