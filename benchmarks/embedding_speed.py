"""The factor model's time and memory, beside Scanpy's steps up to PCA, Harmony and optionally an older release."""

import sys
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import anndata as ad
import numpy as np
import ours
import pandas as pd
import peers
from common import parser, run
from data import load, load_labelled, plant_bias, present, resampled_cells
from report import as_table, show, show_results, span
from timing import best_seconds, import_in_advance, in_fresh_process, seconds, seconds_and_growth

import nbvcp as nv

SMALL_SETS = ("Sorted", "PBMC 3k", "Pancreas")
N_BATCHES = 12
BIAS = 0.3  # the deviation of the genes' log rates between batches
N_FIRST_CALL_CELLS = 3000
WITH_BATCHES = f"{N_BATCHES} batches"
OVER_SCANPY = "Over Scanpy's time"
OVER_BOTH = "Over Scanpy's and Harmony's"
MEMORY = "GB beyond the input and output"
THIS = "this version"
BASELINE = "the baseline"


def wrapped(counts, batch=None):
    """Wrap the counts without a copy, since we do not change them."""
    adata = ad.AnnData(counts)
    if batch is not None:
        adata.obs["batch"] = pd.Categorical(batch)
    return adata


def fit(counts, batch=None, n_factors=ours.N_FACTORS):
    return ours.fit_factors(wrapped(counts, batch), n_factors)


def dealt(n_cells):
    """Deal the cells into batches."""
    return np.arange(n_cells) % N_BATCHES


def in_biased_batches(counts):
    batch = dealt(counts.shape[0])
    return plant_bias(counts, batch, BIAS, np.random.default_rng(0)), batch


def times_and_ratios(counts, batch, n_rounds):
    scanpy = {}  # hands Scanpy's components on to Harmony

    def scanpy_steps():
        scanpy["points"] = peers.with_pca(peers.log_normalised(counts)).obsm["X_pca"]

    calls = {"Scanpy (s)": scanpy_steps, "Ours (s)": partial(fit, counts, batch)}
    if batch is not None:
        calls["harmonypy (s)"] = lambda: peers.harmony(scanpy["points"], batch)
        calls["Scanpy's Harmony (s)"] = lambda: peers.scanpy_harmony(scanpy["points"], batch)
    row = best_seconds(calls, n_rounds).to_dict()
    row[OVER_SCANPY] = row["Ours (s)"] / row["Scanpy (s)"]
    if batch is not None:
        faster_harmony = min(row["harmonypy (s)"], row["Scanpy's Harmony (s)"])
        row[OVER_BOTH] = row["Ours (s)"] / (row["Scanpy (s)"] + faster_harmony)
    return row


def beside_scanpy(folder, names, n_cells, n_rounds):
    rows = {}
    for name in present(folder, names):
        counts, _ = resampled_cells(load(folder, name).X, n_cells)
        rows["no batches", name] = times_and_ratios(counts, None, n_rounds)
        counts, batch = in_biased_batches(counts)
        rows[WITH_BATCHES, name] = times_and_ratios(counts, batch, n_rounds)
    table = as_table(rows)
    show(f"{n_cells:,} cells", table)
    without_batches = table.loc["no batches"]
    with_batches = table.loc[WITH_BATCHES]
    return {
        f"{n_cells:,} cells, over Scanpy's time": span(without_batches[OVER_SCANPY]),
        f"{n_cells:,} cells in {WITH_BATCHES}, over Scanpy's time": span(with_batches[OVER_SCANPY]),
        f"{n_cells:,} cells in {WITH_BATCHES}, over Scanpy's and Harmony's": span(with_batches[OVER_BOTH]),
    }


def small(options):
    """Show this part's table, and return its lines of the summary; so do the other parts."""
    return beside_scanpy(options.data, SMALL_SETS, options.small, n_rounds=2)


def large(options):
    return beside_scanpy(options.data, ["PBMC 3k"], options.large, n_rounds=1)


def time_first_call(folder):
    warnings.simplefilter("ignore")
    import_in_advance()
    counts, _ = resampled_cells(load(folder, "PBMC 3k").X, N_FIRST_CALL_CELLS)
    return seconds(partial(fit, *in_biased_batches(counts)))


