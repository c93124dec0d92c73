"""From the guide's parameters to the numbers that are stored."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from ..._base._fields import spread
from ..._math._distribution import CountDistribution, logit_normal_moments
from ..._svi._program import Params
from .._plan import Plan
from ._covariance import LOG_MEAN, LOGIT_GATE, LOGIT_P
from ._program import cholesky


class GenePosterior(NamedTuple):
    """Each gene's distribution at a capture of 1, and its uncertainty."""

    genes: CountDistribution
    gate_sd: np.ndarray
    covariance: np.ndarray  # genes × 3 × 3


def summarise(params: Params, plan: Plan) -> GenePosterior:
    """Take the mean count and the gate at their means, `p` at its median, and the `r` that goes with those."""
    n_genes = params["loc"].shape[1]
    in_block = []  # in the order of `_program.py`
    if plan.zero_inflated:
        in_block.append(LOGIT_GATE)
    if not plan.shared_p:
        in_block.append(LOGIT_P)
    in_block.append(LOG_MEAN)

    loc = np.zeros((n_genes, 3))
    loc[:, in_block] = params["loc"].T
    factor = cholesky(params, np)
    covariance = np.zeros((n_genes, 3, 3))
    rows, columns = np.ix_(in_block, in_block)
    covariance[:, rows, columns] = np.einsum("ikg,jkg->gij", factor, factor)
    if plan.shared_p:
        loc[:, LOGIT_P] = params["p_loc"]
        covariance[:, LOGIT_P, LOGIT_P] = np.exp(2 * params["p_log_scale"])

    gate = gate_sd = np.zeros(n_genes)
    if plan.zero_inflated:
        gate, gate_sd = logit_normal_moments(loc[:, LOGIT_GATE], np.sqrt(covariance[:, LOGIT_GATE, LOGIT_GATE]))
    log_mean = loc[:, LOG_MEAN] + covariance[:, LOG_MEAN, LOG_MEAN] / 2
    r = np.exp(log_mean - loc[:, LOGIT_P]) / (1 - gate)
    return GenePosterior(CountDistribution(r, np.exp(loc[:, LOGIT_P]), gate), gate_sd, covariance)


def gene_fields(params: Params, seen: np.ndarray, totals: np.ndarray, plan: Plan) -> dict[str, np.ndarray]:
    """Return a fit's fields. Genes that were not `seen` were left out, and get their posterior given the rest."""
    genes, gate_sd, covariance = summarise(params, plan)
    r, odds, gate = genes
    slopes_of_log_r = np.stack([np.ones_like(r), -np.ones_like(r), gate], axis=1)  # for the delta method
    r_sd = r * np.sqrt(np.einsum("gi,gij,gj->g", slopes_of_log_r, covariance, slopes_of_log_r))

    # An unseen gene has the typical odds, at which zeros update the Gamma prior of `r` exactly.
    typical_odds = np.median(odds)
    shape, prior_rate = plan.priors.r
    rate = prior_rate + np.log1p(typical_odds * totals / genes.mean.sum()).sum()
    a, b = plan.priors.gate
    unseen_variance = np.zeros(3)
    unseen_variance[LOG_MEAN] = np.log1p(1 / shape)
    unseen_variance[LOGIT_P] = np.log(odds).var() + np.median(covariance[:, LOGIT_P, LOGIT_P] ** 0.5) ** 2
    if plan.zero_inflated:
        unseen_variance[LOGIT_GATE] = 1 / a + 1 / b
    covariance = spread(covariance, seen, np.diag(unseen_variance))

    p = spread(odds / (1 + odds), seen, typical_odds / (1 + typical_odds))
    fields = {
        "r": spread(r, seen, shape / rate),
        "r_sd": spread(r_sd, seen, shape**0.5 / rate),
        "p": p,
        "p_sd": covariance[:, LOGIT_P, LOGIT_P] ** 0.5 * p * (1 - p),
        "covariance": covariance.reshape(len(seen), -1),
    }
    if plan.zero_inflated:
        fields["gate"] = spread(gate, seen, a / (a + b))
        fields["gate_sd"] = spread(gate_sd, seen, stats.beta.std(a, b))
    return fields
