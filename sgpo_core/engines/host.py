"""What this host lacks for a layout. Each lack would otherwise show only after a download, or hours into a run."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import warnings
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

from sgpo_core.engines.layout import Layout
from sgpo_core.errors import InputError

_EXTRAS = {"vllm": "gpu", "deepspeed": "deepspeed", "peft": "lora"}
_SHARED_MEMORY = Path("/dev/shm")
# NCCL's makers advise a size of 1 GiB, and some of that may be in use.
_SHARED_BYTES = 2**29
_BUILD_TOOLS = "On Debian or Ubuntu, run: apt-get install build-essential"


def host_faults(layout: Layout) -> list[str]:
    """Each with its remedy."""
    return [*_package_faults(layout), *_driver_faults(layout), *_compiler_faults(layout), *_memory_faults(layout)]


def require_host(layout: Layout, node: str = "") -> None:
    """`node` is this host's name, where a run has several."""
    if faults := host_faults(layout):
        raise InputError("\n".join(f"On {node}: {fault}" if node else fault for fault in faults))


def installed(package: str) -> bool:
    return find_spec(package) is not None


def require(package: str, wanted_by: str) -> None:
    if not installed(package):
        raise InputError(_not_installed(package, wanted_by))


def _not_installed(package: str, wanted_by: str) -> str:
    remedy = f"In the sgpo checkout, run: pip install '.[{_EXTRAS[package]}]'"
    return f"{wanted_by} needs {package}, which is not installed. {remedy}"


def _package_faults(layout: Layout) -> Iterator[str]:
    if layout.sampler == "vllm" and not installed("vllm"):
        yield _not_installed("vllm", 'resources.sampler="vllm"')
    if layout.learner == "deepspeed" and not installed("deepspeed"):
        learners = layout.ranks - layout.samplers
        wanted_by = f"Training on {learners} devices" if learners > 1 else 'resources.learner="deepspeed"'
        yield _not_installed("deepspeed", wanted_by)


def _driver_faults(layout: Layout) -> Iterator[str]:
    """torch counts the devices even where the driver is too old to run anything on them."""
    if layout.device != "cuda":
        return
    import torch

    with warnings.catch_warnings(record=True) as causes:
        warnings.simplefilter("always")
        usable = torch.cuda.is_available()
    if not usable:
        yield (
            f"torch cannot use the GPUs. It is built for CUDA {torch.version.cuda}. CUDA 13 needs NVIDIA's driver 580 "
            "or newer, and nvidia-smi shows yours. Update the driver, install torch and vLLM for your CUDA, or set "
            "resources.gpus=0." + "".join(f" torch says: {cause.message}" for cause in causes)
        )


def _compiler_faults(layout: Layout) -> Iterator[str]:
    """Both vLLM and torch run Triton's kernels on a GPU, and Triton builds a Python module to launch them."""
    on_gpu, compiles = layout.device == "cuda", layout.memory.compile
    c, cpp = _compiler("CC", ["gcc", "clang"]), _compiler("CXX", ["g++", "clang++"])
    if on_gpu and not c:
        yield f"Triton needs a C compiler to run on a GPU. Install gcc, or name one in CC. {_BUILD_TOOLS}"
    if compiles and not cpp:
        yield f"resources.compile needs a C++ compiler. Install g++, or name one in CXX. {_BUILD_TOOLS}"
    if (on_gpu or compiles) and not _has_python_headers(c or cpp):
        yield (
            f"{'Triton' if on_gpu else 'resources.compile'} needs Python.h and the C library's headers, and cannot "
            f"find them. {_BUILD_TOOLS} python{sys.version_info.major}.{sys.version_info.minor}-dev"
        )


def _compiler(variable: str, usual: Sequence[str]) -> str | None:
    return next(filter(None, map(shutil.which, shlex.split(os.environ.get(variable, ""))[:1] or usual)), None)


def _has_python_headers(compiler: str | None) -> bool:
    """Only a compiler knows all the folders that it searches, and what Python.h includes in turn."""
    folder = Path(sysconfig.get_path("include", "posix_prefix"))
    if compiler is None:
        return (folder / "Python.h").is_file()
    trial = [compiler, "-E", "-x", "c", f"-I{folder}", "-"]
    return subprocess.run(trial, input=b"#include <Python.h>\n", capture_output=True).returncode == 0


def _memory_faults(layout: Layout) -> Iterator[str]:
    if layout.device != "cuda" or layout.ranks == 1 or os.environ.get("NCCL_SHM_DISABLE") == "1":
        return
    if (free := shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else 0) < _SHARED_BYTES:
        yield (
            f"NCCL needs {_SHARED_BYTES >> 20} MiB of shared memory, and {_SHARED_MEMORY} has {free >> 20} MiB free. "
            "Start the container with --ipc=host or --shm-size=16g, or mount an emptyDir with medium: Memory there. "
            "If you can do neither, set NCCL_SHM_DISABLE=1, which is slower between GPUs that have no NVLink."
        )
