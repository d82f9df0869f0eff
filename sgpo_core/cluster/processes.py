"""A rank's process on this host."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from sgpo_core.cluster.failures import MEMORY_ADVICE
from sgpo_core.cluster.hardware import host_device_name
from sgpo_core.cluster.layout import Layout
from sgpo_core.cluster.network import interface_of
from sgpo_core.cores import usable_cores
from sgpo_core.errors import SgpoError

# torchrun describes its own world of one process a node, which is not the ranks'.
_LAUNCHER_VARIABLES = ("TORCHELASTIC_", "MASTER_", "GROUP_", "ROLE_", "LOCAL_WORLD_SIZE")


class RankProcess(NamedTuple):
    ended: Future[SgpoError]
    """Says how it ended."""
    kill: Callable[[], None]


def start_rank(layout: Layout, rank: int, log: Path, connection: Connection, address: str) -> RankProcess:
    """Hands the connection over. Other ranks reach this one at `address`."""
    with connection, log.open("ab") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "sgpo_core.cluster.rank", str(connection.fileno()), str(os.getpid())],
            env=_environment(layout, rank, address),
            pass_fds=[connection.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    ended: Future[SgpoError] = Future()
    threading.Thread(target=lambda: ended.set_result(_await_end(process, rank, log)), daemon=True).start()
    return RankProcess(ended, process.kill)


def _await_end(process: subprocess.Popen[bytes], rank: int, log: Path) -> SgpoError:
    code, tail = process.wait(), ""
    # Its helpers get SIGTERM, which lets Python's resource tracker free shared memory before it exits.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGTERM)
    names = {-each.value: each.name for each in signal.Signals}
    how = f"was killed by {names[code]}" if code in names else f"exited with status {code}"
    if code == -signal.SIGKILL:
        how += f". If the host ran out of memory: {MEMORY_ADVICE.rstrip('.')}"
    with suppress(OSError):
        tail = log.read_bytes()[-3000:].decode(errors="replace")
    return SgpoError(f"Rank {rank} {how}.\nThe end of {log}:\n{tail}")


def _environment(layout: Layout, rank: int, address: str) -> dict[str, str]:
    interface, per_node = interface_of(address), layout.ranks_per_node
    beside = [other for other in layout.members if other // per_node == rank // per_node]
    gpus = [layout.gpus[other % per_node] for other in beside if layout.gpus]
    defaults = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface, "VLLM_HOST_IP": address}
    if layout.device != "cuda":  # On CUDA, vLLM chooses its own threads unless this is set.
        defaults["OMP_NUM_THREADS"] = str(max(1, usable_cores() // per_node))
    fixed = {
        "RANK": str(layout.members.index(rank)),
        "LOCAL_RANK": str(beside.index(rank)),
        "WORLD_SIZE": str(len(layout.members)),
        "CUDA_VISIBLE_DEVICES": ",".join(map(host_device_name, gpus)),
        "DS_ACCELERATOR": layout.device,
        # The engine stays in the rank's process, where it can read the learner's tensors.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
    }
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCHER_VARIABLES)}
    return defaults | inherited | fixed
