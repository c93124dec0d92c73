import warnings

import pytest
import scanpy as sc
from helpers import VARIANTS
from hypothesis import settings

import nbvcp as nv
from nbvcp._analysis._layers import OUTPUTS

settings.register_profile("quick", max_examples=15, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture
def small():
    return nv.datasets.simulate(120, 60, r=None, n_groups=2, rng=1)


@pytest.fixture
def scanpy_settings():
    before = {name: getattr(sc.settings, name) for name in ("logfile", "verbosity", "autoshow")}

    def change(**values):
        for name, value in values.items():
            setattr(sc.settings, name, value)

    yield change
    change(**before)


@pytest.fixture(scope="session")
def fits():
    """Fit each variant once, with every output. Tests copy what they change."""
    done = {}

    def get(name):
        if name not in done:
            adata = nv.datasets.simulate(200, 150, n_groups=2, rng=2)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "No factor rises")  # the groups are too faint for so few cells
                nv.tl.nbvcp(adata, outputs=OUTPUTS, **VARIANTS[name])
            done[name] = adata
        return done[name].copy()

    return get


@pytest.fixture(params=VARIANTS)
def fitted(request, fits):
    return fits(request.param)
