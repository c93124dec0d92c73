"""The AnnData keys: how a fit is written, and read back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ._commit import Changes, commit
from ._counts import Counts
from ._fit import Cells, Depths, Fit, Genes
from ._input import mixed_references, reading_counts, table
from ._options import Variant
from ._outputs import OUTPUTS
from ._statistics import block_totals

FORMAT = 1
GOODNESS_OF_GENES = ("residual_variance", "zeros_expected", "zeros_observed", "misfit", "misfit_fdr")
# Everything that belongs to one fit, by its name after the prefix.
_OWNED = {
    "obs": (
        *("capture", "capture_sd", "relative_capture", "total", "reference_depth", "seed", "fit_id"),
        *("group", "component", "mass", "residual_score"),
    ),
    "var": (
        *("r", "r_sd", "dispersion", "mean", "share", "seed"),
        *("p", "p_sd", "gate", "gate_sd", "gate_identified", *GOODNESS_OF_GENES),
    ),
    "obsm": ("membership",),
    "varm": ("r", "r_sd", "mean", "covariance"),
    "layers": OUTPUTS,
}
_UNITS_OF_X = "X_reference_depth"  # not a fit's, so a new fit cannot hide that X is in other units
_COPIED_TO_UNS = (
    *("params", "fit_id", "elbo", "converged", "capture_scale", "mean_capture", "prior_scale"),
    *("depth_floor", "reference_depth", "group_weights", "expected_total"),
)


class NoFitError(ValueError):
    """No whole fit is stored, or not one that covers all the cells."""


def check_target(adata: AnnData, key: str, layer: str | None = None, *, copy: bool = False) -> None:
    """Refuse, before any work, a place that results cannot be written to."""
    if not isinstance(key, str) or not key or "/" in key:
        raise ValueError(f"`key_added` must be a name without a slash, not {key!r}.")
    if layer in [f"{key}_{name}" for name in OUTPUTS]:
        raise ValueError(f"The counts in layer {layer!r} would be overwritten: choose another `key_added`.")
    if adata.isbacked and (copy or adata.is_view):
        raise ValueError("A backed object cannot be copied, nor a slice of it changed: call `.to_memory()` first.")


def prefixed(key: str, **entries: dict[str, Any]) -> Changes:
    """Put the key before each name."""
    return {
        attribute: {f"{key}_{name}": value for name, value in named.items()} for attribute, named in entries.items()
    }


def normalisation_changes(adata: AnnData, key: str, depths: Depths, *, keep_fit: bool) -> Changes:
    """Record the units of a normalised `X`, and unless `keep_fit`, remove what is left of fits in other units."""
    changes = prefixed(key, **{name: dict.fromkeys(() if keep_fit else owned) for name, owned in _OWNED.items()})
    units = {"total": depths.total, "reference_depth": depths.reference, _UNITS_OF_X: depths.reference}
    changes["obs"] |= prefixed(key, obs=units)["obs"]
    changes["uns"] = {"log1p": {"base": None}} | ({key: None} if has_fit(adata, key) and not keep_fit else {})
    return changes


def units_of_x(adata: AnnData, key: str) -> np.ndarray:
    """Return the distinct reference depths to which `X` was normalised, if it was."""
    name = f"{key}_{_UNITS_OF_X}"
    return table(adata.obs[[name]])[name].dropna().unique() if name in adata.obs.columns else np.empty(0)


def write_fit(adata: AnnData, key: str, fit: Fit, layers: dict[str, Any]) -> str:
    """Replace whatever is stored under `key`, and describe what was added."""
    entries = _obs_entries(fit) | _var_entries(fit) | {"layers": layers}
    changes = prefixed(key, **{name: dict.fromkeys(_OWNED[name]) | entries[name] for name in _OWNED})
    commit(adata, changes | {"uns": {key: _uns_entry(fit)}})
    added = {name: [label for label, value in named.items() if value is not None] for name, named in changes.items()}
    return "".join(
        f"\n        {name}: {', '.join(labels)}" for name, labels in (added | {"uns": [key]}).items() if labels
    )


def has_fit(adata: AnnData, key: str) -> bool:
    """Tell whether a fit is stored under `key`."""
    return isinstance(adata.uns.get(key), dict) and "format" in adata.uns[key]


def read_fit(adata: AnnData, key: str) -> Fit:
    """Return the stored fit, for the cells and genes that the object now has."""
    if not has_fit(adata, key):
        argument = "" if key == "nbvcp" else f", key_added={key!r}"
        advice = f"There is no fit under {key!r}: run `nv.tl.nbvcp(adata{argument})` first. {mixed_references(adata)}"
        raise NoFitError(advice.strip())
    uns = adata.uns[key]
    if uns["format"] > FORMAT:
        raise ValueError(f"The fit under {key!r} has format {uns['format']}, which needs a newer nbvcp.")
    try:
        fit, ids = _read(adata, key, uns), np.asarray(adata.obs[f"{key}_fit_id"])
    except KeyError as error:
        raise NoFitError(
            f"The fit under {key!r} has lost {error}, as happens in `concat`: run `nv.tl.nbvcp` again. "
            f"{mixed_references(adata)}".strip()
        ) from None
    if (fit.depths.reference != fit.reference_depth).any() or (ids != fit.fit_id).any():
        raise NoFitError(
            mixed_references(adata) or f"Not all cells belong to the fit under {key!r}: fit them together."
        )
    return fit


@contextmanager
def fitted_counts(adata: AnnData, fit: Fit, layer: str | None) -> Iterator[Counts]:
    """Open the counts that the whole object's `fit` was made from, after a check of the first cells."""
    with reading_counts(adata, fit.layer(layer)) as counts:
        rows = np.arange(min(adata.n_obs, 100))
        require_fitted_totals(fit.subset(rows), block_totals(counts.take(rows), fit.genes.fitted))
        yield counts


