"""Models ranked by how well they predict cells that they have not seen."""

import numpy as np
import pandas as pd
from scipy import sparse

from .._counts import open_counts, scan
from .._models import Labels, Plan, Scale, fit_model

_TIED_WITHIN = 2  # standard errors of the difference from the best, about a 95% interval


def held_out_scores(
    subsample: sparse.csr_array, testing: np.ndarray, plans: dict[str, Plan], labels: dict[str, Labels], seed: int
) -> pd.DataFrame:
    """Fit each plan to the cells outside `testing`, and rank the plans on the others."""
    all_genes = np.ones(subsample.shape[1], dtype=bool)
    train = scan(open_counts(subsample[~testing]), all_genes, histogram=True)
    test = scan(open_counts(subsample[testing]), all_genes, histogram=True)
    scores = {}
    facts = {}
    for name, plan in plans.items():
        fit = fit_model(plan, train, train.totals, labels[name].of(~testing), Scale(), np.random.default_rng(seed))
        scores[name] = fit.log_predictive(test, labels[name].of(testing))
        facts[name] = {
            "n_parameters": fit.n_parameters(),
            "converged": fit.converged,
            "lower_bound": fit.scores_are_bounds,
        }
    return _ranking(pd.DataFrame(scores), pd.DataFrame.from_dict(facts, orient="index"))


def _ranking(scores: pd.DataFrame, facts: pd.DataFrame) -> pd.DataFrame:
    """Put first the simplest model that is tied with the best. `scores` are cells × models."""
    best = scores.mean().idxmax()
    differences = scores.sub(scores[best], axis=0)  # cell by cell, so that the cells' own variation cancels
    columns = {"log_predictive": scores.mean(), "difference": differences.mean(), "difference_se": differences.sem()}
    table = pd.DataFrame(columns).join(facts).sort_values("log_predictive", ascending=False, kind="stable")
    tied = table[table["difference"] >= -_TIED_WITHIN * table["difference_se"]]
    table["chosen"] = table.index == tied["n_parameters"].idxmin()
    return table.sort_values("chosen", ascending=False, kind="stable").rename_axis("model")
