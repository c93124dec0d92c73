"""The factor model's embedding beside its peers, on every set of cells, at full depth and thinned."""

import numpy as np
import ours
import pandas as pd
import peers
import scoring
from challenge import DESIGNS, make_challenge
from common import cached_if, parser, run
from data import CELL_SETS, LABELLED, codes, cut_to_one_percent, load, present, thin, totals
from report import geometric_mean_and_span, mean_and_span, show, span

DEPTHS = {"full depth": 1, "a quarter": 0.25}
# The sets whose labels come from the experiment, and not from clustering the same counts.
EXPERIMENTAL = ("Sorted", "Interferon", "Mixtures", "Two protocols", "Mixtures, two protocols")
# The labelled sets on which the embedding's defaults were chosen.
TUNED_ON = (
    "Sorted",
    "Interferon",
    "Mixtures",
    "Two protocols",
    "Donors",
    "PBMC 3k",
    "Antibodies",
    "Pancreas",
    "Worm",
)
DEEP = 3000  # median UMIs; it parts the labelled sets nearly in half, and none lies between 2,900 and 4,000
CLEAR = 0.9  # a ratio of wrong neighbours below this is called a gain, and one above its inverse a loss
# How many populations are cut to 1% of the cells, all at once.
N_RARE = {"Sorted": 3, "Antibodies": 2, "Pancreas": 3, "PBMC 3k": 3}
CLUSTERED = ("Scanpy", "Ours")  # since Leiden takes as long as an embedding


def ours_and_scanpy(counts, options):
    return {"Scanpy": peers.scanpy_embedding(counts), "Ours": ours.embedding(counts, n_factors=options.factors)}


def all_embeddings(counts, options):
    """Return each method's coordinates. PCA of our own `log1p` counts as a peer, since it needs no factors."""
    embeddings = ours_and_scanpy(counts, options)
    scaled = peers.scanpy_embedding(counts, scale=True)
    embeddings["Scanpy, 15"] = embeddings["Scanpy"][:, :15]
    embeddings["scaled"] = scaled
    embeddings["scaled, 15"] = scaled[:, :15]
    embeddings["Pearson"] = peers.pearson_embedding(counts)
    embeddings["our `log1p`"] = peers.components(ours.log1p(counts)[:, peers.pearson_genes(counts)])
    if options.scvi:
        embeddings["scVI"] = peers.scvi_embedding(counts)
    return embeddings


def label_scores(adata, counts, method, points):
    nearest = scoring.neighbours(points)
    labels = codes(adata.obs["label"])
    scores = {"wrong": scoring.wrong(labels, nearest), "hubs": scoring.hubs(counts, nearest)}
    if method in CLUSTERED:
        leiden_ari = cached_if(method == "Scanpy", scoring.leiden_ari)
        scores["ARI"] = leiden_ari(labels, points)
    if "protein" in adata.obsm:
        scores["antibodies"] = scoring.antibodies(adata.obsm["protein"], nearest)
    if "donor" in adata.obs:
        scores["wrong donor"] = scoring.wrong(codes(adata.obs["donor"]), nearest)
    return scores


def against_labels(adata, options):
    """Yield the design, the method and its scores; so do the next three."""
    for depth, kept in DEPTHS.items():
        counts = thin(adata.X, kept, np.random.default_rng(options.seed))
        for method, points in all_embeddings(counts, options).items():
            yield depth, method, label_scores(adata, counts, method, points)


def without_labels(adata, options):
    for method, points in ours_and_scanpy(adata.X, options).items():
        yield "full depth", method, {"hubs": scoring.hubs(adata.X, scoring.neighbours(points))}


def with_planted_depth(adata, options):
    for name, design in DESIGNS.items():
        challenge = make_challenge(adata.X, design, options.seed)
        for method, points in ours_and_scanpy(challenge.counts, options).items():
            leak = scoring.leak(challenge.thinned, points)
            sorting = scoring.sorting(challenge.thinned, scoring.neighbours(points))
            yield name, method, {"leak": leak, "sorting": sorting}


def with_rare_types(adata, n_rare, options):
    """Cut every second label by size, from the second largest on."""
    labels = codes(adata.obs["label"])
    by_size = np.argsort(-np.bincount(labels[labels >= 0]), kind="stable")
    rare = by_size[1::2][:n_rare]
    keep = cut_to_one_percent(labels, rare, np.random.default_rng(options.seed))
    labels = labels[keep]
    for method, points in all_embeddings(adata.X[keep], options).items():
        nearest = scoring.neighbours(points)
        found = [scoring.agreement(labels, nearest, labels == label) for label in rare]
        yield "rare", method, {"own type": np.mean(found)}


def all_scores(name, adata, options):
    if name in LABELLED:
        yield from against_labels(adata, options)
    else:
        yield from without_labels(adata, options)
    if options.labels_only:
        return
    yield from with_planted_depth(adata, options)
    if name in N_RARE:
        yield from with_rare_types(adata, N_RARE[name], options)


def by_set(results, measure, design):
    """Return one measure, with a row for each set that has it and a column for each method."""
    chosen = results[(results["measure"] == measure) & (results["design"] == design)]
    return chosen.pivot_table("value", "set", "method", sort=False)