def require_fitted_totals(fit: Fit, totals: np.ndarray) -> None:
    """Refuse counts that have changed since the fit. If genes have been dropped, totals can only have fallen."""
    complete = np.nansum(fit.gene_share) > 1 - 1e-13
    if (totals != fit.depths.total if complete else totals > fit.depths.total).any():
        raise ValueError(
            "These are not the counts that were fitted: the cells' totals differ. Pass the `layer` that holds them, "
            "or run `nv.tl.nbvcp` again."
        )


def stored_goodness(adata: AnnData, key: str) -> pd.DataFrame | None:
    """Return the genes' goodness of fit, if it was computed."""
    names = {f"{key}_{name}": name for name in GOODNESS_OF_GENES}
    return table(adata.var[list(names)]).rename(columns=names) if set(names) <= set(adata.var.columns) else None


def _obs_entries(fit: Fit) -> Changes:
    cells = fit.cells
    obs: dict[str, Any] = {
        "capture": fit.capture,
        "capture_sd": fit.capture * cells.capture_cv,
        "relative_capture": cells.relative_capture,
        "total": fit.depths.total,
        "reference_depth": fit.depths.reference,
        "seed": fit.depths.seed,
        "fit_id": np.full(len(cells.group), fit.fit_id),
        "mass": cells.mass,
    }
    if fit.variant.grouped:
        obs[_group_column(fit.variant)] = pd.Categorical.from_codes(cells.group, fit.groups)
    return {"obs": obs, "obsm": {"membership": cells.membership}}


