import runpy
import sys
from pathlib import Path

import pytest

QUICKSTART = str(Path(__file__).parents[1] / "tutorials" / "quickstart.py")


def test_nothing_is_overwritten_and_a_missing_file_is_named(tmp_path, monkeypatch):
    """`.ci/run` runs the whole script, whose UMAP is too slow to compile for these tests."""
    (tmp_path / "cells_nbvcp.h5ad").write_text("mine")
    names = runpy.run_path(QUICKSTART)["unused_names"](tmp_path, "cells")
    assert [path.name for path in names] == ["cells_nbvcp_2.h5ad", "cells_nbvcp_2.png"]
    monkeypatch.setattr(sys, "argv", [QUICKSTART, "missing.h5ad"])
    with pytest.raises(SystemExit, match="does not exist"):
        runpy.run_path(QUICKSTART, run_name="__main__")
