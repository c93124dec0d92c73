"""The test by sample on real donors, with planted effects, optionally beside PyDESeq2."""

from itertools import product
from typing import NamedTuple

import anndata as ad
import numpy as np
import ours
import pandas as pd
import peers
import scoring
from common import parser, run
from data import plant_markers, read, thin, thin_by_gene
from report import geometric_mean_and_span, show, show_results, span

BLOOD = ["CD4+ T cells", "CD14+ Monocytes", "B"]
BRAIN = ["AST-FB", "Microglia", "Endothelial"]
N_BLOOD_DONORS = 8
N_PAIRS = {"4 against 4": 0, "8 pairs": 8, "partly paired": 4}
TWISTS = ("plain", "a batch as covariate", "one condition thinned to 25%")
BRAIN_COVARIATES = {"sex and batch as covariates": ["sex_inferred", "seqbatch_inferred"], "plain": []}
WELL_EXPRESSED = 50  # molecules in the average sum
# The deviation of a typical gene's log ratio within a pair. Plain halves of one sample would be too alike.
PAIR_NOISE = 0.15
BATCH_EFFECT = 0.5  # the deviation of the genes' log ratios between two processing batches


class Study(NamedTuple):
    design: str
    adata: ad.AnnData  # with "donor", and a "condition" of "ctrl" or "stim"
    covariates: list[str]
    truth: np.ndarray


def condition_names(stimulated):
    return np.where(stimulated, "stim", "ctrl")


def by_donor(adata, covariates=()):
    return ours.marker_table(adata, "condition", "stim", sample="donor", covariates=list(covariates))


def with_sample_noise(counts, sample, rng):
    """Give each sample its own rate for each gene. Some genes are noisier than others."""
    n_genes = counts.shape[1]
    spread = PAIR_NOISE / np.sqrt(2) * rng.lognormal(0, 0.4, n_genes)
    # The median is below 1, so that a sample can also be above it.
    kept = 0.7 * rng.lognormal(0, spread, (2 * N_BLOOD_DONORS, n_genes))
    return thin_by_gene(counts, np.minimum(kept, 1), sample, rng)


def with_batch_effect(counts, late, rng):
    effect = rng.normal(0, BATCH_EFFECT, counts.shape[1])
    kept = np.exp(np.minimum([effect, -effect], 0))
    return thin_by_gene(counts, kept, late.astype(int), rng)


def blood_study(cells, pairing, twist, rng):
    """Deal control cells into two conditions: at random within paired donors, and by donor in the others."""
    donor = rng.permutation(N_BLOOD_DONORS)[cells.obs["donor"].cat.codes]
    paired = donor < N_PAIRS[pairing]
    stimulated = np.where(paired, rng.random(cells.n_obs) < 0.5, donor % 2 == 0)
    # The batch follows the condition in all but two donors, so it is spread 3 to 1.
    late = np.where(donor < 2, ~stimulated, stimulated)

    kept = 0.25 if twist == "one condition thinned to 25%" else 1
    counts = thin(cells.X, np.where(stimulated, kept, 1), rng)
    counts = with_sample_noise(counts, np.where(stimulated, 2 * donor + 1, 2 * donor), rng)
    covariates = []
    if twist == "a batch as covariate":
        counts = with_batch_effect(counts, late, rng)
        covariates = ["batch"]
    counts, truth = plant_markers(counts, stimulated, rng)
    obs = {
        "donor": donor.astype(str),
        "condition": condition_names(stimulated),
        "batch": np.where(late, "late", "early"),
    }
    return Study(f"blood, {pairing}, {twist}", ad.AnnData(counts, obs=obs), covariates, truth)


def brain_study(nuclei, kind, twist, rng):
    """Deal the 23 donors into two arbitrary conditions. They keep their own sex and sequencing batch."""
    donors = nuclei.obs["donor"].cat
    n_donors = len(donors.categories)
    stimulated = rng.permutation(n_donors)[donors.codes] < n_donors / 2
    of_kind = (nuclei.obs["label"] == kind).to_numpy()
    counts, truth = plant_markers(nuclei.X[of_kind], stimulated[of_kind], rng)
    covariates = BRAIN_COVARIATES[twist]
    obs = nuclei.obs.loc[of_kind, ["donor", *covariates]].astype(str)
    obs["condition"] = condition_names(stimulated[of_kind])
    return Study(f"brain, {twist}", ad.AnnData(counts, obs), covariates, truth)


