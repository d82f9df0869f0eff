"""A node of sgpo's private Ray. It runs under a process that removes all of it when the command ends or is killed."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from sgpo_core.engines.ray.network import LOOPBACK
from sgpo_core.errors import SgpoError
from sgpo_core.lifetime import die_with_descendants

NUMBER_LABEL = "sgpo-node"
# Only calls and their results pass through it. Weights do not.
_OBJECT_STORE_BYTES = 2**30


@contextmanager
def ray_node(token: str, address: str = LOOPBACK, head: str = "", number: int = 0) -> Iterator[str]:
    """Listens at `address`, and joins `head` or else becomes one. Yields the cluster's address."""
    own = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token, "RAY_USAGE_STATS_ENABLED": "0"}
    # sgpo reserves this host's GPUs itself, and leaves it to the kernel to judge its memory.
    own |= {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1", "RAY_memory_monitor_refresh_ms": "0"}
    # Without this, Ray replaces loopback with the host's outward address.
    own["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = str(int(address != LOOPBACK))
    command = [sys.executable, "-P", "-m", __name__, str(os.getpid()), address, head, str(number)]
    # The node ends with the thread that started it, and the caller's may be a short one.
    with tempfile.TemporaryFile() as log, ThreadPoolExecutor(1, "ray") as thread:
        pipes: dict[str, Any] = {"text": True, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        start = partial(subprocess.Popen, command, env=os.environ | own, start_new_session=True, **pipes)
        with thread.submit(start).result() as process:
            assert process.stdout is not None
            if not (found := process.stdout.readline().strip()):
                log.seek(0)
                raise SgpoError(f"Ray did not start:\n{log.read()[-3000:].decode(errors='replace')}")
            yield found


def _serve(parent: int, address: str, head: str, number: str) -> None:
    # Slurm signals every process of a job, but the command needs its ranks while it saves. All of Ray inherits this.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
    # Not TMPDIR, which may be too long for the paths of Ray's sockets.
    folder = tempfile.mkdtemp(prefix="sgpo-ray-", dir="/tmp")
    die_with_descendants(parent, afterwards=partial(shutil.rmtree, folder, ignore_errors=True))
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class BareNode(Node):  # type: ignore[misc]
        def start_api_server(self, **_: object) -> None:
            """Even with the dashboard and usage statistics off, it would ask the clouds' metadata services."""

    parameters = RayParams(
        node_ip_address=address,
        gcs_address=head or None,
        labels={NUMBER_LABEL: number},
        num_cpus=0,
        num_gpus=0,
        object_store_memory=_OBJECT_STORE_BYTES,
        temp_dir=folder,
        no_monitor=True,
        include_log_monitor=False,
    )
    node = BareNode(parameters, head=not head, shutdown_at_exit=False, spawn_reaper=False)
    print(node.gcs_address, file=answer, flush=True)
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    _serve(int(sys.argv[1]), *sys.argv[2:])
