"""Forks, threads, Ctrl-C, terminals and the limits of a job."""

import io
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from helpers import NOISE_ALONE, VARIANTS, assert_same_results
from threadpoolctl import threadpool_info

import nbvcp as nv
from nbvcp._analysis._layers import OUTPUTS
from nbvcp._base import _memory
from nbvcp._base import _messages as messages
from nbvcp._counts import serial_blas


def without_jax(adata):
    nv.pp.normalize(adata)
    nv.tl.markers(adata, "true_group")
    return nv.get.markers(adata)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_refuses_to_fit_but_normalises_and_tests(fits):
    adata = fits("default")
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("fork")) as pool:
        with pytest.raises(RuntimeError, match="spawn"):
            pool.submit(nv.tl.nbvcp, adata).result(60)
        assert pool.submit(without_jax, adata).result(60).equals(without_jax(adata))


FRESH_PROCESS = """
import os, signal, sys, time
from concurrent.futures import ThreadPoolExecutor
import nbvcp as nv

class Interrupter:
    def find_spec(self, name, *_):
        if name == "numpyro.distributions.discrete":
            sys.meta_path.remove(self)
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.2)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupter())
adata = nv.datasets.simulate(200, 150, n_groups=2, rng=2)
try:
    nv.tl.nbvcp(adata)
except KeyboardInterrupt:
    print("interrupted")

def capture(variable):
    return nv.tl.nbvcp(adata, variable_capture=variable, outputs=(), copy=True).var["nbvcp_r"].tolist()

with ThreadPoolExecutor(4) as pool:
    print(list(pool.map(capture, [True, False] * 2)) == list(map(capture, [True, False] * 2)))
"""


def test_ctrl_c_while_loading_and_compiling_in_threads_spoil_no_fit():
    done = subprocess.run([sys.executable, "-c", FRESH_PROCESS], capture_output=True, text=True, check=False)
    assert done.stdout.split() == ["interrupted", "True"], done.stderr


def blas_threads():
    return {
        library["filepath"]: library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"
    }


@NOISE_ALONE
def test_different_models_in_threads_give_the_serial_results_and_restore_blas(fits):
    names = ["default", "own_p", "groups", "factors"]
    serial = [fits(name) for name in names]

    def refit(name, adata):
        return nv.tl.nbvcp(adata, outputs=OUTPUTS, **VARIANTS[name], copy=True)

    before = blas_threads()
    with ThreadPoolExecutor(4) as pool:
        for found, expected in zip(pool.map(refit, names, serial), serial, strict=True):
            assert_same_results(found, expected, rtol=0)
    assert blas_threads() == before


def test_blas_is_restored_when_the_first_thread_to_enter_is_not_the_last_to_leave():
    before = blas_threads()
    entered = [ExitStack(), ExitStack()]
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        first.submit(entered[0].enter_context, serial_blas()).result()
        second.submit(entered[1].enter_context, serial_blas()).result()
        first.submit(entered[0].close).result()
        assert set(second.submit(blas_threads).result().values()) == {1}
        second.submit(entered[1].close).result()
        assert blas_threads() == before


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_in_a_terminal_only_and_leaves_other_lines_whole(monkeypatch, scanpy_settings, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(messages, "_QUIET_SECONDS", 0)
    scanpy_settings(logfile=screen, verbosity=2)
    with messages.progress() as bar:
        bar.update()
        messages.info("during")
    messages.info("after")
    assert ("step" in screen.getvalue()) == terminal
    assert [line.split("\r")[-1] for line in screen.getvalue().split("\n")] == ["during", "after", ""]


SLURM_STEP = {
    "proc/self/cgroup": "0::/job/step",
    "sys/fs/cgroup/job/step/memory.max": "max",
    "sys/fs/cgroup/job/memory.max": "900000000",
    "sys/fs/cgroup/job/memory.current": "800000000",
    "sys/fs/cgroup/job/memory.stat": "anon 600000000\ninactive_file 150000000\nactive_file 50000000",
}
OLD_DOCKER = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n0::/",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "900000000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "800000000",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200000000",
}


@pytest.mark.parametrize("files", [SLURM_STEP, OLD_DOCKER], ids=["version 2", "version 1"])
def test_the_memory_guard_respects_control_groups(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(_memory, "_ROOT", tmp_path)
    _memory.require_memory(2e8, "This", "")
    with pytest.raises(MemoryError, match=r"but 0\.3 GB are free"):
        _memory.require_memory(4e8, "This", "")


def test_the_memory_guard_respects_a_slurm_request(small, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "10")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "2")
    with pytest.raises(MemoryError, match="Dense output"):
        nv.tl.nbvcp(small, outputs="denoised")
    assert not np.any(small.obs.columns.str.startswith("nbvcp"))
