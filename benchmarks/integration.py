"""Batches integrated by us, by Harmony and optionally by scVI: do they mix, and do cell types stay apart?"""

import designs
import joblib
import numpy as np
import ours
import pandas as pd
import peers
import scoring
from common import cached_if, parser, run
from data import load, plant_bias, resampled_cells
from report import as_table, geometric_mean_and_span, mean_and_span, show, show_results, span

ARRANGED = {
    "planted": ("A planted bias", designs.PLANTED),
    "nested": ("Samples that share a kit, a donor or a condition, by the mixing of those", designs.NESTED),
    "lanes": ("Sorted lanes", designs.SORTED_LANES),
    "partly": ("Types that only some batches share", designs.PARTLY_SHARED),
    "one": ("One population", designs.ONE_POPULATION),
}
PARTS = ["real", *ARRANGED, "small"]
MIXING = "Mixing"
WRONG = "Wrong, %"
SCIB = "scib-metrics' total"
DIGITS = {MIXING: 2, WRONG: 1, SCIB: 2}
UNCORRECTED = "no `batch_key`"


def scores(study, embeddings):
    """Return a row of the table, by measure and method."""
    row = {}
    to_mix = study.batch if study.group is None else study.group
    for method, points in embeddings.items():
        nearest = scoring.neighbours(points)
        row[MIXING, method] = scoring.mixing(to_mix, nearest, study.label, study.judged)
        if study.label is not None:
            row[WRONG, method] = scoring.wrong(study.label, nearest)
    return row


def show_studies(title, rows):
    table = as_table(rows).dropna(axis=1, how="all")
    table = table.reindex(columns=list(DIGITS), level=0)
    show(title, table, {(measure, method): DIGITS[measure] for measure, method in table})
    return table


def real_scores(study, options):
    embeddings = peers.harmony_embeddings(study.counts, study.batch)
    if options.scvi:
        embeddings["scVI"] = peers.scvi_embedding(study.counts, study.batch)
    embeddings["ours"] = ours.embedding(study.counts, study.batch)
    row = scores(study, embeddings)
    if options.scib and study.label is not None:
        uncorrected = peers.scanpy_embedding(study.counts, study.batch)
        for method, points in embeddings.items():
            scib_total = cached_if(method != "ours", scoring.scib_total)
            row[SCIB, method] = scib_total(points, uncorrected, study.batch, study.label)
    return row


def is_ahead(values, measure):
    """Mark the studies in which we beat every peer, by enough to show in the table."""
    shown = values.round(DIGITS[measure])
    of_peers = shown.drop(columns="ours")
    if measure == WRONG:
        return shown["ours"] < of_peers.min(axis=1)
    return shown["ours"] > of_peers.max(axis=1)


def show_wrong_ratios(wrong):
    of_peers = wrong.drop(columns="ours")
    of_peers["the best peer"] = of_peers.min(axis=1)
    ratios = of_peers.apply(lambda theirs: scoring.wrong_ratio(wrong["ours"], theirs))
    title = f"Our wrong neighbours over theirs, in {len(wrong)} studies: geometric mean (range)"
    show_results(title, ratios.apply(geometric_mean_and_span))


def real_studies(options):
    rows = {name: real_scores(study, options) for name, study in designs.studies(options.data, designs.REAL)}
    if not rows:
        return
    table = show_studies("Real studies", rows)
    summary = {}
    for measure in table.columns.unique(0):
        values = table[measure].dropna()
        ahead = is_ahead(values, measure)
        summary[measure] = values.apply(mean_and_span).to_dict()
        summary[measure]["Ours is best in"] = f"{ahead.sum()} of {len(ahead)}"
    show("Real studies: mean (range)", summary)
    if WRONG in table:
        show_wrong_ratios(table[WRONG].dropna())


def arranged_studies(folder, title, chosen):
    rows = {}
    uncorrected = {}  # by the counts, which many designs share
    for name, study in designs.studies(folder, chosen):
        digest = joblib.hash(study.counts)
        if digest not in uncorrected:
            uncorrected[digest] = ours.embedding(study.counts)
        embeddings = {
            **peers.harmony_embeddings(study.counts, study.batch),
            UNCORRECTED: uncorrected[digest],
            "ours": ours.embedding(study.counts, study.batch),
        }
        rows[name] = scores(study, embeddings)
    if not rows:
        return
    table = show_studies(title, rows)
    rise = table[WRONG].sub(table[WRONG, UNCORRECTED], axis=0)
    summary = {f"Wrong, points above {UNCORRECTED}": rise.apply(span, digits=1).to_dict()}
    if MIXING in table:
        summary[MIXING] = table[MIXING].apply(span).to_dict()
    show(f"{title}: the range over {len(table)} cases", summary)


def small_batches(folder, n_cells=200_000, n_batches=8, batch_size=30):
    """Show how far some small, biased batches lie from where they belong, beside what chance gives."""
    counts, origin = resampled_cells(load(folder, "Sorted").X, n_cells)
    batch = np.zeros(n_cells, int)
    batch[: n_batches * batch_size] = np.repeat(1 + np.arange(n_batches), batch_size)
    biased = batch > 0
    counts = plant_bias(counts, batch, 1.0, np.random.default_rng(0))

    def errors(points):
        """Each biased cell has unbiased copies, which show where it belongs."""
        homes = pd.DataFrame(points[~biased]).groupby(origin[~biased]).mean()
        return (points[biased] - homes.loc[origin[biased]]).groupby(batch[biased])

    before = errors(ours.embedding(counts))
    after = errors(ours.embedding(counts, batch))
    offsets = {UNCORRECTED: before.mean(), "ours": after.mean(), "counting noise alone": after.sem()}
    rows = {name: {"Distance": span(np.linalg.norm(offset, axis=1))} for name, offset in offsets.items()}
    show(f"{n_batches} biased batches of {batch_size} cells among {n_cells:,}", rows)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    arguments.add_argument("--scvi", action="store_true", help="add scVI on the real studies, which takes an hour")
    arguments.add_argument("--scib", action="store_true", help="add scib-metrics' total on the real studies")
    options = arguments.parse_args()
    if "real" in options.parts:
        real_studies(options)
    for part, (title, chosen) in ARRANGED.items():
        if part in options.parts:
            arranged_studies(options.data, title, chosen)
    if "small" in options.parts:
        small_batches(options.data)


if __name__ == "__main__":
    run(main)
