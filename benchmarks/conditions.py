"""The test by sample on real donors: planted effects beside PyDESeq2, arbitrary splits, tiny samples, ambient RNA."""

import hashlib
import time
import warnings
from itertools import combinations, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import anndata as ad
import numpy as np
import pandas as pd
from common import parser, show
from scipy import sparse
from scoring import binomial

import nbvcp as nv

BLOOD = ["CD4+ T cells", "CD14+ Monocytes", "B"]
BRAIN = ["AST-FB", "Microglia", "Endothelial"]
WELL_EXPRESSED = 50  # molecules in the average sum
# The deviation of a typical gene's log ratio within a pair. Plain halves of one sample would be too alike.
PAIR_NOISE = 0.15
BATCH_EFFECT = 0.5  # the deviation of the genes' log ratios between two processing batches


class Study(NamedTuple):
    design: str
    kind: str
    adata: ad.AnnData  # with "donor", and a "condition" of "ctrl" or "stim"
    covariates: list[str]
    truth: np.ndarray


def marker_table(adata, **options):
    nv.tl.markers(adata, "condition", groups="stim", sample="donor", **options)
    return nv.get.markers(adata).set_index("names").loc[adata.var_names]


def hits(table):
    return table["pvals_adj"] < 0.05


def conditions(stim):
    return np.where(stim, "stim", "ctrl")


def thinned_by_gene(counts, kept, row_of_cell, rng):
    """Keep each molecule with the chance `kept[row_of_cell[cell], gene]`."""
    counts = counts.copy()
    rows = np.repeat(row_of_cell, np.diff(counts.indptr))
    counts.data = rng.binomial(counts.data.astype(int), kept[rows, counts.indices])
    return counts


def planted(counts, stim, rng):
    """Halve a tenth of the genes, half of them on each side."""
    halved_in = rng.choice([0, 1, -1], counts.shape[1], p=[0.05, 0.05, 0.9])
    kept = np.where(halved_in == np.arange(2)[:, None], 0.5, 1)
    return thinned_by_gene(counts, kept, stim.astype(int), rng), halved_in >= 0


def blood_study(controls, kind, pairing, twist, rng):
    """Deal control cells or donors into two conditions. A batch is spread 3 to 1 over them."""
    cells = controls[controls.obs["label"] == kind]
    rank = rng.permutation(8)[cells.obs["donor"].cat.codes]
    n_pairs = {"paired": 8, "partly paired": 4, "unpaired": 0}[pairing]
    stim = np.where(rank < n_pairs, rng.random(cells.n_obs) < 0.5, rank % 2 == 0)
    counts = binomial(cells.X, np.where(stim & (twist == "thinned"), 0.25, 1), rng)
    spread = PAIR_NOISE / 2**0.5 * rng.lognormal(0, 0.4, cells.n_vars)
    noise = np.minimum(0.7 * rng.lognormal(0, spread, (16, cells.n_vars)), 1)
    counts = thinned_by_gene(counts, noise, 2 * rank + stim, rng)
    late = stim != (rank < 2)
    if twist == "batch":
        effect = rng.normal(0, BATCH_EFFECT, cells.n_vars)
        counts = thinned_by_gene(counts, np.exp(np.minimum([effect, -effect], 0)), late.astype(int), rng)
    counts, truth = planted(counts, stim, rng)
    obs = {"donor": rank.astype(str), "condition": conditions(stim), "batch": np.where(late, "late", "early")}
    return Study(f"blood, {pairing}, {twist}", kind, ad.AnnData(counts, obs=obs), ["batch"] * (twist == "batch"), truth)


def brain_study(nuclei, kind, covariates, rng):
    """Deal the 23 donors into two arbitrary conditions. They keep their own sex and sequencing batch."""
    cells = nuclei[nuclei.obs["label"] == kind]
    stim = rng.permutation(23)[nuclei.obs["donor"].cat.codes][nuclei.obs["label"] == kind] < 12
    counts, truth = planted(cells.X, stim, rng)
    obs = cells.obs[["donor", *covariates]].astype(str).assign(condition=conditions(stim))
    return Study(
        "brain, sex and batch" if covariates else "brain, plain", kind, ad.AnnData(counts, obs), covariates, truth
    )


def studies(controls, nuclei, seed):
    pairings = ("unpaired", "paired", "partly paired")
    for number, (pairing, twist, kind) in enumerate(product(pairings, ("plain", "batch", "thinned"), BLOOD)):
        yield blood_study(controls, kind, pairing, twist, np.random.default_rng([seed, number]))
    for number, (covariates, kind) in enumerate(product((["sex_inferred", "seqbatch_inferred"], []), BRAIN)):
        yield brain_study(nuclei, kind, covariates, np.random.default_rng([seed, number]))


