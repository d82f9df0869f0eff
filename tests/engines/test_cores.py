import os
from types import SimpleNamespace

import psutil
import pytest

from sgpo_core import cores

V1, V2 = "4:memory:/job/step\n2:cpu,cpuacct:/job/step\n0::/\n", "0::/job/step\n"


def v1(folder, limit, quota):
    memory = {"limit_in_bytes": limit, "usage_in_bytes": 500, "stat": "inactive_file 1\ntotal_inactive_file 100"}
    cpu = {f"cpu/{folder}/cpu.cfs_quota_us": quota, f"cpu/{folder}/cpu.cfs_period_us": 100}
    return cpu | {f"memory/{folder}/memory.{name}": text for name, text in memory.items()}


def v2(folder, limit, quota):
    files = {"memory.max": limit, "memory.current": 500, "memory.stat": "anon 400\ninactive_file 100"}
    return {f"./{folder}/{name}": text for name, text in (files | {"cpu.max": f"{quota} 100"}).items()}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        pytest.param(None, {}, (64, 9000), id="no cgroups"),
        pytest.param(V1, v1("job/step", 2**63, -1), (64, 9000), id="v1 without limits"),
        pytest.param(V2, v2("job/step", "max", "max"), (64, 9000), id="v2 without limits"),
        pytest.param(V1, v1("job/step", 1000, 250), (3, 600), id="v1"),
        pytest.param(V2, v2("job/step", 1000, 250), (3, 600), id="v2"),
        pytest.param(V1, v1("", 1000, 50), (1, 600), id="a container sees its own cgroup as the root"),
        pytest.param(V2, v2("job/step", 5000, "max") | v2("job", 700, 800), (8, 300), id="the job's limit binds"),
        pytest.param(V2, v2("job/step", 20_000, 10_000), (64, 9000), id="the host has less"),
    ],
)
def test_cores_and_memory_are_the_containers(tmp_path, monkeypatch, membership, files, expected):
    for name, text in (files | ({"cgroup": membership.strip()} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cores, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(cores, "_MOUNT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=9000))
    assert (cores.usable_cores(), cores.available_memory()) == expected
