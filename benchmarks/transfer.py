"""Labels transferred to new cells, beside Scanpy's ingest and Harmony, and the novelty of types that were left out."""

import numpy as np
import ours
import peers
import queries
from common import parser, run
from data import codes, present
from report import as_table, mean_and_span, show, show_results, span
from sklearn.metrics import roc_auc_score

import nbvcp as nv

PARTS = ["accuracy", "alone", "novelty", "foreign"]
# A type is left out of the reference if it has more cells than the first, and the query at least the second.
LEAST_OF_A_TYPE = 50
LEAST_IN_QUERY = 10
LEAST_ALONE = 30  # cells, for a type to be a query of its own
CONFIDENT = 0.9
TOLERATED_LOSS = 0.1  # of accuracy, in a type that is projected alone
B_CELLS = ("B", "B cells", "CD19+ B")
PEERS = ["`sc.tl.ingest`", "Harmony"]


def projected(query, reference):
    """Return the query's `obs`, with whether the reference has each cell's type, and how the cell was labelled."""
    obs = nv.tl.project(query, reference, labels="label", copy=True).obs
    obs["known"] = obs["label"].isin(reference.obs["label"].unique())
    obs["right"] = obs["nbvcp_label"].astype(str) == obs["label"].astype(str)
    obs["unknown"] = obs["nbvcp_label"] == "unknown"
    return obs


def batches_of_both(query, reference):
    """Number the batches of the reference's cells and then the query's. The query is always a batch of its own."""
    of_reference = np.zeros(reference.n_obs, int)
    if "batch" in reference.obs:
        of_reference = codes(reference.obs["batch"].to_numpy(str))
    return np.concatenate([of_reference, np.full(query.n_obs, of_reference.max() + 1)])


def accuracy(query, reference):
    """Score the cells of known types. An "unknown" counts as wrong."""
    obs = projected(query, reference)
    known = obs["known"].to_numpy()
    truth = obs["label"].to_numpy(str)
    labels = reference.obs["label"].to_numpy(str)
    by_ingest = peers.labels_by_ingest(reference.X, labels, query.X)
    by_harmony = peers.labels_by_harmony(reference.X, labels, query.X, batches_of_both(query, reference))
    return {
        "Ours": obs["right"][known].mean(),
        "`sc.tl.ingest`": np.mean((by_ingest == truth)[known]),
        "Harmony": np.mean((by_harmony == truth)[known]),
        "Unknown, %": 100 * obs["unknown"][known].mean(),
        "Right if confident, %": 100 * obs["right"][obs["nbvcp_label_confidence"] >= CONFIDENT].mean(),
    }


def alone(query, reference):
    """Yield each type, with its accuracy within the whole query and as a query of its own."""
    for kind, cells in projected(query, reference).groupby("label", observed=True):
        if len(cells) >= LEAST_ALONE and cells["known"].all():
            by_itself = projected(query[cells.index], reference)
            yield kind, {"Mixed": cells["right"].mean(), "Alone": by_itself["right"].mean()}


def left_out(query, reference):
    """Yield each type, with its novelty when the reference lacks it. The reference must not be fitted yet."""
    for kind, n_in_query in query.obs["label"].value_counts().items():
        of_kind = reference.obs["label"] == kind
        if n_in_query < LEAST_IN_QUERY or n_in_query + of_kind.sum() <= LEAST_OF_A_TYPE:
            continue
        obs = projected(query, ours.fit_factors(reference[~of_kind].copy()))
        obs = obs[obs["known"] | (obs["label"] == kind)]
        novel = ~obs["known"]
        auroc = roc_auc_score(novel, obs["nbvcp_novelty"])
        yield kind, {"AUROC": auroc, "Unknown, %": 100 * obs["unknown"][novel].mean()}


def show_accuracy(table):
    show("Accuracy", table.sort_index(), {"Unknown, %": 1, "Right if confident, %": 1})
    table["Best peer"] = table[PEERS].max(axis=1)
    table["Ours less the best peer"] = table["Ours"] - table["Best peer"]
    summary = {f"all {len(table)} cases": table.apply(mean_and_span).to_dict()}
    for query, cases in table.groupby(level=0):
        summary[query] = cases.apply(mean_and_span).to_dict()
    show("Accuracy: mean (range). The best peer is chosen for each case", summary)


def show_alone(table):
    show("Each type as a query of its own", table)
    holds = table["Alone"] >= table["Mixed"] - TOLERATED_LOSS
    held = f"{holds.sum()} of {len(table)}"
    show_results("Types on their own", {f"within {TOLERATED_LOSS} of their mixed accuracy, or better": held})


def show_novelty(table):
    show("Each type, left out of the reference", table, {"Unknown, %": 0})
    b_cells = table[table.index.isin(B_CELLS, level=1)]
    results = {
        "novelty's AUROC: median (range)": f"{table['AUROC'].median():.2f} ({span(table['AUROC'])})",
        "unknown in the median type, %": table["Unknown, %"].median(),
        f"unknown among B cells, in {len(b_cells)} sets, %": span(b_cells["Unknown, %"], 0),
    }
    show_results(f"All {len(table)} types that were left out", results, 0)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--sets", nargs="+", default=queries.SETS, choices=queries.SETS, metavar="NAME")
    arguments.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    options = arguments.parse_args()
    names = present(options.data, options.sets)

    accuracies = {}
    single_types = {}
    novelties = {}
    for name in names:
        reference, query = queries.pair(options.data, name)
        if "novelty" in options.parts:
            novelties |= {(name, kind): row for kind, row in left_out(query, reference)}
        ours.fit_factors(reference)
        if "accuracy" in options.parts:
            accuracies["full depth", name] = accuracy(query, reference)
            accuracies["a quarter", name] = accuracy(queries.shallower(query), reference)
        if "alone" in options.parts:
            single_types |= {(name, kind): row for kind, row in alone(query, reference)}
    if "accuracy" in options.parts and "Donors" in names:
        reference, query = queries.stimulated(options.data)
        accuracies["stimulated", "Donors"] = accuracy(query, ours.fit_factors(reference))

    if accuracies:
        show_accuracy(as_table(accuracies))
    if single_types:
        show_alone(as_table(single_types))
    if novelties:
        show_novelty(as_table(novelties))
    if "foreign" in options.parts:
        reference, query = queries.other_tissue(options.data)
        obs = projected(query, ours.fit_factors(reference))
        show_results("Pancreas cells on a blood reference", {"unknown, %": 100 * obs["unknown"].mean()}, 1)


if __name__ == "__main__":
    run(main)
