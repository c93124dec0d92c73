"""The factor model as a NumPyro program. The fit is variational EM in NumPy, and is tested against this."""

import numpyro
import numpyro.distributions as dist
from jax import Array
from jax import numpy as jnp


def model(counts: Array, log_size: Array, prior_sd: Array, r: float) -> None:
    """Draw each cell's factors and each gene's intercept and loadings, and observe the counts.

    `prior_sd` is genes × (1 + factors), with the intercept first. `log_size` is each cell's log relative capture.
    """
    n_factors = prior_sd.shape[1] - 1
    z = numpyro.sample("z", dist.Normal(jnp.zeros((len(counts), n_factors)), 1).to_event(2))
    w = jnp.asarray(numpyro.sample("w", dist.Normal(0, prior_sd).to_event(2)))
    log_mean = log_size[:, None] + w[:, 0] + z @ w[:, 1:].T
    numpyro.sample("counts", dist.NegativeBinomialLogits(r, log_mean - jnp.log(r)).to_event(2), obs=counts)
