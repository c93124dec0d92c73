"""Refusing a request that the machine, or the job's share of it, cannot hold."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_USABLE_SHARE = 0.9  # of the free memory; the rest is left for temporary arrays
_ROOT = Path("/")
# For each version of Linux's control groups: the folder, the limit, the usage, and the prefix in `memory.stat`.
_CGROUP_FILES = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def require_memory(n_bytes: float, what: str, advice: str) -> None:
    """Refuse an allocation that would not fit."""
    free = max(min(psutil.virtual_memory().available, *_left_in_cgroups(), _left_in_slurm_job()), 0)
    if n_bytes > _USABLE_SHARE * free:
        raise MemoryError(f"{what} would take {n_bytes / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB are free. {advice}")


def _left_in_cgroups() -> Iterator[int]:
    """Yield what is left under each limit by which Docker, Kubernetes or SLURM bind this process."""
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        for version in _CGROUP_FILES.keys() & controllers.split(","):
            mount, limit_file, usage_file, prefix = _CGROUP_FILES[version]
            # A job's limit is on a parent of its step's group, and a container sees its own group as the top one.
            for group in (Path(path), *Path(path).parents):
                folder = _ROOT / mount / group.relative_to("/")
                if (limit := _read(folder / limit_file)).isdigit():
                    sizes = dict(entry.split() for entry in _read(folder / "memory.stat").splitlines())
                    file_cache = sum(int(sizes.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                    yield int(limit) - int(_read(folder / usage_file) or 0) + file_cache  # the cache gives way


def _left_in_slurm_job() -> float:
    """Cover the clusters that enforce a job's memory by watching it, and not by a control group."""
    per_node, per_cpu, cpus = (
        int(os.environ.get(f"SLURM_{name}", 0)) for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    return 2**20 * (per_node or per_cpu * cpus or float("inf")) - psutil.Process().memory_info().rss


def _read(path: Path) -> str:
    return path.read_text().strip() if os.access(path, os.R_OK) else ""
