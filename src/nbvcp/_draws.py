"""Draws of the parameters from a stored posterior, and of counts from those."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from ._distribution import CountDistribution, logit_normal_moments
from ._fit import Fit


class Draws(NamedTuple):
    """Draws along the first axis."""

    r: np.ndarray  # draws × genes × groups
    theta: np.ndarray  # draws × genes
    gate: np.ndarray
    relative_capture: np.ndarray  # draws × cells

    def counts(self, group: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return posterior predictive counts: draws × cells × genes."""
        counts = np.empty((*self.relative_capture.shape, self.r.shape[1]), dtype=np.int64)
        for draw, (r, theta, gate, capture) in enumerate(zip(*self, strict=True)):
            counts[draw] = CountDistribution(r.T[group], capture[:, None] * theta, gate).draw(rng)
        return counts


def draw_parameters(fit: Fit, n_draws: int, rng: np.random.Generator) -> Draws:
    """Draw the parameters of the fit's genes, which must all be fitted, and of its cells."""
    genes, shared_noise = fit.genes, rng.standard_normal((n_draws, 1))
    if genes.covariance is None:
        # Along the ridge, all r fall as θ rises. The rest of each r's variance is its own.
        ridge = np.exp(genes.log_theta_sd * shared_noise)
        squared_cv = (genes.r_sd / genes.r) ** 2
        own = np.maximum(squared_cv - genes.log_theta_sd[:, None] ** 2, squared_cv / 100)
        r = rng.gamma(1 / own, genes.r * own, (n_draws, *own.shape)) / ridge[..., None]
        theta, gate = genes.theta * ridge, np.zeros_like(ridge)
    else:
        noise = rng.standard_normal((n_draws, len(genes.theta), 3))
        if fit.variant.shared_p:
            noise[..., 1] = shared_noise
        offsets = np.einsum("gij,dgj->idg", np.linalg.cholesky(genes.covariance + 1e-14 * np.eye(3)), noise)
        mean = genes.counts(np.ones(1)).mean * np.exp(offsets[0] - genes.covariance[:, 0, 0] / 2)
        theta, gate = genes.theta * np.exp(offsets[1]), np.zeros_like(mean)
        if fit.variant.zero_inflated:
            gate = expit(_logit_location(genes.gate, np.sqrt(genes.covariance[:, 2, 2])) + offsets[2])
        r = (mean / theta / (1 - gate))[..., None]
    return Draws(r, theta, gate, fit.cells.relative_capture * _capture_noise(fit, n_draws, rng))


def capture_beta(fit: Fit) -> tuple[np.ndarray, np.ndarray]:
    """Return the Beta distribution of each cell's capture; a very narrow one if it is constant or capped."""
    mean = np.minimum(fit.capture, 1 - 1e-9)
    sd = np.clip(
        mean * fit.cells.capture_cv, 1e-9 * mean, np.sqrt(mean * (1 - mean)) * np.minimum(0.7, 10 * np.sqrt(1 - mean))
    )
    size = mean * (1 - mean) / sd**2 - 1
    return mean * size, (1 - mean) * size


def _capture_noise(fit: Fit, n_draws: int, rng: np.random.Generator) -> np.ndarray:
    if not fit.variant.variable_capture:
        return np.ones((n_draws, 1))
    return rng.beta(*capture_beta(fit), (n_draws, len(fit.capture))) / fit.capture


def _logit_location(mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """Return the location of the logit-normal distribution with this mean."""
    location = logit(mean)
    for _ in range(10):
        location = location + logit(mean) - logit(logit_normal_moments(location, sd)[0])
    return location
