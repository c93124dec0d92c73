import os

import pytest
from matplotlib import pyplot as plt


@pytest.fixture(scope="session", autouse=True)
def share_compiled_code(tmp_path_factory):
    """Compiling takes most of the tests' time, so their processes share it, within this run only."""
    base = tmp_path_factory.getbasetemp()
    folder = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "jax")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = folder
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
    import jax

    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(autouse=True)
def close_figures():
    """Apply to the docstrings' examples too, which is why this file is not in `tests`."""
    plt.switch_backend("agg")
    yield
    plt.close("all")
