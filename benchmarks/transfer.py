"""Labels transferred to new cells, beside Scanpy's ingest and Harmony, and the novelty of types that were left out."""

import warnings

import anndata as ad
import numpy as np
import pandas as pd
import queries
import scanpy as sc
from common import parser, show
from embedding import codes, components, scanpy_values
from integration import harmony
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier

import nbvcp as nv

LEAST_TYPE = 50  # cells, of which the query needs ten, for a type to be left out
LEAST_IN_QUERY = 10


def fitted(pair):
    nv.tl.nbvcp(pair.reference, n_factors=30, batch_key=pair.batch_key, outputs=())
    return pair


def projected(pair, cells=slice(None)):
    obs = nv.tl.project(pair.query[cells], pair.reference, labels="label", copy=True).obs
    known = obs["label"].isin(pair.reference.obs["label"].unique())
    right = obs["nbvcp_label"].astype(str) == obs["label"].astype(str)
    return obs.assign(known=known, right=right, unknown=obs["nbvcp_label"] == "unknown")


def by_ingest(pair):
    reference, query = (ad.AnnData(cells.X.copy(), cells.obs[["label"]]) for cells in (pair.reference, pair.query))
    depth = np.median(np.asarray(reference.X.sum(1)))
    for cells in (reference, query):
        sc.pp.normalize_total(cells, target_sum=depth)
        sc.pp.log1p(cells)
    sc.pp.highly_variable_genes(reference, n_top_genes=2000)
    sc.pp.pca(reference)
    sc.pp.neighbors(reference)
    sc.tl.ingest(query, reference, obs="label", embedding_method="pca")
    return query.obs["label"].to_numpy()


def by_harmony(pair):
    both = ad.concat([pair.reference, pair.query], label="side", index_unique="-")
    batch = codes(both.obs["side"].astype(str) + (both.obs["batch"].astype(str) if pair.batch_key else ""))
    points = harmony(components(scanpy_values(both.X, batch), 50), batch)
    vote = KNeighborsClassifier(15).fit(points[: pair.reference.n_obs], pair.reference.obs["label"])
    return vote.predict(points[pair.reference.n_obs :])


def accuracy(pair):
    """Score the cells of known types. An "unknown" counts as wrong."""
    obs = projected(pair)
    known = obs[obs["known"]]
    scores = {"ours": known["right"].mean()}
    for name, peer in (("ingest", by_ingest), ("Harmony", by_harmony)):
        scores[name] = (peer(pair).astype(str) == obs["label"].astype(str))[obs["known"]].mean()
    confident = obs[obs["nbvcp_label_confidence"] >= 0.9]
    return scores | {"unknown": known["unknown"].mean(), "right if confident": confident["right"].mean()}


def left_out(pair):
    """Yield each type's novelty when the reference lacks it."""
    in_query = pair.query.obs["label"].value_counts()
    in_all = in_query.add(pair.reference.obs["label"].value_counts(), fill_value=0)
    for kind in in_query.index[in_query >= LEAST_IN_QUERY]:
        if in_all[kind] > LEAST_TYPE:
            obs = projected(fitted(pair.without(kind)))
            obs = obs[obs["known"] | (obs["label"] == kind)]
            auroc = roc_auc_score(~obs["known"], obs["nbvcp_novelty"])
            yield kind, {"AUROC": auroc, "unknown": obs["unknown"][~obs["known"]].mean()}


def alone(pair):
    """Return each type's accuracy within the whole query, and as a query of its own."""
    mixed = projected(pair)
    rows = {}
    for kind, cells in mixed.groupby("label", observed=True):
        if len(cells) >= 3 * LEAST_IN_QUERY and cells["known"].all():
            rows[kind] = {"mixed": cells["right"].mean(), "alone": projected(pair, cells.index)["right"].mean()}
    return rows


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--sets", nargs="+", default=list(queries.SETS))
    arguments.add_argument("--parts", nargs="+", default=["accuracy", "alone", "novelty"])
    options = arguments.parse_args()
    parts = {part: {} for part in options.parts}
    for name in options.sets:
        pair = fitted(queries.pair(options.data, name))
        if "accuracy" in parts:
            parts["accuracy"]["full", name] = accuracy(pair)
            parts["accuracy"]["a quarter", name] = accuracy(queries.shallower(pair))
        if "alone" in parts:
            parts["alone"] |= {(name, kind): row for kind, row in alone(pair).items()}
        if "novelty" in parts:
            parts["novelty"] |= {(name, kind): row for kind, row in left_out(pair)}
    if "accuracy" in parts:
        parts["accuracy"]["stimulated", "kang_8donors"] = accuracy(fitted(queries.stimulated(options.data)))
    for part, rows in parts.items():
        table = pd.DataFrame(rows).T.sort_index()
        show(part, table)
        show(f"{part}: summary", table.agg(["min", "median", "mean", "max"]))
    foreign = projected(fitted(queries.other_tissue(options.data)))
    print(f"\nPancreas on blood: {foreign['unknown'].mean():.1%} unknown")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
