"""The calls of nbvcp that several scripts make."""

from data import as_anndata

import nbvcp as nv

N_FACTORS = 30
# The arguments of each model without factors.
MODELS = {
    "Default": {},
    "Constant capture": {"variable_capture": False},
    "Own `p`": {"shared_p": False},
    "Gates": {"zero_inflated": True},
    "Groups": {"groupby": "label"},
    "10 components": {"n_components": 10},
}


def fit_factors(adata, n_factors=N_FACTORS):
    """Fit in place, by batch if there is such a column, and return the object."""
    batch_key = "batch" if "batch" in adata.obs else None
    nv.tl.nbvcp(adata, n_factors=n_factors, batch_key=batch_key, outputs=())
    return adata


def embedding(counts, batch=None, n_factors=N_FACTORS):
    return fit_factors(as_anndata(counts, batch=batch), n_factors).obsm["X_nbvcp"]


def layer(counts, output, **arguments):
    """Return one output of a fit."""
    adata = as_anndata(counts)
    nv.tl.nbvcp(adata, outputs=output, **arguments)
    return adata.layers[f"nbvcp_{output}"]


def log1p(counts, reference_depth=None):
    """Return the `log1p` layer, which needs no fit."""
    adata = as_anndata(counts)
    nv.pp.normalize(adata, reference_depth=reference_depth)
    return adata.X


def marker_table(adata, groupby, group, **arguments):
    """Test one group against the rest, and return the table in the order of the genes."""
    nv.tl.markers(adata, groupby, groups=group, **arguments)
    return nv.get.markers(adata).set_index("names").loc[adata.var_names]
