"""Fit a `p` for each gene or gates, alternating SVI on the genes with passes that update the cells."""

import numpy as np
from scipy.special import gammaln

from .._counts import Counts
from .._distribution import logit_normal_moments
from .._fit import Genes
from .._options import Priors, Variant
from .._statistics import Histogram, Statistics
from ._capture import place_by_totals, place_genewise
from ._genewise import PROGRAM, Data, cholesky
from ._shared_fit import Solution
from ._svi import Optimisation, Params, pad, padded_size

_LEAST_SPREAD = 0.05  # of logit p between genes; at 0 the model is the shared one, and the fit would creep there


def fit_genewise(
    counts: Counts,
    statistics: Statistics,
    seen: np.ndarray,
    shared: Solution,
    variant: Variant,
    priors: Priors,
    optimisation: Optimisation,
) -> Solution:
    """Fit the genes in `seen`, starting from the solution with one `p`."""
    totals, prior = statistics.totals, shared.capture_prior
    filled = totals > 0
    capture = place_by_totals(totals, np.zeros_like(totals), shared.genes, prior).relative_capture
    level = np.log(capture[filled]).mean()
    data = prepare(statistics.histogram.of_genes(seen), capture[filled], shared.genes, variant, priors)
    constant, params = data.constant, data.start
    # A pass costs as much as many steps on a large matrix, so rounds are longer there.
    most_steps = 8 + int(filled.sum()) // 10_000
    while True:
        if prior is not None:
            genes = summarise(params, variant).spread(seen)
            # More nodes mean compiling again, so begin with as many as fitted gates tend to need.
            least_nodes = max(len(data.nodes), 24 if variant.zero_inflated else 16)
            cells, _, grid, sums = place_genewise(counts, statistics, genes, prior, capture, for_genes=least_nodes)
            # The counts do not fix the scale of capture, which would otherwise drift from round to round.
            drift = np.log(cells.relative_capture[filled]).mean() - level
            capture = cells.relative_capture / np.exp(drift)
            data = data._replace(
                nodes=grid.nodes - drift,
                cells_at=sums["cells"],
                molecules_at=sums["molecules"][seen].T,
                detected_at=sums["detections"][seen].T if variant.zero_inflated else None,
                constant=constant + sums["constant"] - drift * totals.sum(),
            )
        first = len(optimisation.losses)
        n_latent = 10 * (params["loc"].size + int(filled.sum()))  # tenfold, as a whole round's gain is judged
        fitted = optimisation.run(PROGRAM, _padded(data._replace(start=params)), n_latent, most_steps=most_steps)
        params = {name: values[..., : seen.sum()] if values.ndim else values for name, values in fitted.items()}
        gain = optimisation.losses[first] - optimisation.losses[-1]
        optimisation.converged &= gain < optimisation.options.tolerance * n_latent
        if optimisation.converged or optimisation.exhausted:
            return Solution(summarise(params, variant), prior)
        if data.pooling is not None:
            data = data._replace(pooling=_pooling(params, data))


def prepare(histogram: Histogram, capture: np.ndarray, shared: Genes, variant: Variant, priors: Priors) -> Data:
    """Arrange the statistics as they are for constant capture, with the guide started at moment estimates."""
    n_genes = len(shared.theta)
    detected, molecules, squares = (histogram.gene_sums(n_genes, power) for power in (0, 1, 2))
    mean, log_odds = molecules / capture.sum(), np.log(shared.theta)
    pooling, start, blocks = None, {}, []  # each block is a location and a scale
    if variant.zero_inflated:
        a, b = priors.gate
        predicted = np.exp(-mean / shared.theta * np.log1p(shared.theta * np.median(capture)))
        excess = np.clip(1 - detected / len(capture) / (1 - predicted), 0, 0.9)
        evidence = len(capture) * (1 - predicted) ** 4 / 2
        gate = (a + evidence * excess) / (a + b + evidence)
        blocks.append((np.log(gate / (1 - gate)), (2 + 2 * evidence * gate * (1 - gate)) ** -0.5))
    if variant.shared_p:
        start = {"p_loc": log_odds[0], "p_log_scale": np.log(shared.log_theta_sd[0] / 2)}
    else:
        chance_pairs = mean**2 * (capture @ capture)
        dispersion = np.maximum((squares - molecules) / chance_pairs - 1, 0.1 + chance_pairs**-0.5)
        precision = (squares - molecules) / (2 + (squares - molecules) / len(capture) * 4)
        own = np.log(mean * dispersion)
        determined = (0.01 + precision) / (1 + precision)
        centre = _trend(determined * own, determined, molecules)
        log_odds = (centre + precision * own) / (1 + precision)
        pooling = centre, np.array(1.0)
        blocks.append((log_odds, 0.7 / np.sqrt(1 + precision)))
    blocks.append((np.log(mean), 0.7 / np.sqrt(np.minimum(molecules, 10 * detected))))
    loc, scale = np.moveaxis(np.array(blocks), 1, 0)
    start |= {"loc": loc, "log_scale": np.log(scale), "slope": np.zeros((len(loc), *loc.shape))}

    repeated = histogram.value > 1
    return Data(
        gene_weight=np.ones(n_genes),
        detected=detected,
        molecules=molecules,
        pair_gene=histogram.gene[repeated].astype(np.int64),
        pair_value=histogram.value[repeated].astype(float),
        pair_cells=histogram.cells[repeated],
        nodes=np.zeros(1),
        cells_at=np.full(1, float(len(capture))),
        detected_at=detected[None] if variant.zero_inflated else None,
        molecules_at=molecules[None],
        constant=-histogram.cells @ gammaln(histogram.value + 1.0),
        r_prior=np.array(priors.r),
        p_prior=np.array(priors.p) if variant.shared_p else None,
        pooling=pooling,
        gate_prior=np.array(priors.gate) if variant.zero_inflated else None,
        start=start,
    )


