"""A rank's process on this host."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Protocol

from sgpo_core.cluster.hardware import host_device_name
from sgpo_core.cluster.network import LOOPBACK, interface_of
from sgpo_core.cores import usable_cores

# torchrun describes its own world of one process a node, which is not the ranks'.
_LAUNCHER_VARIABLES = ("TORCHELASTIC_", "MASTER_", "GROUP_", "ROLE_", "LOCAL_WORLD_SIZE")


@dataclass(frozen=True)
class Launch:
    rank: int
    ranks: int
    local_rank: int
    gpus: Sequence[int]
    """Of its group, on its node."""
    device: str
    neighbours: int
    """The ranks on its node, which share the cores."""
    log: Path


class Process(Protocol):
    def poll(self) -> int | None: ...

    def wait(self) -> int: ...

    def kill(self) -> None: ...


class LocalProcess:
    def __init__(self, launch: Launch, connection: Connection, address: str = LOOPBACK) -> None:
        """Hands the connection over. Other ranks reach this one at `address`."""
        with connection, launch.log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "sgpo_core.cluster.rank", str(connection.fileno()), str(os.getpid())],
                env=_environment(launch, address),
                pass_fds=[connection.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def poll(self) -> int | None:
        return self._process.poll()

    def wait(self) -> int:
        return self._process.wait()

    def kill(self) -> None:
        self._process.kill()
        # Its helpers get SIGTERM, which lets Python's resource tracker free shared memory before it exits.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGTERM)


def _environment(launch: Launch, address: str) -> dict[str, str]:
    interface = interface_of(address)
    defaults = {
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": interface,
        "VLLM_HOST_IP": address,
    }
    if launch.device != "cuda":  # On CUDA, vLLM chooses its own threads unless this is set.
        defaults["OMP_NUM_THREADS"] = str(max(1, usable_cores() // launch.neighbours))
    fixed = {
        "RANK": str(launch.rank),
        "LOCAL_RANK": str(launch.local_rank),
        "WORLD_SIZE": str(launch.ranks),
        "CUDA_VISIBLE_DEVICES": ",".join(map(host_device_name, launch.gpus)),
        "DS_ACCELERATOR": launch.device,
        # The engine stays in the rank's process, where it can read the learner's tensors.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
    }
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCHER_VARIABLES)}
    return defaults | inherited | fixed