def beside_best_peer(table, lower_is_better):
    of_peers = table.drop(columns="Ours")
    if lower_is_better:
        best = {"Best peer": of_peers.min(axis=1), "Which": of_peers.idxmin(axis=1)}
    else:
        best = {"Best peer": of_peers.max(axis=1), "Which": of_peers.idxmax(axis=1)}
    return pd.DataFrame({"Scanpy": table["Scanpy"], **best, "Ours": table["Ours"]})


def kinds_of_sets(median_umis):
    names = median_umis.index
    return {
        "all labelled sets": names,
        f"a published median under {DEEP:,} UMIs": names[median_umis < DEEP],
        "deeper": names[median_umis >= DEEP],
        "labels from the experiment": names.intersection(EXPERIMENTAL),
        "labels from the counts": names.difference(EXPERIMENTAL),
        "the defaults were chosen on them": names.intersection(TUNED_ON),
        "the others": names.difference(TUNED_ON),
    }


def where(ratios):
    """Name the sets with a gain, with none and with a loss."""
    outcomes = pd.cut(ratios, [0, CLEAR, 1 / CLEAR, np.inf], labels=["a gain", "about level", "a loss"])
    listed = {}
    for outcome, chosen in ratios.sort_values().groupby(outcomes, observed=False):
        names = "; ".join(f"{name} {ratio:.2f}" for name, ratio in chosen.items())
        listed[outcome] = f"{len(chosen)} of {len(ratios)}: {names}" if names else "none"
    return pd.Series(listed)


def show_wrong_neighbours(wrong, median_umis, depth):
    median_umis = median_umis[wrong.index]
    table = beside_best_peer(wrong, lower_is_better=True)
    table.insert(0, "Median UMIs", median_umis * DEPTHS[depth])
    table["Over Scanpy's"] = scoring.wrong_ratio(table["Ours"], table["Scanpy"])
    table["Over the best peer's"] = scoring.wrong_ratio(table["Ours"], table["Best peer"])
    digits = {"Median UMIs": 0, "Scanpy": 1, "Best peer": 1, "Ours": 1}
    show(f"Wrong neighbours at {depth}, in percent", table.sort_values("Median UMIs"), digits)

    ratios = table[["Over Scanpy's", "Over the best peer's"]]
    summary = {}
    for kind, names in kinds_of_sets(median_umis).items():
        if len(names):
            summary[kind] = {"Sets": len(names), **ratios.loc[names].apply(geometric_mean_and_span)}
    show(f"Ours over theirs at {depth}: geometric mean (range), with {scoring.ADDED_WRONG}% added to both", summary)
    show(f"Where the gain is at {depth}", ratios.apply(where))

    over_each = wrong.drop(columns="Ours").apply(lambda theirs: scoring.wrong_ratio(wrong["Ours"], theirs))
    show(f"Over each single peer at {depth}", over_each.apply(geometric_mean_and_span).to_frame("Ours over it"))


def show_other_measures(results):
    ari = {depth: by_set(results, "ARI", depth).apply(mean_and_span) for depth in DEPTHS}
    show("Leiden's ARI at resolutions 0.5 and 1: mean (range) over the sets", pd.DataFrame(ari))
    for depth in DEPTHS:
        donors = by_set(results, "wrong donor", depth)
        if len(donors):
            show(f"Neighbours from another donor at {depth}, %", beside_best_peer(donors, lower_is_better=True), 1)
    for title, table in {
        "R² of the antibodies, from the neighbours": by_set(results, "antibodies", "full depth"),
        "Own-type neighbours of 1% populations": by_set(results, "own type", "rare"),
    }.items():
        if len(table):
            show(title, beside_best_peer(table, lower_is_better=False), 3)

    of_depth = results[results["measure"].isin(["leak", "sorting", "hubs"]) & (results["design"] != "a quarter")]
    ranges = of_depth.pivot_table("value", "measure", "method", lambda values: span(values, 3))
    show("What depth does to the embedding, over all sets and designs", ranges[["Scanpy", "Ours"]])


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--sets", nargs="+", default=list(CELL_SETS), choices=CELL_SETS, metavar="NAME")
    arguments.add_argument("--labels-only", action="store_true", help="leave out planted depth and rare types")
    arguments.add_argument("--seed", type=int, default=2)
    arguments.add_argument("--factors", type=int, default=ours.N_FACTORS)
    arguments.add_argument("--scvi", action="store_true", help="add scVI, which takes minutes on each set")
    options = arguments.parse_args()

    rows = []
    median_umis = {}
    for name in present(options.data, options.sets):
        adata = load(options.data, name)
        median_umis[name] = np.median(totals(adata.X))
        for design, method, scores in all_scores(name, adata, options):
            rows += [(name, design, method, measure, value) for measure, value in scores.items()]
    results = pd.DataFrame(rows, columns=["set", "design", "method", "measure", "value"])
    for depth in DEPTHS:
        show_wrong_neighbours(by_set(results, "wrong", depth), pd.Series(median_umis), depth)
    show_other_measures(results)


if __name__ == "__main__":
    run(main)