def deseq2(adata, covariates, cache):
    """Return PyDESeq2's table, with the processor's seconds from the sums on. The design has any pairs."""
    grouped = adata.obs.groupby(["donor", "condition", *covariates], observed=True)
    members = sparse.csr_matrix((np.ones(adata.n_obs), (grouped.ngroup(), np.arange(adata.n_obs))))
    labels = grouped.size().index.to_frame(index=False).astype(str).rename(index=str)
    counts = pd.DataFrame((members @ adata.X).toarray().astype(int), labels.index, adata.var_names)
    design = "~" + " + ".join(["donor"] * labels["donor"].duplicated().any().item() + [*covariates, "condition"])
    digest = hashlib.sha256(counts.to_numpy().tobytes() + (labels.to_csv() + design).encode()).hexdigest()
    path = cache / f"{digest}.csv"
    if not path.exists():
        from pydeseq2.dds import DeseqDataSet
        from pydeseq2.ds import DeseqStats

        start = time.process_time()
        data = DeseqDataSet(counts=counts, metadata=labels, design=design, quiet=True, n_cpus=1)
        data.deseq2()
        results = DeseqStats(data, contrast=["condition", "stim", "ctrl"], quiet=True, n_cpus=1)
        results.summary()
        results.results_df.assign(seconds=time.process_time() - start).to_csv(path, index=False)
    return pd.read_csv(path).set_axis(adata.var_names)


def discoveries(pvals, adjusted, truth):
    """Count the true and false hits at a nominal 0.05, with the false share, and the true ones at an actual 0.05."""
    called = np.asarray(adjusted < 0.05)
    found = np.cumsum(truth[np.argsort(np.nan_to_num(pvals, nan=1), kind="stable")])
    at_actual_rate = found[found >= 0.95 * np.arange(1, len(found) + 1)].max(initial=0)
    false = (called & ~truth).sum()
    return {
        "true": (called & truth).sum(),
        "false": false,
        "rate": false / max(called.sum(), 1),
        "at an actual 0.05": at_actual_rate,
    }


def likeness(ours, seconds, peer):
    """Compare the fold changes and the times. Our `seconds` run from the cells, and the peer's from the sums."""
    well = peer["baseMean"] > WELL_EXPRESSED
    correlation = peer["log2FoldChange"][well].corr(ours["logfoldchanges"][well])
    return {"correlation": correlation, "speed": peer["seconds"].iloc[0] / seconds}


def planted_effects(controls, nuclei, options):
    alone = []
    compared = []
    for seed in range(options.seeds):
        for design, kind, adata, covariates, truth in studies(controls, nuclei, seed):
            labels = {"design": design, "type": kind}
            start = time.process_time()
            ours = marker_table(adata, covariates=covariates)
            seconds = time.process_time() - start
            found = discoveries(ours["pvals"], ours["pvals_adj"], truth)
            alone.append(labels | found)
            if seed < options.peer_seeds and "partly" not in design:
                peer = deseq2(adata, covariates, options.cache)
                its = {f"its {name}": n for name, n in discoveries(peer["pvalue"], peer["padj"], truth).items()}
                compared.append(labels | found | its | likeness(ours, seconds, peer))
    totals = pd.DataFrame(alone).groupby("design").mean(numeric_only=True)
    show("Planted effects, means over types and seeds", totals)
    if compared:
        by_design = pd.DataFrame(compared).groupby("design")
        table = by_design.mean(numeric_only=True)
        table["share of its hits"] = table["true"] / table["its true"]
        show("Beside PyDESeq2", table.join(by_design[["correlation", "speed"]].min().add_prefix("least ")))


def real_effects(blood, cache):
    rows = {}
    for kind in BLOOD:
        cells = blood[blood.obs["label"] == kind].copy()
        start = time.process_time()
        ours = marker_table(cells)
        seconds = time.process_time() - start
        peer = deseq2(cells, [], cache)
        rows[kind] = likeness(ours, seconds, peer) | {
            "our hits": hits(ours).sum(),
            "its hits": (peer["padj"] < 0.05).sum(),
        }
    show("Interferon against control, paired, beside PyDESeq2", rows)


def all_splits(controls):
    """Test each of the 35 ways to part eight donors into two fours."""
    rows = []
    for others, sample in product(combinations(range(1, 8), 3), ("donor", None)):
        controls.obs["half"] = conditions(controls.obs["donor"].cat.codes.isin([0, *others]))
        nv.tl.markers(controls, "half", groups="stim", sample=sample, within="label")
        table = nv.get.markers(controls)
        rows += [(sample or "cell", *entry) for entry in hits(table).groupby(table["within"]).sum().items()]
    table = pd.DataFrame(rows, columns=["replicates", "type", "hits"])
    spread = table.groupby(["replicates", "type"])["hits"].quantile([0.5, 0.95, 1]).unstack()
    show("Quantiles of the hits in splits of control donors", spread)


def cells_with(adata, genes, share):
    """Mark the cells in which these genes hold this share of the molecules."""
    return np.ravel(adata[:, genes].X.sum(1)) > share * np.ravel(adata.X.sum(1))


