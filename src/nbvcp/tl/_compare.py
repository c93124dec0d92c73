"""Choosing among the models."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .. import _input as read
from .. import _messages as messages
from .._counts import open_counts
from .._depth import depth_floor
from .._inference import import_jax
from .._inference._predictive import log_predictive, population_prior
from .._options import Seed, Variant, check_fit_options, positive, whole
from .._statistics import cell_totals, scan

_LEAST_CELLS = 10


def compare(
    adata: AnnData,
    models: Mapping[str, Mapping[str, Any]],
    *,
    layer: str | None = None,
    mask_var: np.ndarray | str | None = None,
    held_out: float = 0.2,
    max_cells: int = 20_000,
    rng: Seed = 0,
) -> pd.DataFrame:
    """Fit several models to some of the cells, and score how well each predicts the others.

    A held-out cell's capture and its component or group are integrated out, so no model sees anything of it first.
    Near-empty barcodes are left out, and `adata` is not changed.

    Parameters
    ----------
    adata
        Raw UMI counts.
    models
        For each name, the arguments of :func:`~nbvcp.tl.nbvcp` that choose a model: `variable_capture`, `shared_p`,
        `zero_inflated`, `groupby`, `n_components`, `priors` and `svi`.
    layer, mask_var
        As in :func:`~nbvcp.tl.nbvcp`, for all models.
    held_out
        The share of the cells to score on.
    max_cells
        A random sample of this many cells stands for a larger data set.
    rng
        Seeds the choice of cells, and mixtures.

    Returns
    -------
    One row a model: the chosen one first, and the others from best to worst.

    `log_predictive`
        The mean log probability of a held-out cell, in nats.
    `difference`, `difference_se`
        The same, less that of the best-scoring model, and the standard error of that paired difference.
    `n_parameters`
        How many parameters all cells share.
    `chosen`
        True for the model with the fewest parameters within two standard errors of the best.
    `converged`
        Whether the fit converged.

    Examples
    --------
    >>> import nbvcp as nv
    >>> table = nv.tl.compare(nv.datasets.pbmc(), {"default": {}, "own p": {"shared_p": False}})
    >>> table.index[0]
    'own p'
    """
    import_jax()
    from .._inference._infer import infer

    if not isinstance(models, Mapping) or not models:
        raise TypeError('`models` must map names to arguments, as in {"default": {}, "own p": {"shared_p": False}}.')
    plans = {name: _plan(name, arguments) for name, arguments in models.items()}
    if positive(held_out, "held_out") >= 1:
        raise ValueError("`held_out` must be a share below 1.")
    generator = np.random.default_rng(rng)
    with read.reading_counts(adata, layer) as counts:
        labels = {
            variant.groupby: read.group_labels(adata, variant.groupby)[0]
            for variant, *_ in plans.values()
            if variant.groupby
        }
        start = messages.info(f"comparing {len(plans)} models")
        mask = read.gene_mask(adata, mask_var)
        totals = cell_totals(counts, mask)
    read.require_molecules(totals)
    rows = np.sort(
        generator.permutation(np.flatnonzero(totals >= depth_floor(totals)))[: whole(max_cells, "max_cells")]
    )
    testing = generator.permutation(len(rows)) < held_out * len(rows)
    needed = max(_LEAST_CELLS, *(variant.n_components or 1 for variant, *_ in plans.values()))
    if testing.sum() < 2 or (~testing).sum() < needed:
        raise ValueError(f"{len(rows)} cells are too few: {needed} are needed to fit, and 2 to hold out.")
    sample = counts.take(rows)
    train, test = open_counts(sample[~testing]), open_counts(sample[testing])
    of_train, of_test, seed = scan(train, mask), scan(test, mask), generator.integers(2**32)

    scores, table = {}, {}
    for name, (variant, priors, svi) in plans.items():
        group = labels.get(variant.groupby or "", np.zeros(adata.n_obs, dtype=np.int64))[rows[~testing]]
        fit = infer(
            train,
            of_train,
            mask,
            variant,
            group=np.unique(group, return_inverse=True)[1],
            priors=priors,
            options=svi,
            rng=np.random.default_rng(seed),
            progress=messages.talkative(),
        )
        n_groups = len(fit.group_weights)
        prior = population_prior(fit.cells, n_groups) if variant.variable_capture else None
        scores[name] = log_predictive(test, of_test, fit.genes, prior, fit.group_weights)
        per_gene = n_groups + (not variant.shared_p) + variant.zero_inflated
        others = variant.shared_p + n_groups * (1 + variant.variable_capture) - 1
        table[name] = {"n_parameters": per_gene * mask.sum() + others, "converged": fit.converged}
        if not fit.converged:
            messages.warn(f"The fit of {name!r} did not converge: give it `svi=nv.SVIOptions(max_steps=...)`.")
    result = _ranking(pd.DataFrame(scores), pd.DataFrame.from_dict(table, orient="index"))
    messages.finished(start, f"chose {result.index[0]!r}")
    return result


def _plan(name: str, arguments: Mapping[str, Any]) -> tuple[Variant, Any, Any]:
    allowed = [*Variant.__dataclass_fields__, "priors", "svi"]
    if not isinstance(arguments, Mapping) or set(arguments) - set(allowed):
        raise TypeError(f"Model {name!r} must be a dictionary with keys from {allowed}, not {arguments!r}.")
    variant = Variant(**{key: value for key, value in arguments.items() if key not in ("priors", "svi")})
    return variant, *check_fit_options(variant, arguments.get("priors"), arguments.get("svi"))


def _ranking(scores: pd.DataFrame, facts: pd.DataFrame) -> pd.DataFrame:
    differences = scores.sub(scores[scores.mean().idxmax()], axis=0)
    columns = {"log_predictive": scores.mean(), "difference": differences.mean(), "difference_se": differences.sem()}
    table = pd.DataFrame(columns).join(facts).sort_values("log_predictive", ascending=False, kind="stable")
    tied = table[table["difference"] >= -2 * table["difference_se"]]
    table["chosen"] = table.index == tied["n_parameters"].idxmin()
    return table.sort_values("chosen", ascending=False, kind="stable").rename_axis("model")
