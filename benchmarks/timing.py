"""Times and memory."""

import importlib
import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import pandas as pd
import psutil


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def best_seconds(calls, n_rounds):
    """Return each call's best time. They take turns, and in its turn each runs twice.

    A virtual machine hands idle memory back within seconds, and touching it again can take far longer than a quick
    call's own work. Only a call that comes straight after its like is free of that.
    """
    rounds = [{name: min(seconds(call), seconds(call)) for name, call in calls.items()} for _ in range(n_rounds)]
    return pd.DataFrame(rounds).min()


def seconds_and_growth(call):
    """Also return how far resident memory peaked above its start, in GB."""
    process = psutil.Process()
    done = threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.02):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        elapsed = seconds(call)
    finally:
        done.set()
        watcher.join()
    sizes.append(process.memory_info().rss)
    return elapsed, (max(sizes) - sizes[0]) / 1e9


def import_in_advance():
    """Load what nbvcp loads when it first needs it, since imports are not timed."""
    for module in ("numpyro", "sklearn.cluster"):
        importlib.import_module(module)


def in_fresh_process(function, *arguments):
    """Return the function's result, from a process in which nothing has been compiled or allocated yet."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
