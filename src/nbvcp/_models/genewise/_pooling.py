"""The prior that pools the genes' logit p: a trend with expression, and one spread around it."""

import numpy as np

from ..._math._trend import expression_trend
from ._program import Data, cholesky

_LEAST_SPREAD = 0.05  # at 0 the model is the shared one, and the fit would creep there
_LEAST_DETERMINED = 0.002  # the guide's width is not accurate enough to show a smaller share
_ROUNDS = 10
_LONGEST_SHIFT, _MOST_RESCALING = 1.0, 3.0  # further off, a gene's likelihood is no longer Gaussian


def repooled(data: Data) -> tuple[Data, float]:
    """Refit the prior, move each gene's guide along with it, and estimate the nats that this gains.

    A gene's likelihood is taken as Gaussian, with whatever precision and slope its guide has beyond the prior's. The
    prior can then be fitted in closed form (MacKay's rule). Updating it from the guides alone would creep, since genes
    that the data say little about only repeat it.
    """
    (centre, width), params = data.pooling, data.start
    variance = (cholesky(params, np)[-2] ** 2).sum(0)
    precision = np.maximum(1 / variance - 1 / width**2, _LEAST_DETERMINED / width**2)
    offset = params["loc"][-2] - centre
    slope = offset * (precision + 1 / width**2)  # of the log-likelihood, at the old centre

    def log_evidence(shift: np.ndarray, width: float) -> float:
        pull = slope - precision * shift
        own = pull**2 / (precision + 1 / width**2) - np.log1p(precision * width**2)
        return (shift * (slope + pull) + own).sum() / 2

    shift, new_width = np.zeros_like(centre), width
    for _ in range(_ROUNDS):
        new_variance = 1 / (precision + 1 / new_width**2)
        determined = precision * new_variance
        shift = np.clip(
            expression_trend(slope * new_variance, determined, data.molecules), -_LONGEST_SHIFT, _LONGEST_SHIFT
        )
        new_offset = (slope - precision * shift) * new_variance
        # One imaginary gene at a spread of 1 keeps the rule defined for tiny data.
        new_width = np.sqrt((new_offset @ new_offset + 1) / (determined.sum() + 1))
        new_width = np.clip(new_width, max(width / _MOST_RESCALING, _LEAST_SPREAD), width * _MOST_RESCALING)

    new_variance = 1 / (precision + 1 / new_width**2)
    loc, log_scale = params["loc"].copy(), params["log_scale"].copy()
    loc[-2] = centre + shift + (slope - precision * shift) * new_variance
    log_scale[-2] += np.log(new_variance * (precision + 1 / width**2)) / 2
    moved = data._replace(pooling=(centre + shift, new_width), start=params | {"loc": loc, "log_scale": log_scale})
    return moved, abs(log_evidence(shift, new_width) - log_evidence(0 * shift, width))