def studies(controls, nuclei, seed):
    by_kind = {kind: controls[controls.obs["label"] == kind].copy() for kind in BLOOD}
    for number, (pairing, twist, kind) in enumerate(product(N_PAIRS, TWISTS, BLOOD)):
        yield blood_study(by_kind[kind], pairing, twist, np.random.default_rng([seed, number]))
    for number, (twist, kind) in enumerate(product(BRAIN_COVARIATES, BRAIN)):
        yield brain_study(nuclei, kind, twist, np.random.default_rng([seed, number]))


def correlation(table, peer):
    """Correlate the fold changes of well-expressed genes."""
    well = peer["baseMean"] > WELL_EXPRESSED
    return peer["log2FoldChange"][well].corr(table["logfoldchanges"][well])


def show_beside_peer(compared, correlations):
    means = compared.pivot_table(index="design", columns="method", sort=False)
    digits = {column: 0 for column in means if column[0] != "False discovery rate"}
    show("Beside PyDESeq2: means over types and seeds, at a nominal 0.05", means, digits)
    results = {}
    for measure in ("True hits", "Found at an actual 0.05"):
        ratios = means[measure, "ours"] / means[measure, "PyDESeq2"]
        results[f"{measure}, ours over PyDESeq2's: geometric mean (range)"] = geometric_mean_and_span(ratios)
    for method, rates in means["False discovery rate"].items():
        results[f"False discovery rate, {method}"] = span(rates)
    results["Correlation of fold changes"] = span(correlations.groupby("design")["value"].mean(), 3)
    results["The same, in the worst run"] = correlations["value"].min()
    show_results("Over the designs", results, 3)


def planted_effects(controls, nuclei, options):
    alone = []
    compared = []
    correlations = []
    for seed in range(options.seeds):
        for design, adata, covariates, truth in studies(controls, nuclei, seed):
            table = by_donor(adata, covariates)
            found = scoring.discoveries(table["pvals"], scoring.hits(table), truth)
            alone.append({"design": design, **found})
            if seed < options.peer_seeds and "partly paired" not in design:
                peer = peers.deseq2_table(adata, covariates)
                its_found = scoring.discoveries(peer["pvalue"], peer["padj"].to_numpy() < scoring.LEVEL, truth)
                compared.append({"design": design, "method": "ours", **found})
                compared.append({"design": design, "method": "PyDESeq2", **its_found})
                correlations.append({"design": design, "value": correlation(table, peer)})
    means = pd.DataFrame(alone).groupby("design", sort=False).mean()
    digits = {"True hits": 0, "False discovery rate": 3, "Found at an actual 0.05": 0}
    show(f"Ours alone: means over types and {options.seeds} seeds", means, digits)
    show_results("Over all these designs", {"our false discovery rate": span(means["False discovery rate"], 3)})
    if compared:
        show_beside_peer(pd.DataFrame(compared), pd.DataFrame(correlations))


def real_effects(blood):
    rows = {}
    for kind in BLOOD:
        cells = blood[blood.obs["label"] == kind].copy()
        table = by_donor(cells)
        peer = peers.deseq2_table(cells)
        rows[kind] = {
            "Correlation of fold changes": correlation(table, peer),
            "Hits: ours": scoring.hits(table).sum(),
            "PyDESeq2": (peer["padj"] < scoring.LEVEL).sum(),
        }
    show("Interferon against control, paired", rows, 3)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--seeds", type=int, default=8)
    arguments.add_argument("--peer-seeds", type=int, default=0, help="how many PyDESeq2 gets, at minutes each")
    options = arguments.parse_args()
    blood = read(options.data, "Donors")
    controls = blood[blood.obs["condition"] == "ctrl"].copy()
    planted_effects(controls, read(options.data, "Nuclei"), options)
    if options.peer_seeds:
        real_effects(blood)


if __name__ == "__main__":
    run(main)
