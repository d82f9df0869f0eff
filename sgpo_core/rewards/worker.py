"""The program of a grading process: one JSON line in, one JSON line out."""

import inspect
import json
import os
import resource
import sys
from collections.abc import Callable
from typing import Any

import psutil

from sgpo_core.lifetime import die_with_descendants, leave_signals_to_parent, let_children_take_signals
from sgpo_core.plugins import UserFunction

MAX_MESSAGE = 2000


def main(parent: int) -> None:
    leave_signals_to_parent()
    die_with_descendants(parent)
    let_children_take_signals()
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
    name, function = setup["function"]["name"], UserFunction(**setup["function"]).load()
    signature = inspect.signature(function)
    count = next((count for count in (3, 2) if _takes(signature, count)), None)
    if count is None:
        raise TypeError(f"{name}{signature} must take (completion, gold) or (completion, gold, columns)")

    def judge(completion: str, gold: str, columns: str) -> bool:
        result = function(*(completion, gold, json.loads(columns))[:count])
        # A forgotten `return` or a partial score must not pass for a verdict.
        if result not in (True, False):
            raise TypeError(f"{name} must return True or False (or 1 or 0), not {result!r}")
        return bool(result)

    return judge


def _takes(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True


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
