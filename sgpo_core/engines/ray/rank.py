"""A rank's Ray actor, which runs calls on its own engines, one at a time and in the order that they were sent."""

import faulthandler
import gc
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sgpo_core.collector import postpone_full_collections
from sgpo_core.cores import usable_cores
from sgpo_core.engines.failures import RankFailed, explaining_memory
from sgpo_core.engines.host import require_host
from sgpo_core.engines.layout import Base, Layout, host_device_name
from sgpo_core.engines.ray.network import interface_of
from sgpo_core.errors import InputError, SgpoError

# torchrun describes its own world of one process a node, which is not the ranks'.
_LAUNCHER_VARIABLES = ("TORCHELASTIC_", "MASTER_", "GROUP_", "ROLE_", "LOCAL_WORLD_SIZE")


@dataclass(frozen=True)
class Place:
    """A rank among those of its side."""

    rank: int
    local_rank: int
    gpus: Sequence[str]
    """Of its side's ranks on its node. It sees them all, or NCCL and vLLM could not use the links between them."""
    neighbours: int
    """The ranks of either side on its node."""
    address: str
    """Where the other ranks reach it."""
    rendezvous: str

    @property
    def cores(self) -> int:
        """Its share of the node's."""
        return max(1, usable_cores() // self.neighbours)


class Rank:
    def __init__(self, number: int, log: Path, users_folders: Sequence[str]) -> None:
        self._number, self._log = number, log
        self._engines: Any = None
        self._saving: Future[None] | None = None
        # Ray puts these first, where a user's tokenizers.py would hide the library.
        sys.path.sort(key=users_folders.__contains__)
        postpone_full_collections()

    def gpu(self, layout: Layout) -> str:
        """What its host calls its GPU."""
        import ray

        if layout.cluster:
            return str(ray.get_gpu_ids()[0])
        return host_device_name(layout.gpus[self._number % len(layout.gpus)])

    def start(self, layout: Layout, base: Base, place: Place) -> None:
        with self._explaining():
            if not self._log.parent.is_dir():
                raise InputError(f"{place.address} does not see {self._log.parent}. Put the store on a shared disk.")
            with self._log.open("ab") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
            sys.stdout, sys.stderr = (open(fd, "w", 1, errors="backslashreplace", closefd=False) for fd in (1, 2))  # noqa: SIM115
            faulthandler.enable()
            print(f"Rank {self._number} is process {os.getpid()} on {place.address}.")
            set_environment(layout, place)
            if layout.spans_hosts:
                require_host(layout, place.address)
            import torch

            from sgpo_core.engines.local import LocalEngines

            if not layout.threads:
                torch.set_num_threads(place.cores)
            on_gpu = layout.device == "cuda"
            if on_gpu:
                torch.cuda.set_device(place.local_rank)
            world: dict[str, Any] = {"rank": place.rank, "world_size": len(layout.members)}
            torch.distributed.init_process_group("nccl" if on_gpu else "gloo", place.rendezvous, **world)
            self._engines = LocalEngines(layout, base, f"cuda:{place.local_rank}" if on_gpu else "cpu")
            # All this lives as long as the rank, and DeepSpeed collects garbage dozens of times as it starts.
            gc.freeze()

    def call(self, method: str, *arguments: Any) -> Any:
        with self._explaining():
            return getattr(self._engines, method)(*arguments)

    def save(self, *arguments: Any) -> None:
        self._saving = self.call("save", *arguments)

    def saved(self) -> bool:
        """To wait for the files here would hold up the next update."""
        if self._saving is None:
            raise SgpoError(f"Rank {self._number} died while it saved a state. The same command resumes the run.")
        with self._explaining():
            return self._saving.done() and self._saving.result() is None

    def ping(self) -> None: ...

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """As errors that the command can read without importing the engines."""
        try:
            with explaining_memory():
                yield
        except SgpoError as error:
            raise (InputError if isinstance(error, InputError) else SgpoError)(str(error)) from None
        except Exception as error:
            if isinstance(error, OSError) and error.errno:
                raise OSError(error.errno, error.strerror, error.filename) from None
            raise RankFailed(f"Rank {self._number} failed:\n{traceback.format_exc()}") from None


def set_environment(layout: Layout, place: Place) -> None:
    """Before torch is imported."""
    interface = interface_of(place.address)
    defaults = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface, "VLLM_HOST_IP": place.address}
    # After a broadcast to a dead sampler has timed out, NCCL's dump would end the learner.
    defaults["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"
    if layout.threads:
        os.environ["OMP_NUM_THREADS"] = layout.threads
    elif layout.device == "cuda":
        # Ray sets it to 1, and vLLM chooses the threads for its own work only without it.
        os.environ.pop("OMP_NUM_THREADS", None)
    else:
        os.environ["OMP_NUM_THREADS"] = str(place.cores)
    fixed = {
        "RANK": str(place.rank),
        "LOCAL_RANK": str(place.local_rank),
        "WORLD_SIZE": str(len(layout.members)),
        "CUDA_VISIBLE_DEVICES": ",".join(place.gpus),
        "DS_ACCELERATOR": layout.device,
        # The engine stays in the rank's process, where it can read the learner's tensors.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
    }
    for name in [name for name in os.environ if name.startswith(_LAUNCHER_VARIABLES)]:
        del os.environ[name]
    os.environ.update(defaults | dict(os.environ) | fixed)
