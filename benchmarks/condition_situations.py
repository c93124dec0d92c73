"""The test by sample in situations that real studies bring: arbitrary splits, tiny samples and ambient RNA."""

from itertools import combinations, product

import anndata as ad
import numpy as np
import pandas as pd
import peers
import scoring
from common import parser, run
from conditions import N_BLOOD_DONORS, by_donor, condition_names
from data import gene_totals, read, totals
from report import as_table, show, show_results, span
from scipy import sparse

import nbvcp as nv

LYMPHOCYTES = ["CD4+ T cells", "B", "NK cells"]
MONOCYTE_GENES = ["LYZ", "S100A8", "S100A9", "FCN1", "CD14"]
MONOCYTE_SHARE = 0.01  # of a cell's molecules in those genes
N_SEEDS = 2


def all_splits(controls):
    """Test each of the 35 ways to part eight donors into two fours."""
    rows = []
    for others in combinations(range(1, N_BLOOD_DONORS), 3):
        controls.obs["half"] = condition_names(controls.obs["donor"].cat.codes.isin([0, *others]))
        for replicates, sample in {"donors": "donor", "cells": None}.items():
            nv.tl.markers(controls, "half", groups="stim", sample=sample, within="label")
            table = nv.get.markers(controls)
            table["hit"] = scoring.hits(table)
            rows += [(replicates, kind, n_hits) for kind, n_hits in table.groupby("within")["hit"].sum().items()]
    hits = pd.DataFrame(rows, columns=["replicates", "type", "hits"])
    spread = hits.pivot_table("hits", "type", "replicates", ["median", "max"])
    show("Hits in all splits of the control donors, with cells or donors as the replicates", spread, 0)


def arbitrary_patients(covid, with_peer):
    """Test the monocytes of every two of the five donors against the other three. One such split is the true one."""
    is_monocyte = totals(covid[:, MONOCYTE_GENES].X) > MONOCYTE_SHARE * totals(covid.X)
    monocytes = covid[is_monocyte]
    monocytes = monocytes[:, gene_totals(monocytes.X) > 0].copy()
    donor = monocytes.obs["donor"]
    healthy = set(donor[monocytes.obs["condition"] == "healthy"])
    rows = {}
    for two in combinations(donor.unique(), 2):
        monocytes.obs["condition"] = condition_names(~donor.isin(two))
        name = "healthy against patients" if set(two) == healthy else ", ".join(two)
        rows[name] = {"Ours": scoring.hits(by_donor(monocytes)).sum()}
        if with_peer:
            rows[name]["PyDESeq2"] = (peers.deseq2_table(monocytes)["padj"] < scoring.LEVEL).sum()
    table = as_table(rows)
    others = table.drop("healthy against patients")
    summary = {
        "healthy against patients": rows["healthy against patients"],
        f"the {len(others)} other splits": others.apply(span, digits=0).to_dict(),
    }
    show("Hits among the monocytes of the COVID-19 donors", summary)


def one_condition_a_donor(cells):
    kept_condition = condition_names(cells.obs["donor"].cat.codes % 2 == 0)
    return cells[cells.obs["condition"] == kept_condition].copy()


def ninth_donor(monocytes, n_cells, sides, seed):
    rows = np.random.default_rng(seed).choice(monocytes.n_obs, n_cells * len(sides), replace=False)
    ninth = monocytes[rows].copy()
    ninth.obs = ninth.obs.assign(donor="ninth", condition=np.repeat(sides, n_cells))
    return ninth


def harm(before, after):
    """Say what became of the hits."""
    were_hits = scoring.hits(before)
    old_change = before["logfoldchanges"][were_hits]
    new_change = after["logfoldchanges"][were_hits]
    return {
        "Reversed": (old_change * new_change < 0).sum(),
        "Largest move": (new_change - old_change).abs().max(),
        "Lost, %": 100 * np.mean(~scoring.hits(after)[were_hits]),
    }


def tiny_samples(blood):
    """Add a ninth donor, whose few cells are monocytes, and see what becomes of the response to interferon."""
    monocytes = blood[blood.obs["label"] == "CD14+ Monocytes"].copy()
    rows = []
    for kind, pairing in product(LYMPHOCYTES, ["paired", "unpaired"]):
        cells = blood[blood.obs["label"] == kind].copy()
        if pairing == "unpaired":
            cells = one_condition_a_donor(cells)
        before = by_donor(cells)
        for n_cells, (seed, side) in product((1, 3, 10, 20), enumerate(["ctrl", "stim"])):
            sides = ["ctrl", "stim"] if pairing == "paired" else [side]
            after = by_donor(ad.concat([cells, ninth_donor(monocytes, n_cells, sides, seed)]))
            rows.append({"type": kind, "cells": n_cells, **harm(before, after)})
    worst = pd.DataFrame(rows).groupby(["type", "cells"]).max()
    show("A ninth donor of so many monocytes, paired or not, at worst", worst, {"Lost, %": 0})


def with_ambient(blood, kind, share, rng):
    """Deal a type's control cells into both conditions, and add RNA from each condition's own pool."""
    of_kind = (blood.obs["label"] == kind).to_numpy()
    stimulated = (blood.obs["condition"] == "stim").to_numpy()
    pools = np.array([gene_totals(blood.X[~stimulated]), gene_totals(blood.X[stimulated])])
    pools /= pools.sum(axis=1, keepdims=True)
    cells = blood[of_kind & ~stimulated].copy()
    dealt = rng.random(cells.n_obs) < 0.5
    ambient = rng.poisson(share * totals(cells.X)[:, None] * pools[dealt.astype(int)])
    cells.X = cells.X + sparse.csr_matrix(ambient)
    cells.obs["condition"] = condition_names(dealt)
    return ad.concat([blood[~of_kind], cells])


def hits_by_type(adata):
    """Return all hits, with those that are left out as ambient RNA."""
    nv.tl.markers(adata, "condition", reference="ctrl", sample="donor", within="label")
    return nv.get.markers(adata, pval_cutoff=scoring.LEVEL, keep_ambient=True)


def ambient_rna(blood):
    left_out = 100 * hits_by_type(blood).groupby("within")["ambient_explains"].mean()
    show_results(f"The real response's hits, in {len(left_out)} types", {"left out as ambient, %": span(left_out, 1)})
    rows = {}
    for share, kind in product((0.05, 0.15), LYMPHOCYTES):
        studies = (with_ambient(blood, kind, share, np.random.default_rng(seed)) for seed in range(N_SEEDS))
        hits = pd.concat(map(hits_by_type, studies))
        explained = hits.loc[hits["within"] == kind, "ambient_explains"]
        rows[f"{share:.0%}", kind] = {"False hits": len(explained), "Left out, %": 100 * explained.mean()}
    show(f"Ambient RNA added to identical cells, over {N_SEEDS} seeds", rows, 0)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--deseq2", action="store_true", help="add PyDESeq2, which takes minutes")
    options = arguments.parse_args()
    blood = read(options.data, "Donors")
    all_splits(blood[blood.obs["condition"] == "ctrl"].copy())
    arbitrary_patients(read(options.data, "COVID"), with_peer=options.deseq2)
    tiny_samples(blood)
    ambient_rna(blood)


if __name__ == "__main__":
    run(main)
