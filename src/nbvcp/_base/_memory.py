"""Refusing a request that the machine, or the job's share of it, cannot hold."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_USABLE_SHARE = 0.9  # of the free memory; the rest is left for temporary arrays
_ROOT = Path("/")


class _CgroupFiles(NamedTuple):
    """Where one version of Linux's control groups reports on memory."""

    mount: str
    limit: str
    usage: str
    stat_prefix: str  # of the entries in `memory.stat`


# By the controller that `/proc/self/cgroup` names. Version 2 names none.
_CGROUP_FILES = {
    "": _CgroupFiles("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": _CgroupFiles("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def require_memory(n_bytes: float, what: str, advice: str) -> None:
    """Refuse an allocation that would not fit."""
    tightest = min(psutil.virtual_memory().available, *_left_in_cgroups(), _left_in_slurm_job())
    free = max(tightest, 0)
    if n_bytes > _USABLE_SHARE * free:
        raise MemoryError(f"{what} would take {n_bytes / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB are free. {advice}")


def _left_in_cgroups() -> Iterator[float]:
    """Yield the bytes left under each limit by which Docker, Kubernetes or SLURM bind this process."""
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        for controller in _CGROUP_FILES.keys() & controllers.split(","):
            files = _CGROUP_FILES[controller]
            # A job's limit is on a parent of its step's group, and a container sees its own group as the top one.
            for group in (Path(path), *Path(path).parents):
                yield _left_in_cgroup(_ROOT / files.mount / group.relative_to("/"), files)


def _left_in_cgroup(folder: Path, files: _CgroupFiles) -> float:
    limit = _read(folder / files.limit)
    if not limit.isdigit():  # "max", or no such file
        return math.inf
    usage = int(_read(folder / files.usage) or 0)
    sizes = dict(entry.split() for entry in _read(folder / "memory.stat").splitlines())
    # The usage includes cached files, which give way when memory is needed.
    file_cache = sum(int(sizes.get(f"{files.stat_prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
    return int(limit) - usage + file_cache


def _left_in_slurm_job() -> float:
    """Cover the clusters that enforce a job's memory by watching it, and not by a control group."""
    per_node = int(os.environ.get("SLURM_MEM_PER_NODE", 0))
    per_cpu = int(os.environ.get("SLURM_MEM_PER_CPU", 0))
    n_cpus = int(os.environ.get("SLURM_CPUS_ON_NODE", 0))
    mebibytes = per_node or per_cpu * n_cpus
    if not mebibytes:
        return math.inf
    return 2**20 * mebibytes - psutil.Process().memory_info().rss


def _read(path: Path) -> str:
    return path.read_text().strip() if os.access(path, os.R_OK) else ""
