"""Fit a file and write its normalised layer to another, each size in a fresh process."""

import tempfile
from functools import partial
from pathlib import Path

import anndata as ad
from common import parser, run
from data import read, resampled_cells
from report import show
from timing import in_fresh_process, seconds_and_growth

import nbvcp as nv

READERS = {"backed": partial(ad.read_h5ad, backed="r"), "read lazily": ad.experimental.read_lazy}


def disk_to_disk(source, reader, target):
    adata = READERS[reader](source)
    nv.tl.nbvcp(adata, outputs="log1p")
    nv.io.write(ad.AnnData(adata.layers["nbvcp_log1p"], obs=adata.obs, var=adata.var), target)


def measure(folder, source, reader):
    nv.tl.nbvcp(read(folder, "PBMC 3k"))  # imports and compiles
    target = source.with_name(f"{reader}.h5ad")
    elapsed, growth = seconds_and_growth(partial(disk_to_disk, source, reader, target))
    return {"File (GB)": source.stat().st_size / 1e9, "Seconds": elapsed, "Memory growth (GB)": growth}


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--cells", type=int, nargs="+", default=[20_000, 200_000])
    options = arguments.parse_args()
    real = read(options.data, "PBMC 3k").X
    rows = {}
    for n_cells in options.cells:
        with tempfile.TemporaryDirectory() as scratch:
            source = Path(scratch, "counts.h5ad")
            counts, _ = resampled_cells(real, n_cells)
            ad.AnnData(counts).write_h5ad(source)
            for reader in READERS:
                rows[f"{n_cells:,} cells", reader] = in_fresh_process(measure, options.data, source, reader)
    show("From disk to disk", rows, {"Seconds": 1})


if __name__ == "__main__":
    run(main)
