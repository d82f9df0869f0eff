import os
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch

from sgpo_core import cores
from sgpo_core.engines.layout import Layout
from sgpo_core.engines.ray import rank
from sgpo_core.estimate.cluster import local_cpu
from sgpo_core.modeling import cpu
from support.ranks import engines_for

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
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=10_000, available=9000))
    assert (cores.usable_cores(), cores.available_memory()) == expected
    assert local_cpu().memory == {9000: 10_000, 600: 1000, 300: 700}[expected[1]]


@pytest.mark.parametrize(("device", "threads"), [("cpu", "3"), ("cuda", None)])
def test_ranks_share_the_cores_only_on_a_cpu(monkeypatch, device, threads):
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": "1"})
    monkeypatch.setattr(rank, "usable_cores", lambda: 6)
    rank.set_environment(Layout(device, ranks=2), rank.Place(0, 0, [], 2, "127.0.0.1", ""))
    assert os.environ.get("OMP_NUM_THREADS") == threads


def test_engines_in_this_process_keep_to_the_quota(tiny, tmp_path, monkeypatch, request):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(cpu, "usable_cores", lambda: 2)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(8)
    with engines_for(tiny(), tmp_path):
        assert torch.get_num_threads() == 2
