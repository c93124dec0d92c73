"""Input as users bring it, and what is left of their object."""

import io
import subprocess
import sys
import tracemalloc

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import VARIANTS, assert_same_results, dense, results
from scipy import sparse

import nbvcp as nv
from nbvcp._analysis._layers import OUTPUTS
from nbvcp._anndata import _commit
from nbvcp._counts import _blocks


def untidy(counts, container):
    """Split each count over two entries in reverse order, and store a zero, too."""
    tidy = container(counts)
    rows = [slice(a, b) for a, b in zip(tidy.indptr[:-1], tidy.indptr[1:], strict=True)]
    indices = [np.r_[tidy.indices[row][::-1], tidy.indices[row], 0] for row in rows]
    data = [np.r_[tidy.data[row][::-1] - 1, np.ones_like(tidy.data[row]), 0] for row in rows]
    indptr = np.cumsum([0, *map(len, data)])
    return container((np.concatenate(data), np.concatenate(indices), indptr), shape=counts.shape)


def wide_indices(counts):
    matrix = sparse.csr_array(counts)
    matrix.indices = matrix.indices.astype(np.int64)
    matrix.indptr = matrix.indptr.astype(np.int64)
    return matrix


FORMS = {
    **{kind.__name__: kind for kind in (sparse.csr_array, sparse.csc_matrix, sparse.csc_array, np.asfortranarray)},
    **{f"dense {t}": lambda x, t=t: x.astype(t) for t in ("u1", "i2", "u2", "u8", "f2", "f4", "f8", ">i4")},
    **{f"csr {t}": lambda x, t=t: sparse.csr_matrix(x.astype(t)) for t in ("u1", "i8", "u8", "f4", "f8")},
    "csc f4": lambda x: sparse.csc_matrix(x.astype("f4")),
    "untidy csr": lambda x: untidy(x, sparse.csr_matrix),
    "untidy csc": lambda x: untidy(x, sparse.csc_matrix),
    "64-bit indices": wide_indices,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_container_gives_the_same_result(small, form):
    expected = nv.tl.nbvcp(small, outputs=OUTPUTS, copy=True)
    small.X = matrix = FORMS[form](small.X.toarray())
    parts = [matrix.data, matrix.indices, matrix.indptr] if sparse.issparse(matrix) else [matrix]
    before = [part.copy() for part in parts]
    nv.tl.nbvcp(small, outputs=OUTPUTS)
    assert_same_results(small, expected, rtol=0)
    assert small.X is matrix
    for part, original in zip(parts, before, strict=True):
        np.testing.assert_array_equal(part, original)
        layer = small.layers["nbvcp_log1p"]
        assert not any(np.shares_memory(part, own) for own in (layer.data, layer.indices, layer.indptr))


@pytest.mark.filterwarnings("ignore::anndata.ImplicitModificationWarning")
@pytest.mark.parametrize("step", [nv.tl.nbvcp, nv.pp.normalize])
def test_a_view_takes_results_and_leaves_its_parent(small, step):
    counts = small.X.copy()
    view = small[10:, 5:]
    expected = small[10:, 5:].copy()
    step(view)
    step(expected)
    assert_same_results(view, expected, rtol=0)
    np.testing.assert_array_equal(dense(view.X), dense(expected.X))
    assert not results(small)
    assert not small.uns
    assert (counts != small.X).nnz == 0


@pytest.mark.filterwarnings("ignore:.*names are not unique")
def test_duplicate_names(small):
    expected = nv.tl.nbvcp(small, outputs=OUTPUTS, copy=True)
    small.obs_names = ["cell"] * 120
    small.var_names = ["a", "b"] * 30
    nv.tl.nbvcp(small, outputs=OUTPUTS)
    assert_same_results(small, expected, rtol=0)
    assert nv.get.expression(small, "norm", genes="a").shape == (120, 30)


@pytest.mark.parametrize("variant", ["default", "constant", "own_p", "gates", "mixture"])
def test_empty_cells_and_genes_are_finite_and_change_nothing(small, variant):
    outputs = ["norm", "log1p", "denoised", "residuals"]
    expected = nv.tl.nbvcp(small, outputs=outputs, copy=True, **VARIANTS[variant])
    padded = ad.AnnData(sparse.block_diag([small.X, sparse.csr_matrix((50, 0))], format="csr"))
    nv.tl.nbvcp(padded, outputs=outputs, **VARIANTS[variant])
    assert_same_results(padded[:120], expected, rtol=1e-4 if variant in ("own_p", "gates") else 1e-9, skip=["seed"])
    padded = ad.AnnData(sparse.block_diag([small.X, sparse.csr_matrix((50, 5))], format="csr"))
    nv.tl.nbvcp(padded, outputs=OUTPUTS, **VARIANTS[variant])
    assert all(np.isfinite(values).all() for values in results(padded).values())


@pytest.mark.parametrize(
    "counts", [[[1]], [[0, 5]], [[3], [0], [1]], [[1, 0], [0, 1]], [[100_000_000, 1], [2, 3]], [[7, 7]] * 9]
)
@pytest.mark.parametrize("variant", ["default", "constant", "own_p", "gates"])
@pytest.mark.filterwarnings("ignore:The fit did not converge")
def test_tiny_and_extreme_matrices_stay_finite(counts, variant):
    adata = ad.AnnData(np.array(counts))
    nv.tl.nbvcp(adata, outputs=OUTPUTS, svi=nv.SVIOptions(max_steps=100), **VARIANTS[variant])
    assert all(np.isfinite(values).all() for values in results(adata).values())


def test_only_gene_expression_is_fitted(small, scanpy_settings):
    small.var["feature_types"] = pd.Categorical(["Gene Expression"] * 50 + ["Antibody Capture"] * 10)
    log = io.StringIO()
    scanpy_settings(logfile=log, verbosity=2)
    with pytest.warns(UserWarning, match="under half the reference"):
        nv.tl.nbvcp(small, reference_depth=1292)
    for phrase in ("50 gene expression features only", "Antibody Capture", "log counts at 1,292 UMIs", "(assumed)"):
        assert phrase in log.getvalue()
    genes = nv.tl.nbvcp(ad.AnnData(small.X[:, :50]), copy=True)
    np.testing.assert_allclose(small.var["nbvcp_r"][:50], genes.var["nbvcp_r"])
    assert small.var["nbvcp_r"][50:].isna().all()
    totals = genes.obs["nbvcp_total"].to_numpy()[:, None]
    np.testing.assert_allclose(dense(small.layers["nbvcp_norm"]), dense(small.X) * 1292 / totals, rtol=1e-6)
    assert small.layers["nbvcp_log1p"].nnz == small.X.nnz


@pytest.mark.parametrize(
    ("value", "cause"),
    [(0.5, "a fraction"), (-1, "a negative"), (np.nan, "a missing"), (np.inf, "an infinite"), (2.0**32, "too large")],
)
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_values_that_are_not_counts_are_refused_wherever_they_are(small, monkeypatch, container, value, cause):
    monkeypatch.setattr(_blocks, "BLOCK_SIZE", 200)
    small.layers["umis"] = small.X.copy()
    small.raw = small.copy()
    values = small.X.toarray().astype(float)
    values[-1, -1] = value
    small.X = small.layers["scaled"] = container(values)
    with pytest.raises(ValueError, match=rf"{cause}.* row 119, column 59.*pass `layer='umis'` or `adata.raw"):
        nv.tl.nbvcp(small, mask_var=np.arange(60) >= 30 if cause == "a fraction" else np.arange(60) < 30)
    assert not results(small)


def test_integers_that_would_wrap_are_refused():
    with pytest.raises(ValueError, match="largest supported count is 100,000,000"):
        nv.tl.nbvcp(ad.AnnData(np.array([[2**32 + 1, 1]])))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layer": "nope"}, "no layer 'nope'"),
        ({"outputs": ["lognorm"]}, "`outputs` must be one of"),
        ({"outputs": None}, "must be a list"),
        ({"mask_var": "nope"}, "must name a column"),
        ({"mask_var": np.arange(60)}, "True or False"),
        ({"mask_var": np.zeros(60, dtype=bool)}, "no genes"),
        ({"reference_depth": 0}, "positive number"),
        ({"reference_depth": np.nan}, "positive number"),
        ({"mean_capture": 1.5}, "at most 1"),
        ({"mean_capture": 0.1, "molecules_per_cell": 1e4}, "pass only one"),
        ({"molecules_per_cell": 2}, "check the units"),
        ({"spike_ins": "true_gate"}, "positive number of input molecules"),
        ({"n_components": 101}, "from 1 to 100"),
        ({"n_components": 2.5}, "whole number"),
        ({"n_factors": 6, "shared_p": False}, "cannot be combined"),
        ({"priors": nv.Priors(gate=(1, 3))}, "needs `zero_inflated=True`"),
        ({"shared_p": "no"}, "True or False"),
        ({"priors": {"r": (1, 1)}}, "nv.Priors"),
        ({"key_added": "a/b"}, "without a slash"),
    ],
)
def test_bad_options(small, arguments, message):
    with pytest.raises((ValueError, KeyError, TypeError), match=message):
        nv.tl.nbvcp(small, **arguments)


