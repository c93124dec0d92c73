import runpy
import sys
from pathlib import Path

import anndata as ad
import pytest

QUICKSTART = str(Path(__file__).parents[1] / "tutorials" / "quickstart.py")


def test_a_users_file_is_fitted_and_nothing_is_overwritten(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small.write_h5ad("cells.h5ad")
    Path("cells_nbvcp.h5ad").write_text("mine")
    before = Path("cells.h5ad").read_bytes()
    monkeypatch.setattr(sys, "argv", [QUICKSTART, "cells.h5ad"])
    runpy.run_path(QUICKSTART, run_name="__main__")
    assert Path("cells.h5ad").read_bytes() == before
    assert Path("cells_nbvcp.h5ad").read_text() == "mine"
    assert "nbvcp_log1p" in ad.read_h5ad("cells_nbvcp_2.h5ad").layers

    monkeypatch.setattr(sys, "argv", [QUICKSTART, "missing.h5ad"])
    with pytest.raises(SystemExit, match="does not exist"):
        runpy.run_path(QUICKSTART, run_name="__main__")
