"""This process's connection to Ray, which all its worker groups share."""

import logging
import os
import secrets
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from sgpo_core.engines.ray.network import LOOPBACK, silence_at
from sgpo_core.engines.ray.node import ray_node
from sgpo_core.errors import InputError

_REFUSAL = "Cannot join the Ray cluster at"


class _Session:
    def __init__(self) -> None:
        self._lock, self._held = threading.Lock(), ExitStack()
        self._users, self._cluster = 0, ""

    @contextmanager
    def __call__(self, cluster: str | None) -> Iterator[None]:
        """To a named cluster, or else to a private one. A connection that the caller's program has made serves too."""
        import ray

        # Ray itself would go on trying for minutes.
        if cluster and cluster != "auto" and (cause := silence_at(cluster)):
            raise InputError(f"{_REFUSAL} {cluster}: {cause}. Start it with `ray start`, or unset resources.cluster.")
        with self._lock:
            if not ray.is_initialized():
                self._held.enter_context(connected(cluster) if cluster else _private())
                self._cluster = cluster or "its private Ray"
            elif cluster and self._cluster not in ("", cluster):
                raise InputError(f"This process cannot join {cluster} while another run in it uses {self._cluster}.")
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._cluster = ""
                    self._held.close()


ray_session = _Session()


@contextmanager
def connected(cluster: str, own_address: str | None = None) -> Iterator[None]:
    import ray
    from ray._private import ray_constants, worker

    on_sigterm = signal.getsignal(signal.SIGTERM)
    # Under `uv run` Ray would upload the working folder, store and all.
    constants: dict[str, Any] = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": False}
    constants |= {"ENABLE_RAY_CLUSTER": False} if own_address == LOOPBACK else {}
    try:
        # Ray would print its own account of a rank's death on standard output, beside ours.
        with patch.multiple(ray_constants, **constants), patch.object(worker, "listen_error_messages", lambda *_: None):
            ray.init(cluster, log_to_driver=False, logging_level=logging.ERROR, _node_ip_address=own_address)
    except (ConnectionError, RuntimeError) as error:
        advice = "sgpo must run on one of its nodes, with the cluster's versions of Ray and Python, and its token."
        raise InputError(f"{_REFUSAL} {cluster}. {advice} Ray says: {error.__cause__ or error}") from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def with_token(token: str) -> Iterator[None]:
    """Anyone who can reach Ray can run code through it, so even on loopback it gets a token of its own."""
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    def read_environment() -> None:
        Config.initialize("")
        AuthenticationTokenLoader.instance().reset_cache()

    own = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
    before = {name: os.environ[name] for name in own if name in os.environ}
    os.environ.update(own)
    read_environment()
    try:
        yield
    finally:
        for name in own:
            del os.environ[name]
        os.environ.update(before)
        read_environment()


@contextmanager
def _private() -> Iterator[None]:
    token = secrets.token_hex(32)
    with ray_node(token) as cluster, with_token(token), connected(cluster, LOOPBACK):
        yield