def summarise(params: Params, variant: Variant) -> Genes:
    """Take the mean count and the gate at their means, `p` at its median, and the `r` that goes with those."""
    n_genes = params["loc"].shape[1]
    factor = cholesky(params, np)
    # Stored in the order log mean, logit p, logit gate.
    present = [2] * variant.zero_inflated + [1] * (not variant.shared_p) + [0]
    loc, covariance = np.zeros((n_genes, 3)), np.zeros((n_genes, 3, 3))
    loc[:, present] = params["loc"].T
    covariance[:, *np.ix_(present, present)] = np.einsum("ikg,jkg->gij", factor, factor)
    if variant.shared_p:
        loc[:, 1], covariance[:, 1, 1] = params["p_loc"], np.exp(2 * params["p_log_scale"])
    gate = gate_sd = np.zeros(n_genes)
    if variant.zero_inflated:
        gate, gate_sd = logit_normal_moments(loc[:, 2], np.sqrt(covariance[:, 2, 2]))
    r = np.exp(loc[:, 0] + covariance[:, 0, 0] / 2 - loc[:, 1]) / (1 - gate)
    slopes = np.stack([np.ones(n_genes), -np.ones(n_genes), gate], axis=1)  # of log r
    r_sd = r * np.sqrt(np.einsum("gi,gij,gj->g", slopes, covariance, slopes))
    return Genes(r[:, None], r_sd[:, None], np.exp(loc[:, 1]), np.sqrt(covariance[:, 1, 1]), gate, gate_sd, covariance)


def _trend(values: np.ndarray, weights: np.ndarray, molecules: np.ndarray) -> np.ndarray:
    """Return the parabola in log expression through Σ values / Σ weights, flattened where weights are few."""
    x = np.log(molecules)
    basis = np.vander((x - np.average(x, weights=weights + 1e-9)) / 3, 3)
    return basis @ np.linalg.solve(basis.T * weights @ basis + np.diag([1, 1, 1e-3]), values @ basis)


def _pooling(params: Params, data: Data) -> tuple[np.ndarray, np.ndarray]:
    """Update the trend and spread of logit p, counting each gene by how far its data determine it (MacKay's rule)."""
    centre, spread = data.pooling
    offset = params["loc"][-2] - centre
    determined = np.clip(1 - (cholesky(params, np)[-2] ** 2).sum(0) / spread**2, 0.01, 1)
    shift = np.clip(_trend(offset, determined, data.molecules), -1, 1)
    offset -= determined * shift
    # One imaginary gene at a spread of 1 keeps the rule defined for tiny data.
    return centre + shift, np.sqrt((offset @ offset + 1) / (determined.sum() + 1)).clip(_LEAST_SPREAD)


def _padded(data: Data) -> Data:
    genes, pairs = padded_size(len(data.gene_weight), cost=16), padded_size(len(data.pair_gene), cost=4)
    weights = ("gene_weight", "detected", "molecules", "detected_at", "molecules_at")
    return data._replace(
        **{name: pad(values, genes, zeros=True) for name in weights if (values := getattr(data, name)) is not None},
        pooling=data.pooling and (pad(data.pooling[0], genes), data.pooling[1]),
        pair_gene=pad(data.pair_gene, pairs),
        pair_value=pad(data.pair_value, pairs),
        pair_cells=pad(data.pair_cells, pairs, zeros=True),
        start={name: pad(values, genes) if np.ndim(values) else values for name, values in data.start.items()},
    )
