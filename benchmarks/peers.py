"""The methods that ours are measured against. Nothing here calls nbvcp, so their results can be cached."""

import numpy as np
import pandas as pd
import scanpy as sc
from common import cached
from data import as_anndata, dense, gene_totals, totals
from scipy import sparse
from sklearn.neighbors import KNeighborsClassifier

N_GENES = 2000  # variable genes, as in Scanpy's tutorial
PEARSON_THETA = 100  # Scanpy's default


def log_normalise(adata, target_sum=None):
    """Run the first half of Scanpy's pipeline in place."""
    sc.pp.normalize_total(adata, target_sum=target_sum)
    sc.pp.log1p(adata)
    return adata


def log_normalised(counts, target_sum=None):
    return log_normalise(as_anndata(counts), target_sum)


def with_pca(logged, batch=None, scale=False):
    """Run the second half of Scanpy's pipeline in place: variable genes, any scaling, and 50 components."""
    batch_column = None
    if batch is not None:
        batch_column = "obs.batch"
        logged.obs["batch"] = pd.Categorical(batch)
    sc.pp.highly_variable_genes(logged, n_top_genes=N_GENES, batch=batch_column, subset=scale)
    if scale:
        sc.pp.scale(logged, max_value=10)
    sc.pp.pca(logged)
    return logged


@cached
def scanpy_embedding(counts, batch=None, scale=False):
    return with_pca(log_normalised(counts), batch, scale).obsm["X_pca"]


def components(values):
    """Return 30 principal components, as many as our embedding has factors."""
    return sc.pp.pca(values.astype(np.float32), n_comps=30)


def neighbour_graph(points):
    """Return an object with Scanpy's graph, for Leiden or UMAP. The search is exact at any size."""
    adata = sc.AnnData(np.asarray(points, np.float32))
    sc.pp.neighbors(adata, use="X", transformer="sklearn")
    return adata


def leiden(graph, resolution, seed=0):
    sc.tl.leiden(graph, resolution, flavor="igraph", n_iterations=2, rng=seed)
    return graph.obs["leiden"].to_numpy()


@cached
def pearson_genes(counts):
    """Return the columns of the genes whose Pearson residuals vary most."""
    adata = as_anndata(counts)
    sc.experimental.pp.highly_variable_genes(adata, n_top_genes=N_GENES, theta=PEARSON_THETA)
    return np.flatnonzero(adata.var["highly_variable"])


def pearson_residuals(counts, genes):
    """Return these genes' clipped residuals. Scanpy's function would take each cell's total from them alone."""
    molecules = gene_totals(counts)
    mean = np.outer(totals(counts), molecules[genes] / molecules.sum()) + 1e-12
    residuals = (dense(counts[:, genes]) - mean) / np.sqrt(mean + mean**2 / PEARSON_THETA)
    limit = np.sqrt(counts.shape[0])
    return np.clip(residuals, -limit, limit).astype(np.float32)


@cached
def pearson_embedding(counts):
    return components(pearson_residuals(counts, pearson_genes(counts)))


def shifted_clr(counts, genes):
    logged = log_normalised(counts).X
    return dense(logged[:, genes]) - np.asarray(logged.mean(axis=1))


@cached
def sctransform(counts, genes):
    from sctransform import SCTransform

    residuals = SCTransform(as_anndata(counts), var_features_n=counts.shape[1], min_cells=1, verbosity=0)
    return residuals.reindex(columns=genes.astype(str), fill_value=0).to_numpy(np.float32)


@cached
def sanity(counts, genes):
    """Sanity fits genes one by one, so it gets the chosen ones, and the rest as one to keep the totals."""
    import pysanity

    chosen = dense(counts[:, genes])
    rest = totals(counts) - chosen.sum(axis=1)
    fit = pysanity.fit(np.column_stack([chosen, rest]).T, verbose=False)
    return fit.ltq[:-1].T.astype(np.float32)


def harmony(points, batch):
    import harmonypy

    cells = pd.DataFrame({"batch": batch.astype(str)})
    return np.asarray(harmonypy.run_harmony(points.astype(float), cells, "batch", verbose=False).Z_corr)


@cached
def harmony_embedding(counts, batch):
    return harmony(scanpy_embedding(counts, batch), batch)