def time_projection(folder, n_cells):
    warnings.simplefilter("ignore")
    counts = load(folder, "Sorted").X
    reference = fit(counts)
    query, _ = resampled_cells(counts, n_cells)
    return best_seconds({"project": lambda: nv.tl.project(wrapped(query), reference)}, n_rounds=1)["project"]


def time_version(source, options):
    """Time the package in the folder `source`. A new process takes its parent's `sys.path`."""
    with mock.patch.object(sys, "path", [str(source), *sys.path]):
        # The first of these may have to fill Numba's cache.
        first_calls = [in_fresh_process(time_first_call, options.data) for _ in range(3)]
        projection = in_fresh_process(time_projection, options.data, options.large)
    return {
        f"a first call, on {N_FIRST_CALL_CELLS:,} cells in {WITH_BATCHES}": min(first_calls),
        f"`tl.project` of {options.large:,} cells": projection,
    }


def versions(options):
    sources = {THIS: Path(nv.__file__).parents[1]}
    if options.baseline:
        sources[BASELINE] = options.baseline.resolve()
    table = pd.DataFrame({version: time_version(source, options) for version, source in sources.items()})
    show("In new processes, in seconds", table)
    if not options.baseline:
        return {f"{work}, in seconds": elapsed for work, elapsed in table[THIS].items()}
    gains = table[BASELINE] / table[THIS]
    return {f"{work}, times as fast as {BASELINE}": gain for work, gain in gains.items()}


def factors(options):
    counts = load(options.data, "Sorted").X
    calls = {f"{n_factors} factors": partial(fit, counts, n_factors=n_factors) for n_factors in (10, 100)}
    times = best_seconds(calls, n_rounds=1)
    show("Sorted", times.to_frame("Seconds"))
    return {"100 factors, over the time of 10": times["100 factors"] / times["10 factors"]}


def time_and_memory(call, adata):
    elapsed, growth = seconds_and_growth(partial(call, adata))
    output = sum(array.nbytes for array in adata.obsm.values()) + adata.obs.memory_usage(index=False).sum()
    return {"Seconds": elapsed, MEMORY: growth - output / 1e9}


def time_million(folder, n_cells, with_labels):
    """Time a fit in batches, or else the transfer of labels."""
    warnings.simplefilter("ignore")
    source = load_labelled(folder, "Sorted")
    counts, _ = resampled_cells(source.X, n_cells)
    # Each call runs on a few cells first, so that nothing is compiled while it is timed.
    if with_labels:
        label = partial(nv.tl.project, reference=ours.fit_factors(source), labels="label")
        label(source.copy())
        return time_and_memory(label, ad.AnnData(counts, var=source.var[[]].copy()))
    fit(source.X, dealt(source.n_obs))
    return time_and_memory(ours.fit_factors, wrapped(counts, dealt(n_cells)))


def million(options):
    # In this process, memory that earlier work has freed could be used again unseen.
    measure = partial(in_fresh_process, time_million, options.data, options.million)
    rows = {f"a fit in {WITH_BATCHES}": measure(False), "`tl.project` with labels": measure(True)}
    show(f"{options.million:,} cells of Sorted", rows, {"Seconds": 0})
    return {f"{options.million:,} cells, {work}, in {MEMORY}": row[MEMORY] for work, row in rows.items()}


PARTS = {"small": small, "large": large, "versions": versions, "factors": factors, "million": million}


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    arguments.add_argument("--baseline", type=Path, help="the `src` folder of another release of nbvcp")
    for part, n_cells in {"small": 5000, "large": 300_000, "million": 1_000_000}.items():
        arguments.add_argument(f"--{part}", type=int, default=n_cells, help="the cells of that part")
    options = arguments.parse_args()
    if options.baseline and not (options.baseline / "nbvcp").is_dir():
        arguments.error(f"{options.baseline} holds no folder nbvcp.")
    summary = {}
    for part in options.parts:
        summary |= PARTS[part](options)
    show_results("In short", summary)


if __name__ == "__main__":
    run(main)