def arbitrary_patients(covid, options):
    """Test every two of the five donors against the other three. One such split is the true one."""
    monocytes = covid[cells_with(covid, ["LYZ", "S100A8", "S100A9", "FCN1", "CD14"], 0.01)]
    monocytes = monocytes[:, np.ravel(monocytes.X.sum(0)) > 0].copy()
    healthy = set(monocytes.obs["donor"][monocytes.obs["condition"] == "healthy"])
    rows = {}
    for two in combinations(monocytes.obs["donor"].unique(), 2):
        monocytes.obs["condition"] = conditions(~monocytes.obs["donor"].isin(two))
        found = rows[", ".join(two) + " (the true split)" * (set(two) == healthy)] = {}
        found["nbvcp"] = hits(marker_table(monocytes)).sum()
        if options.peer_seeds:
            found["PyDESeq2"] = (deseq2(monocytes, [], options.cache)["padj"] < 0.05).sum()
    show("Hits among the monocytes of the COVID-19 donors", pd.DataFrame(rows).T)


def tiny_samples(blood, seeds):
    """Add a ninth donor, whose few cells are monocytes, and see what becomes of the response to interferon."""
    monocytes = blood[blood.obs["label"] == "CD14+ Monocytes"]
    rows = []
    for kind, pairing in product(["CD4+ T cells", "B", "NK cells"], ["paired", "unpaired"]):
        cells = blood[blood.obs["label"] == kind].copy()
        if pairing == "unpaired":
            cells = cells[(cells.obs["donor"].cat.codes % 2 == 0) == (cells.obs["condition"] == "stim")].copy()
        before = marker_table(cells)
        change = before["logfoldchanges"][hits(before)]
        for n_cells, seed in product((1, 3, 10, 20), range(seeds)):
            rng = np.random.default_rng(seed)
            sides = ["ctrl", "stim"] if pairing == "paired" else [["ctrl", "stim"][seed % 2]]
            ninth = monocytes[rng.choice(monocytes.n_obs, n_cells * len(sides), replace=False)].copy()
            ninth.obs = ninth.obs.assign(donor="ninth", condition=np.repeat(sides, n_cells))
            after = marker_table(ad.concat([cells, ninth]))[hits(before)]
            harm = {
                "reversed": (after["logfoldchanges"] * change < 0).sum(),
                "largest move": (after["logfoldchanges"] - change).abs().max(),
                "share lost": 1 - hits(after).mean(),
            }
            rows.append({"pairing": pairing, "cells": n_cells, "type": kind} | harm)
    show(
        "A ninth donor of mislabelled cells, at worst",
        pd.DataFrame(rows).pivot_table(None, ["pairing", "cells"], "type", "max"),
    )


def with_ambient(blood, kind, share, rng):
    """Deal a type's control cells into both conditions, and add RNA from each condition's own pool."""
    of_kind = (blood.obs["label"] == kind).to_numpy()
    stim = (blood.obs["condition"] == "stim").to_numpy()
    cells = blood[of_kind & ~stim].copy()
    dealt = rng.random(cells.n_obs) < 0.5
    pools = np.array([np.ravel(blood.X[side].sum(0)) / blood.X[side].sum() for side in (~stim, stim)])
    cells.X = cells.X + sparse.csr_matrix(rng.poisson(share * np.asarray(cells.X.sum(1)) * pools[1 * dealt]))
    cells.obs["condition"] = conditions(dealt)
    return ad.concat([blood[~of_kind], cells])


def ambient_hits(adata):
    nv.tl.markers(adata, "condition", reference="ctrl", sample="donor", within="label")
    found = nv.get.markers(adata, pval_cutoff=0.05, keep_ambient=True).groupby("within")["ambient_explains"]
    return pd.DataFrame({"hits": found.size(), "left out": found.sum()})


def ambient_rna(blood, seeds):
    show("The real response to interferon", ambient_hits(blood).eval("share = `left out` / hits"))
    rows = {}
    for kind, share in product(["B", "CD4+ T cells", "NK cells"], (0.05, 0.15)):
        made = (with_ambient(blood, kind, share, np.random.default_rng(seed)) for seed in range(seeds))
        rows[kind, share] = sum(ambient_hits(adata).reindex([kind], fill_value=0).iloc[0] for adata in made)
    show("False hits from ambient RNA, summed over seeds", pd.DataFrame(rows).T)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--seeds", type=int, default=8)
    arguments.add_argument("--peer-seeds", type=int, default=2)
    arguments.add_argument("--cache", type=Path, help="a folder in which to keep PyDESeq2's results between runs")
    options = arguments.parse_args()
    blood = ad.read_h5ad(options.data / "kang_8donors.h5ad")
    controls = blood[blood.obs["condition"] == "ctrl"].copy()
    marker_table(blood)  # so that no time includes compiling
    with TemporaryDirectory() as scratch:
        options.cache = options.cache or Path(scratch)
        options.cache.mkdir(exist_ok=True)
        planted_effects(controls, ad.read_h5ad(options.data / "velmeshev_asd_nuclei.h5ad"), options)
        arbitrary_patients(ad.read_h5ad(options.data / "covid_6samples.h5ad"), options)
        if options.peer_seeds:
            real_effects(blood, options.cache)
    all_splits(controls)
    tiny_samples(blood, 2)
    ambient_rna(blood, 2)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
