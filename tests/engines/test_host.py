"""What a host lacks for GPUs, with stand-ins for the GPUs alone."""

import shutil
import sysconfig
import warnings
from dataclasses import replace

import pytest
import torch

from sgpo_core.config.resources import ResourceSettings
from sgpo_core.engines import host
from sgpo_core.engines.group import WorkerGroup
from sgpo_core.engines.hardware import LOCK_STEP
from sgpo_core.engines.host import host_faults
from sgpo_core.engines.layout import Layout
from sgpo_core.errors import InputError
from sgpo_core.training.options import MemoryOptions
from support.runs import run

COMPILING = MemoryOptions(compile=True)
EIGHT = Layout("cuda", tuple(range(8)), 8, sampler="vllm", learner="deepspeed", memory=COMPILING)
ONE = Layout("cuda", (0,))

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


@pytest.fixture(autouse=True)
def equipped(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(host, "find_spec", lambda name: True)
    monkeypatch.setattr(host, "_SHARED_MEMORY", tmp_path)
    for name in ("CC", "CXX", "CPATH", "C_INCLUDE_PATH", "NCCL_SHM_DISABLE"):
        monkeypatch.delenv(name, raising=False)


def without_compilers(monkeypatch):
    monkeypatch.setenv("PATH", "")


def without_headers(monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: "/no-such-folder")


def with_an_old_driver(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn("found version 12040", stacklevel=1))


def without_packages(monkeypatch):
    monkeypatch.setattr(host, "find_spec", lambda name: None)


def with_dockers_shared_memory(monkeypatch):
    usage = shutil.disk_usage
    small = usage(".")._replace(free=2**26)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: small if path == host._SHARED_MEMORY else usage(path))


LACKS = {
    without_compilers: ["needs a C compiler", "needs a C++ compiler"],
    without_headers: ["apt-get install build-essential python3."],
    with_an_old_driver: ["driver 580 or newer"],
    without_packages: ["needs vllm, which is not installed", "Training on 8 devices needs deepspeed"],
    with_dockers_shared_memory: ["has 64 MiB free. Start the container with --ipc=host"],
}


@pytest.mark.parametrize("lack", LACKS)
def test_each_lack_is_named_with_its_remedy_and_stops_no_run_on_the_cpu(monkeypatch, lack):
    assert host_faults(EIGHT) == []
    lack(monkeypatch)
    assert all(words in fault for words, fault in zip(LACKS[lack], host_faults(EIGHT), strict=True))
    assert host_faults(Layout()) == []


def test_all_lacks_come_in_one_error(monkeypatch):
    for lack in LACKS:
        lack(monkeypatch)
    with pytest.raises(InputError) as refusal:
        WorkerGroup(ResourceSettings(sampler="vllm"), print, LOCK_STEP).choose()
    assert all(words in str(refusal.value) for named in LACKS.values() for words in named)
    assert "found version 12040" in str(refusal.value)


def test_a_run_is_refused_before_it_samples(recipe, tmp_path, monkeypatch):
    without_headers(monkeypatch)
    with pytest.raises(InputError, match=r"Triton needs Python\.h"):
        run(recipe, tmp_path / "store", "resources.gpus=1")


def test_one_gpu_needs_no_shared_memory_and_only_a_c_compiler(monkeypatch):
    monkeypatch.setenv("CC", shutil.which("gcc"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    with_dockers_shared_memory(monkeypatch)
    assert host_faults(ONE) == []
    assert ["C++" in fault for fault in host_faults(Layout(memory=COMPILING))] == [True]
    monkeypatch.setenv("NCCL_SHM_DISABLE", "1")
    assert host_faults(replace(EIGHT, memory=MemoryOptions())) == []


def test_headers_count_where_the_compiler_finds_them_whole(monkeypatch, tmp_path):
    folder = sysconfig.get_path("include")
    without_headers(monkeypatch)
    monkeypatch.setenv("CPATH", folder)
    assert host_faults(ONE) == []
    (tmp_path / "Python.h").write_text("#include <a-header-that-is-missing.h>")
    monkeypatch.setenv("CPATH", str(tmp_path))
    assert ["headers" in fault for fault in host_faults(ONE)] == [True]
