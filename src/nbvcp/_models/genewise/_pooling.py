"""The prior that pools the genes' logit p: a trend with expression, and one spread around it."""

from typing import NamedTuple

import numpy as np

from ..._math._trend import expression_trend
from ._program import OWN_P, GeneInputs, Pooling, cholesky

_LEAST_SPREAD = 0.05  # at 0 the model is the shared one, and the fit would creep there
_LEAST_DETERMINED = 0.002  # the guide's width is not accurate enough to show a smaller share
_ROUNDS = 10  # of a fixed-point rule that is cheap beside one step of SVI
# Further off than this, a gene's likelihood is no longer Gaussian.
_LONGEST_SHIFT = 1.0
_MOST_RESCALING = 3.0


class _Likelihood(NamedTuple):
    """Each gene's Gaussian likelihood of logit p. A `shift` is that of the prior's centre."""

    precision: np.ndarray
    slope: np.ndarray  # of its log, at the old centre

    def variance(self, width: float) -> np.ndarray:
        """Return the posterior's variance."""
        return 1 / (self.precision + 1 / width**2)

    def pull(self, shift: np.ndarray) -> np.ndarray:
        """Return the slope at the shifted centre."""
        return self.slope - self.precision * shift

    def log_evidence(self, shift: np.ndarray, width: float) -> float:
        at_centre = shift * (self.slope + self.pull(shift))
        around_centre = self.pull(shift) ** 2 * self.variance(width) - np.log1p(self.precision * width**2)
        return (at_centre + around_centre).sum() / 2


def repooled(inputs: GeneInputs, pooling: Pooling) -> tuple[GeneInputs, float]:
    """Refit the prior, move each gene's guide along with it, and estimate the nats that this gains.

    A gene's likelihood is taken as Gaussian, with whatever precision and slope its guide has beyond the prior's. The
    prior can then be fitted in closed form (MacKay's rule). Updating it from the guides alone would creep, since genes
    that the data say little about only repeat it.
    """
    centre = np.asarray(pooling.centre)
    width = float(pooling.width)
    loc = np.array(inputs.start["loc"])
    log_scale = np.array(inputs.start["log_scale"])
    guide_variance = (cholesky(inputs.start, np)[OWN_P] ** 2).sum(0)
    precision = np.maximum(1 / guide_variance - 1 / width**2, _LEAST_DETERMINED / width**2)
    likelihood = _Likelihood(precision, slope=(loc[OWN_P] - centre) * (precision + 1 / width**2))

    shift, new_width = _best_prior(likelihood, width, np.asarray(inputs.molecules))
    loc[OWN_P] = centre + shift + likelihood.pull(shift) * likelihood.variance(new_width)
    log_scale[OWN_P] += np.log(likelihood.variance(new_width) / likelihood.variance(width)) / 2
    moved = inputs._replace(
        pooling=Pooling(centre + shift, np.array(new_width)),
        start=inputs.start | {"loc": loc, "log_scale": log_scale},
    )
    gain = likelihood.log_evidence(shift, new_width) - likelihood.log_evidence(np.zeros_like(shift), width)
    return moved, abs(gain)


def _best_prior(likelihood: _Likelihood, old_width: float, molecules: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the shift of each gene's centre, and the width."""
    narrowest = max(old_width / _MOST_RESCALING, _LEAST_SPREAD)
    widest = old_width * _MOST_RESCALING
    width = old_width
    for _ in range(_ROUNDS):
        variance = likelihood.variance(width)
        determined = likelihood.precision * variance
        shift = expression_trend(likelihood.slope * variance, determined, molecules)
        shift = np.clip(shift, -_LONGEST_SHIFT, _LONGEST_SHIFT)
        offset = likelihood.pull(shift) * variance
        # One imaginary gene at a spread of 1 keeps the rule defined for tiny data.
        width = np.sqrt((offset @ offset + 1) / (determined.sum() + 1))
        width = np.clip(width, narrowest, widest)
    return shift, width
