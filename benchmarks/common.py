"""What every script shares: its command line, and the optional cache."""

import argparse
import os
import warnings
from functools import wraps
from pathlib import Path

import joblib
from scipy import sparse

CACHE_VARIABLE = "BENCHMARK_CACHE"
MEMORY = joblib.Memory(os.environ.get(CACHE_VARIABLE), verbose=0)


def cached(function):
    """Keep a function's results by its arguments, in the folder that the variable names, if it names one.

    This is for the peers' results, and never for ours or for work that is timed. It notices an edit to the function
    itself, but not to what that calls: empty the folder after changing `peers.py` or `scoring.py`, or upgrading a peer.
    """
    remembered = MEMORY.cache(function)

    @wraps(function)
    def call(*arguments, **keywords):
        # SciPy sets flags on a matrix as it is used, which would change the key. A copy has none.
        arguments = [value.copy() if sparse.issparse(value) else value for value in arguments]
        return remembered(*arguments, **keywords)

    return call


def cached_if(is_peer, function):
    """Return a step that both sides take, cached only for a peer."""
    return cached(function) if is_peer else function


def parser(description):
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("data", type=Path, help="a folder of .h5ad files with raw counts")
    return arguments


def run(main):
    """Run a script without warnings, which most of the hard cases are built to provoke."""
    warnings.simplefilter("ignore")
    main()