def scanpy_harmony(points, batch):
    adata = as_anndata(points, batch=batch)
    adata.obsm["pca"] = points
    return sc.pp.harmony_integrate(adata, "obs.batch", use="obsm.pca", out=True, rng=0)


@cached
def harmony_embeddings(counts, batch):
    """Return the results of both implementations, by their names."""
    return {
        "harmonypy": harmony_embedding(counts, batch),
        "Scanpy's Harmony": scanpy_harmony(scanpy_embedding(counts, batch), batch),
    }


@cached
def scvi_embedding(counts, batch=None):
    import scvi

    adata = as_anndata(counts[:, pearson_genes(counts)], batch=batch)
    if batch is None:
        scvi.model.SCVI.setup_anndata(adata)
        model = scvi.model.SCVI(adata, gene_likelihood="nb")
    else:
        scvi.model.SCVI.setup_anndata(adata, batch_key="batch")
        # The size is that of its tutorial on integration.
        model = scvi.model.SCVI(adata, gene_likelihood="nb", n_layers=2, n_latent=30)
    model.train(enable_progress_bar=False)
    return model.get_latent_representation()


@cached
def labels_by_ingest(reference_counts, labels, query_counts):
    depth = np.median(totals(reference_counts))
    reference = with_pca(log_normalised(reference_counts, depth))
    reference.obs["label"] = pd.Categorical(labels)
    sc.pp.neighbors(reference)
    query = log_normalised(query_counts, depth)
    sc.tl.ingest(query, reference, obs="label", embedding_method="pca")
    return query.obs["label"].to_numpy(str)


@cached
def labels_by_harmony(reference_counts, labels, query_counts, batch):
    """Integrate both sides together, and let 15 neighbours in the reference vote."""
    points = harmony_embedding(sparse.vstack([reference_counts, query_counts], format="csr"), batch)
    n_reference = reference_counts.shape[0]
    vote = KNeighborsClassifier(15).fit(points[:n_reference], labels)
    return vote.predict(points[n_reference:])


def scanpy_pvalues(values, in_group, method):
    adata = as_anndata(values, side=np.where(in_group, "group", "rest"))
    sc.tl.rank_genes_groups(adata, "side", groups=["group"], method=method)
    table = sc.get.rank_genes_groups_df(adata, "group").set_index("names")
    return table["pvals"][adata.var_names].to_numpy()


@cached
def marker_pvalues(counts, in_group, genes):
    """Return each peer's p-values for these genes, between a group and the rest."""
    logged = log_normalised(counts).X[:, genes]
    return {
        "Scanpy's t-test": scanpy_pvalues(logged, in_group, "t-test"),
        "Scanpy's Wilcoxon test": scanpy_pvalues(logged, in_group, "wilcoxon"),
        "t-test on Pearson residuals": scanpy_pvalues(pearson_residuals(counts, genes), in_group, "t-test"),
    }


def sums_by_sample(adata, covariates):
    """Return the summed counts of each donor in each condition, their columns of labels, and the design's formula."""
    grouped = adata.obs.groupby(["donor", "condition", *covariates], observed=True)
    members = sparse.csr_matrix((np.ones(adata.n_obs), (grouped.ngroup(), np.arange(adata.n_obs))))
    sums = dense(members @ adata.X).astype(int)
    samples = grouped.size().index.to_frame(index=False).astype(str)
    terms = [*covariates, "condition"]
    if samples["donor"].duplicated().any():
        terms.insert(0, "donor")
    return sums, samples.to_dict("list"), "~" + " + ".join(terms)


def deseq2(sums, samples, design):
    from pydeseq2.dds import DeseqDataSet
    from pydeseq2.ds import DeseqStats

    counts = pd.DataFrame(sums).rename(index=str, columns=str)
    metadata = pd.DataFrame(samples, index=counts.index)
    fit = DeseqDataSet(counts=counts, metadata=metadata, design=design, quiet=True, n_cpus=1)
    fit.deseq2()
    test = DeseqStats(fit, contrast=["condition", "stim", "ctrl"], quiet=True, n_cpus=1)
    test.summary()
    return test.results_df


def deseq2_table(adata, covariates=()):
    """Test the `condition` "stim" against "ctrl", paired if any `donor` is in both."""
    table = cached(deseq2)(*sums_by_sample(adata, covariates))
    return table.set_axis(adata.var_names)
