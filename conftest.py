import pytest
from matplotlib import pyplot as plt


@pytest.fixture(autouse=True)
def close_figures():
    """Apply to the docstrings' examples too, which is why this file is not in `tests`."""
    plt.switch_backend("agg")
    yield
    plt.close("all")
