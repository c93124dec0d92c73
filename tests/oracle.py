"""The model as it is written on paper, on a dense matrix. It shares no code with the package."""

import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.stats import nbinom
from scipy import stats


def model(counts, r_prior=(0.05, 0.01), p_prior=(1.0, 1.0), capture_prior=(2.0, 18.0)):
    n_cells, n_genes = counts.shape
    p = numpyro.sample("p", dist.Beta(*p_prior))
    r = numpyro.sample("r", dist.Gamma(*r_prior).expand([n_genes]))
    capture = numpyro.sample("capture", dist.Beta(*capture_prior).expand([n_cells]))
    p_hat = p * capture / (1 - p * (1 - capture))
    numpyro.factor("counts", nbinom.logpmf(counts, r, 1 - p_hat[:, None]).sum())


def log_pmf(counts, r, p, capture, gate=0.0):
    """Return SciPy's log probability of each entry, for any variant."""
    capture = np.asarray(capture)[..., None]
    negative_binomial = stats.nbinom.logpmf(counts, r, (1 - p) / (1 - p * (1 - capture))) + np.log1p(-gate)
    with np.errstate(divide="ignore"):
        return np.where(counts == 0, np.logaddexp(np.log(gate), negative_binomial), negative_binomial)
