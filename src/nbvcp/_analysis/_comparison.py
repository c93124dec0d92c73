"""Models ranked by how well they predict cells that they have not seen."""

import numpy as np
import pandas as pd
from scipy import sparse

from .._counts import open_counts, scan
from .._models import Labels, Plan, Scale, fit_model


def held_out_scores(
    sample: sparse.csr_array, testing: np.ndarray, plans: dict[str, Plan], labels: dict[str, Labels], seed: int
) -> pd.DataFrame:
    """Fit each plan to the cells outside `testing`, and rank the plans on the others."""
    genes = np.ones(sample.shape[1], dtype=bool)
    train, test = (scan(open_counts(sample[cells]), genes, histogram=True) for cells in (~testing, testing))
    scores, facts = {}, {}
    for name, plan in plans.items():
        of_train, of_test = labels[name].of(~testing), labels[name].of(testing)
        fit = fit_model(plan, train, train.totals, of_train, Scale(), np.random.default_rng(seed))
        scores[name] = fit.log_predictive(test, of_test)
        facts[name] = {
            "n_parameters": fit.n_parameters(),
            "converged": fit.converged,
            "lower_bound": fit.scores_are_bounds,
        }
    return _ranking(pd.DataFrame(scores), pd.DataFrame.from_dict(facts, orient="index"))


def _ranking(scores: pd.DataFrame, facts: pd.DataFrame) -> pd.DataFrame:
    differences = scores.sub(scores[scores.mean().idxmax()], axis=0)
    columns = {"log_predictive": scores.mean(), "difference": differences.mean(), "difference_se": differences.sem()}
    table = pd.DataFrame(columns).join(facts).sort_values("log_predictive", ascending=False, kind="stable")
    tied = table[table["difference"] >= -2 * table["difference_se"]]
    table["chosen"] = table.index == tied["n_parameters"].idxmin()
    return table.sort_values("chosen", ascending=False, kind="stable").rename_axis("model")