def _var_entries(fit: Fit) -> Changes:
    genes, weights = fit.genes, fit.group_weights
    (r, r_sd), means = fit.pooled_r, fit.group_means
    var = {
        "r": r,
        "r_sd": r_sd,
        "dispersion": 1 / r,
        "mean": means @ weights,
        "share": fit.gene_share,
        "seed": fit.gene_seed,
    }
    if not fit.variant.shared_p:
        var |= {"p": fit.p, "p_sd": fit.p_sd}
    if fit.variant.zero_inflated:
        a, b = fit.params["priors"]["gate"]
        prior_sd = np.sqrt(a * b / (a + b + 1)) / (a + b)
        # On the logit scale too, so that a large gate counts as measured although its spread is wide.
        assert genes.covariance is not None
        identified = (genes.gate_sd < prior_sd / 2) | (genes.covariance[:, 2, 2] < 0.1)
        var |= {"gate": genes.gate, "gate_sd": genes.gate_sd, "gate_identified": identified}
    varm: dict[str, Any] = (
        {"r": genes.r.copy(), "r_sd": genes.r_sd.copy(), "mean": means} if fit.variant.grouped else {}
    )
    if genes.covariance is not None:
        varm["covariance"] = genes.covariance.reshape(-1, 9).copy()
    return {"var": var, "varm": varm}


def _uns_entry(fit: Fit) -> dict[str, Any]:
    uns = {name: getattr(fit, name) for name in _COPIED_TO_UNS} | {
        "format": FORMAT,
        "p": float(np.nanmedian(fit.p)),
        "p_sd": float(np.nanmedian(fit.p_sd) if fit.variant.shared_p else np.nanstd(fit.p)),
        "r_total": fit.r_total if fit.variant.grouped else float(fit.r_total[0]),
        "group_capture": fit.group_capture,
    }
    if fit.variant.grouped:
        uns["groups"] = np.array(fit.groups, dtype=object)
    return uns if fit.capture_prior is None else uns | {"capture_prior": fit.capture_prior}


def _group_column(variant: Variant) -> str:
    return "component" if variant.n_components else "group"


def _read(adata: AnnData, key: str, uns: dict[str, Any]) -> Fit:
    def get(attribute: str, name: str, wanted: bool = True) -> Any:
        return np.asarray(getattr(adata, attribute)[f"{key}_{name}"]) if wanted else None

    uns = _in_memory(uns)
    params = uns["params"]
    variant = Variant(**{name: params[name] for name in Variant.__dataclass_fields__ if name in params})
    r, r_sd = (get("varm", name) if variant.grouped else get("var", name)[:, None] for name in ("r", "r_sd"))
    zero = 0 * r[:, 0]  # NaN outside the fit
    p, p_sd = (uns[name] + zero if variant.shared_p else get("var", name) for name in ("p", "p_sd"))
    gate, gate_sd = (get("var", name) if variant.zero_inflated else zero for name in ("gate", "gate_sd"))
    covariance = get("varm", "covariance").reshape(-1, 3, 3) if variant.genewise else None
    groups, group = ["all"], np.zeros(adata.n_obs, dtype=int)
    if variant.grouped:
        groups = [str(name) for name in uns["groups"]]
        group = pd.Index(groups).get_indexer(pd.Index(get("obs", _group_column(variant)).astype(str)))
        if (group < 0).any():
            raise KeyError("the names of its groups")
    return Fit(
        variant=variant,
        genes=Genes(r, r_sd, uns["mean_capture"] * p / (1 - p), p_sd / (p * (1 - p)), gate, gate_sd, covariance),
        cells=Cells(
            get("obs", "relative_capture"),
            get("obs", "capture_sd") / get("obs", "capture"),
            group,
            get("obs", "mass", variant.genewise),
            get("obsm", "membership", bool(variant.n_components)),
        ),
        depths=Depths(get("obs", "total"), get("obs", "reference_depth"), get("obs", "seed")),
        gene_seed=get("var", "seed"),
        gene_share=get("var", "share"),
        groups=groups,
        group_capture=uns["group_capture"],
        r_total=np.atleast_1d(uns["r_total"]),
        capture_prior=uns.get("capture_prior"),
        **{name: uns[name] for name in _COPIED_TO_UNS},
    )


def _in_memory(value: Any) -> Any:
    """Copy an entry of `uns`, whose arrays are lazy in a lazily read object."""
    if isinstance(value, dict):
        return {name: _in_memory(entry) for name, entry in value.items()}
    array = np.array(value)
    return array if array.ndim else array.item()
