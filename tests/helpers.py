import numpy as np
import pandas as pd
import pytest
from scipy import sparse

FEW_GENES = pytest.mark.filterwarnings("ignore:.* genes cannot show what most genes do")
DOMINATED = pytest.mark.filterwarnings("ignore:In most cells, most of the molecules")
NOISE_ALONE = pytest.mark.filterwarnings("ignore:No factor rises above noise")
N_FACTORS = 6
VARIANTS = {
    "default": {},
    "constant": {"variable_capture": False},
    "own_p": {"shared_p": False},
    "gates": {"zero_inflated": True},
    "own_p_gates": {"shared_p": False, "zero_inflated": True},
    "groups": {"groupby": "true_group"},
    "mixture": {"n_components": 2},
    "factors": {"n_factors": N_FACTORS},
    "constant_own_p": {"variable_capture": False, "shared_p": False},
    "constant_gates": {"variable_capture": False, "zero_inflated": True},
    "constant_own_p_gates": {"variable_capture": False, "shared_p": False, "zero_inflated": True},
    "constant_groups": {"variable_capture": False, "groupby": "true_group"},
    "constant_mixture": {"variable_capture": False, "n_components": 2},
}


def dense(matrix):
    matrix = matrix.compute() if hasattr(matrix, "compute") else matrix
    return matrix.toarray() if sparse.issparse(matrix) else np.asarray(matrix)


def results(adata):
    """Everything that a fit wrote, as arrays."""
    found = {}
    for attribute in ("obs", "var", "obsm", "varm", "layers"):
        entries = getattr(adata, attribute)
        for name in entries:
            if str(name).startswith("nbvcp_") or name == "X_nbvcp":
                values = entries[name]
                found[attribute, name] = dense(
                    values.cat.codes if isinstance(values.dtype, pd.CategoricalDtype) else values
                )
    return found


def assert_same_results(first, second, rtol=1e-6, skip=(), atol=0):
    first = results(first)
    second = results(second)
    assert first
    assert first.keys() == second.keys()
    for key in first:
        if key[1].removeprefix("nbvcp_") not in skip:
            np.testing.assert_allclose(first[key], second[key], rtol=rtol, atol=max(atol, rtol / 100), err_msg=str(key))


def theta(adata):
    p = adata.var["nbvcp_p"].to_numpy() if "nbvcp_p" in adata.var else adata.uns["nbvcp"]["p"]
    return adata.obs["nbvcp_capture"].to_numpy()[:, None] * p / (1 - p)
