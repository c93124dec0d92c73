"""The calls that the verdict suggests."""

import anndata as ad
import pytest

import nbvcp as nv

PRIORS = nv.Priors(r=(0.1, 0.02), p=(2, 1), capture=(2, 18))


@pytest.mark.filterwarnings("ignore:The fit did not converge")
def test_the_suggested_call_keeps_the_priors_of_a_saved_fit(tmp_path):
    adata = nv.datasets.simulate(200, 150, rng=2)
    nv.tl.nbvcp(adata, priors=PRIORS, svi=nv.SVIOptions(max_steps=2, tolerance=1e-4), outputs=())
    adata.write_h5ad(tmp_path / "x.h5ad")
    call = nv.get.verdict(ad.read_h5ad(tmp_path / "x.h5ad")).rpartition(": ")[2]
    arguments = eval(call.replace("nv.tl.nbvcp(adata, ", "dict("), {"nv": nv})
    assert arguments == {"priors": PRIORS, "svi": nv.SVIOptions(tolerance=1e-4)}
