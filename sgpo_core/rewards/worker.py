"""The program of a grading process: one JSON line in, one JSON line out."""

import json
import os
import resource
import sys
from collections.abc import Callable
from typing import Any

import psutil

from sgpo_core.lifetime import die_with_descendants, leave_signals_to_parent
from sgpo_core.rewards.user_function import UserFunction

MAX_MESSAGE = 2000


def main(parent: int) -> None:
    leave_signals_to_parent()
    die_with_descendants(parent)
    # The protocol moves to private descriptors, out of the way of whatever a verifier prints or reads.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    setup = json.loads(requests.readline())
    try:
        judge = _load(setup)
    except BaseException as error:
        print(json.dumps({"error": _describe(error)}), file=replies)
        return
    _cap_memory(setup["memory_mb"])
    print("{}", file=replies)

    for line in requests:
        try:
            reply: dict[str, object] = {"right": judge(*json.loads(line))}
        except BaseException as error:
            reply = {"error": _describe(error)}
        print(json.dumps(reply), file=replies)


def _load(setup: dict[str, Any]) -> Callable[..., bool]:
    if setup["function"] is None:
        from sgpo_core.rewards.math import algebra

        return algebra.load()
    function = UserFunction(**setup["function"])
    if function.digest() != setup["digest"]:
        raise RuntimeError("its source changed during the run")
    return function.load()


def _cap_memory(megabytes: int) -> None:
    if sys.platform == "linux":
        # Unlike the address-space limit, this one leaves out libraries and merely reserved ranges.
        limit = psutil.Process().memory_info().data + megabytes * 2**20
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (limit if hard < 0 else min(limit, hard), hard))


def _describe(error: BaseException) -> str:
    message = str(error) or ("over reward.memory_mb" if isinstance(error, MemoryError) else "no message")
    return f"{type(error).__name__}: {message}"[:MAX_MESSAGE]


if __name__ == "__main__":
    main(int(sys.argv[1]))