def test_nothing_to_fit_and_too_many_groups():
    with pytest.raises(ValueError, match="is empty"):
        nv.tl.nbvcp(ad.AnnData(shape=(3, 3)))
    for shape in ((3, 3), (0, 3)):
        with pytest.raises(ValueError, match="no molecules"):
            nv.tl.nbvcp(ad.AnnData(np.zeros(shape)))
    with pytest.raises(ValueError, match="at most 500"):
        nv.tl.nbvcp(nv.datasets.simulate(600, 5), groupby="true_capture")


def test_sparse_input_is_never_made_dense_and_dense_output_is_refused_early():
    rng = np.random.default_rng(0)
    n = 400_000
    adata = ad.AnnData(
        sparse.csr_matrix((rng.integers(1, 9, n), (rng.integers(n, size=n), rng.integers(900, size=n))), (n, n))
    )
    with pytest.raises(MemoryError, match=r"640\.0 GB.*nv.get.expression"):
        nv.tl.nbvcp(adata, outputs="denoised")
    tracemalloc.start()
    nv.tl.nbvcp(adata)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * n * 900  # less than even the genes that have counts would take


@pytest.mark.parametrize("fails", ["nbvcp_r", "nbvcp_log1p", "nbvcp"])
def test_an_interrupt_while_writing_leaves_the_object_as_it_was(small, monkeypatch, fails):
    nv.tl.nbvcp(small, groupby="true_group")
    before = small.copy()
    interrupted = []

    put = _commit._put

    def interrupt_once(entries, name, value):
        put(entries, name, value)
        if name == fails and not interrupted:
            interrupted.append(True)
            raise KeyboardInterrupt

    monkeypatch.setattr(_commit, "_put", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        nv.tl.nbvcp(small, reference_depth=5)
    assert_same_results(small, before, rtol=0)
    assert small.uns["nbvcp"]["params"]["groupby"] == "true_group"
    assert (small.X != before.X).nnz == 0


def test_no_global_state_changes_and_normalize_needs_no_jax():
    script = """
import sys, matplotlib, numpy as np, scanpy
before = dict(dict.items(matplotlib.rcParams)), np.random.get_state()[1].tobytes()
import nbvcp as nv
from nbvcp._analysis._layers import OUTPUTS
adata = nv.datasets.simulate(30, 20)
nv.pp.normalize(adata.copy())
assert "jax" not in sys.modules
nv.tl.nbvcp(adata, n_components=2, outputs="resampled")
import jax
config = dict(jax.config.values)
nv.tl.nbvcp(adata, n_components=2)
assert dict(jax.config.values) == config and jax.numpy.ones(1).dtype == "float32"
assert before == (dict(dict.items(matplotlib.rcParams)), np.random.get_state()[1].tobytes())
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.filterwarnings("ignore::anndata.ImplicitModificationWarning")
@pytest.mark.parametrize("step", [lambda view: nv.pp.thin(view, 0.5), nv.pp.split, nv.tl.nbvcp])
def test_a_changed_view_shares_nothing_with_its_parent(small, step):
    small.X = dense(small.X).astype(np.float32)
    view = small[:50]
    step(view)
    assert not np.shares_memory(view.X, small.X)
