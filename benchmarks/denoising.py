"""The dense outputs against held-out molecules: do they predict them, keep the markers, and invent none?"""

import math

import numpy as np
import ours
import pandas as pd
import queries
import scoring
from common import parser, run
from data import as_anndata, compositions, dense, gene_totals, load, load_labelled, present, read, thin, totals
from report import as_table, show, span

import nbvcp as nv

MODELS = {name: ours.MODELS[name] for name in ("Default", "Own `p`", "10 components")}
MODELS["Factors"] = {"n_factors": ours.N_FACTORS}
# By set: a gene, the labels of the cells that express it, and those of cells that do not.
MARKERS = {
    "PBMC 3k": [
        ("GNLY", ["NK"], ["B"]),
        ("CD79A", ["B"], ["Naive CD4 T", "Memory CD4 T"]),
        ("LYZ", ["CD14+ Mono"], ["B"]),
        ("CD3E", ["Naive CD4 T", "Memory CD4 T"], ["B"]),
    ],
    "Pancreas": [("PRSS1", ["acinar"], ["beta"])],
}
MOST_CELLS = 7000  # since `fractions` is dense
LEAST_CELLS = 30  # of a type
# Held-out molecules: in the type for a marker, and on each side for a gene without a change.
LEAST_OF_A_MARKER = 20
LEAST_OF_A_FLAT_GENE = 100


def outside_over_inside(adata, markers):
    """Return each marker's median `denoised` value outside its cell type, as a percentage of that inside."""
    genes = [gene for gene, _, _ in markers]
    shares = pd.DataFrame(dense(adata[:, genes].X) / totals(adata.X)[:, None], adata.obs_names, genes)
    denoised = {}
    for model in ("Default", "10 components", "Factors"):
        fit = nv.tl.nbvcp(adata, outputs=(), copy=True, **MODELS[model])
        denoised[model] = nv.get.expression(fit, "denoised", genes=genes)
    rows = {}
    for gene, expressing, others in markers:
        inside = adata.obs["label"].isin(expressing)
        outside = adata.obs["label"].isin(others)
        row = {"The counts' means": 100 * shares[gene][outside].mean() / shares[gene][inside].mean()}
        for model, values in denoised.items():
            row[model] = 100 * values[gene][outside].median() / values[gene][inside].median()
        rows[f"{gene} in {' and '.join(others)}"] = row
    return rows


def gains(counts, rng):
    """Return the nats that `fractions` gains on each held-out molecule, over the population's composition."""
    seen = as_anndata(thin(counts, 0.5, rng))
    held_out = (counts - seen.X).tocoo()
    molecules = gene_totals(seen.X) + 0.1  # so that no held-out molecule is impossible
    overall = (molecules / molecules.sum())[held_out.col]

    def gain(predicted):
        return np.average(np.log(predicted / overall), weights=held_out.data)

    row = {}
    for model, arguments in MODELS.items():
        nv.tl.nbvcp(seen, outputs="fractions", **arguments)
        row[model] = gain(seen.layers["nbvcp_fractions"][held_out.row, held_out.col])
    pooled = scoring.neighbour_sums(seen.X, scoring.neighbours(seen.obsm["X_nbvcp"]))
    local = pooled[held_out.row, held_out.col] / totals(pooled)[held_out.row]
    blends = (weight * local + (1 - weight) * overall for weight in scoring.NEIGHBOUR_WEIGHTS)
    row["Mean of 15 neighbours"] = max(map(gain, blends))
    return row


def coverage(counts, rng):
    """Return how often 95% intervals cover the top 300 genes' counts from before a thinning to a quarter."""
    # The model reads depth as capture, so the truth is the counts at one depth.
    depth = totals(counts)
    level = thin(counts, np.minimum(np.percentile(depth, 10) / depth, 1), rng)
    thinned = as_anndata(thin(level, 0.25, rng))
    genes = np.argsort(-gene_totals(counts))[:300]
    truth = dense(level[:, genes])
    row = {}
    for model in ("Default", "Factors"):
        nv.tl.nbvcp(thinned, mean_capture=0.25, outputs=(), **MODELS[model])
        interval = nv.get.expression(thinned, "denoised", genes=genes, interval=0.95)
        covered = (interval["lower"] <= truth) & (truth <= interval["upper"])
        row[model] = 100 * covered.mean(axis=None)
    return row


def log2_changes(shares, inside):
    """Return each gene's log2 ratio of its mean share inside to that outside."""
    mean_inside = inside.astype(np.float32) @ shares / inside.sum()
    mean_outside = (~inside).astype(np.float32) @ shares / (~inside).sum()
    return np.log2((mean_inside + 1e-9) / (mean_outside + 1e-9))


def changes_by_type(adata):
    """Return a row for each type and gene, with its change in half the molecules and in the held-out half."""
    seen = thin(adata.X, 0.5, np.random.default_rng(0))
    held_out = adata.X - seen
    shares = {
        "held out": compositions(held_out),
        "counts": compositions(seen),
        "fractions": ours.layer(seen, "fractions", **MODELS["Factors"]),
    }
    tables = []
    for kind, n_cells in adata.obs["label"].value_counts().items():
        if n_cells >= LEAST_CELLS:
            inside = (adata.obs["label"] == kind).to_numpy()
            table = pd.DataFrame({name: log2_changes(values, inside) for name, values in shares.items()})
            table["molecules inside"] = gene_totals(held_out[inside])
            table["molecules outside"] = gene_totals(held_out) - table["molecules inside"]
            tables.append(table)
    return pd.concat(tables, ignore_index=True)


def kept_markers(adata):
    genes = changes_by_type(adata)
    fewer_molecules = genes[["molecules inside", "molecules outside"]].min(axis=1)
    markers = genes[(genes["held out"] > 2) & (genes["molecules inside"] >= LEAST_OF_A_MARKER) & (fewer_molecules > 0)]
    flat = genes[(genes["held out"].abs() < 0.1) & (fewer_molecules >= LEAST_OF_A_FLAT_GENE)]
    return {
        "Markers": len(markers),
        "Keep 60% of their change, %": 100 * np.mean(markers["fractions"] >= 0.6 * markers["held out"]),
        "The same in the counts, %": 100 * np.mean(markers["counts"] >= 0.6 * markers["held out"]),
        "Median change of flat genes": flat["fractions"].abs().median(),
    }


def show_models(folder):
    ratios = {}
    gained = {}
    covered = {}
    for name in present(folder, MARKERS):
        rng = np.random.default_rng(0)
        counts = load(folder, name).X
        ratios |= outside_over_inside(read(folder, name), MARKERS[name])
        gained[name] = gains(counts, rng)
        covered[name] = coverage(counts, rng)
    show("A marker's median `denoised` value outside its type, in percent of that inside", ratios, 1)
    show("Nats that `fractions` gains on a held-out molecule", gained, 3)
    show("Counts from before thinning that 95% intervals cover, in percent", covered, 1)


def show_markers(folder):
    rows = {}
    for name in present(folder, queries.SETS):
        adata = load_labelled(folder, name)
        step = math.ceil(adata.n_obs / MOST_CELLS)
        rows[name] = kept_markers(adata[::step].copy())
    rows[f"all {len(rows)} sets"] = as_table(rows).drop(columns="Markers").apply(span).to_dict()
    show("Markers with a log2 change above 2, in the factor model's `fractions`", rows, {"Markers": 0})


def main():
    folder = parser(__doc__).parse_args().data
    show_models(folder)
    show_markers(folder)


if __name__ == "__main__":
    run(main)
