"""The cores and memory that this process may use, which in a container or under a scheduler are not the host's."""

import os
from collections.abc import Iterator
from math import ceil
from pathlib import Path
from typing import NamedTuple

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_cgroups("", "cpu.max"), *_cgroups("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([cores, *(ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit())])


class Memory(NamedTuple):
    total: int
    available: int
    """The bytes that can be taken without swapping or being killed."""


def usable_memory() -> Memory:
    import psutil  # Only here, since the engines run without it.

    total, available = psutil.virtual_memory().total, psutil.virtual_memory().available
    for controller, files, cache in (
        ("", ("memory.max", "memory.current"), "inactive_file"),
        ("memory", ("memory.limit_in_bytes", "memory.usage_in_bytes"), "total_inactive_file"),
    ):
        for limit, used, *stat in _cgroups(controller, *files, "memory.stat"):
            if limit.isdigit():
                # Use includes cached files, which the kernel drops before it kills.
                cached = dict(zip(stat[::2], stat[1::2], strict=True)).get(cache, 0)
                total, available = min(total, int(limit)), min(available, int(limit) - int(used) + int(cached))
    return Memory(total, max(0, available))


def available_memory() -> int:
    return usable_memory().available


def _cgroups(controller: str, *files: str) -> Iterator[list[str]]:
    """The words in these files, for our cgroup and each above it. Version 2 has the controller ""."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for folder in (_MOUNT / controller / level for level in (own, *own.parents)):
                if all((folder / name).exists() for name in files):
                    yield [word for name in files for word in (folder / name).read_text().split()]
