import os
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch

from sgpo_core import cores
from sgpo_core.engines import local
from sgpo_core.engines.layout import Layout
from sgpo_core.engines.ray import rank
from sgpo_core.modeling import cpu
from sgpo_core.training.options import UpdateOptions
from sgpo_core.training.torch_backend import TorchBackend
from support.plain import awkward_groups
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
    assert cores.usable_memory().total == {9000: 10_000, 600: 1000, 300: 700}[expected[1]]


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


def test_the_optimizer_gets_back_the_threads_that_vllm_takes(tiny, tmp_path, monkeypatch, request):
    seen = []
    monkeypatch.setattr(TorchBackend, "step", lambda *_: seen.append(torch.get_num_threads()) or 0.0)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    with engines_for(tiny(), tmp_path) as engines:
        torch.set_num_threads(1)
        engines.start_training(UpdateOptions(1e-3, 32), None, 0)
        engines.update(awkward_groups(), 1)
        assert (seen, torch.get_num_threads()) == ([2], 1)


def test_a_gpus_peak_is_kept_when_an_engine_gives_its_memory_back(tiny, tmp_path, monkeypatch):
    used = [30]
    monkeypatch.setattr(local, "high_water_mark", lambda device: used[-1])
    monkeypatch.setattr(TorchBackend, "step", lambda *_: used.append(70) or 0.0)
    with engines_for(tiny(), tmp_path) as engines:
        engines.start_training(UpdateOptions(1e-3, 32), None, 0)
        engines.update(awkward_groups(), 1)
        used.append(40)
        assert engines.peak_memory() == 70
