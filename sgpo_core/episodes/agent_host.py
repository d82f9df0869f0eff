"""The process that has loaded a user's agent, and forks for each episode.

So an agent may set globals, start programs, crash or hang, and no other episode notices.
"""

import asyncio
import gc
import inspect
import json
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from math import isfinite
from typing import Any

import psutil  # noqa: F401  Each fork would import it for itself.

from sgpo_core.lifetime import die_with_descendants, leave_signals_to_parent, let_children_take_signals
from sgpo_core.plugins import UserFunction
from sgpo_core.rewards.users_function import describe


def main(parent: int, descriptor: int) -> None:
    leave_signals_to_parent()
    die_with_descendants(parent)
    let_children_take_signals()
    control = socket.socket(fileno=descriptor)
    control.set_inheritable(False)
    try:
        agent = UserFunction(**json.loads(control.makefile().readline())).load()
        inspect.signature(agent).bind("base_url", "api_key", "row")
        _warm_up()
    except BaseException as error:
        control.sendall(_line({"error": describe(error)}))
        return
    # The collector would write to every object, and each fork would then copy them all.
    gc.freeze()
    control.sendall(_line({}))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    host = os.getpid()
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as episode:
            if not os.fork():
                control.close()
                _play(agent, episode, host)


def _warm_up() -> None:
    """The openai package loads most of itself at the first call, which takes far longer than a fork."""
    if openai := sys.modules.get("openai"):
        _ = openai.OpenAI(api_key="none").chat.completions


def _play(agent: Callable[..., Any], episode: socket.socket, host: int) -> None:
    """The socket closes once all that the agent started has ended."""
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        episode.set_inheritable(False)
        die_with_descendants(host)
        # Unlike Python's own, these would draw the same numbers in every fork.
        for generator in filter(None, map(sys.modules.get, ("numpy.random", "torch.random"))):
            generator.seed()
        episode.sendall(_line({"supervisor": os.getppid()}))
        episode.sendall(_line(_result(agent, json.loads(episode.makefile().readline()))))
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(0)


def _result(agent: Callable[..., Any], arguments: list[Any]) -> dict[str, Any]:
    try:
        result = agent(*arguments)
        result = asyncio.run(result) if inspect.iscoroutine(result) else result
        if isinstance(result, str):
            return {"answer": result}
        if not (hasattr(result, "__float__") and isfinite(result)):
            return {"error": f"it must return its answer as text or its reward as a finite number, not {result!r:.200}"}
        return {"reward": float(result)}
    except BaseException as error:
        return {"error": describe(error)}


def _line(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
