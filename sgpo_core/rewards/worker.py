"""The program of a grading process: one JSON line in, one JSON line out."""

import json
import os
import resource
import sys
import time
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

import psutil

from sgpo_core.lifetime import die_with_descendants, leave_signals_to_parent, let_children_take_signals
from sgpo_core.plugins import UserFunction
from sgpo_core.plugins.opened import OpenedFiles
from sgpo_core.rewards.grade import Attempt, Dialogue, Origin
from sgpo_core.rewards.signatures import Signature
from sgpo_core.rewards.users_function import Reply, UsersFunction, describe

Answering = Callable[[list[Any]], list[list[Reply]]]


def main(parent: int) -> None:
    leave_signals_to_parent()
    die_with_descendants(parent)
    let_children_take_signals()
    # The protocol moves to private descriptors, out of the way of whatever a verifier prints or reads.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    setup = json.loads(requests.readline())
    opened = OpenedFiles(setup["function"]["files"]) if setup["function"] else None
    try:
        score, traits = _load(setup)
    except BaseException as error:
        print(json.dumps({"error": describe(error)}), file=replies)
        return
    _cap_memory(setup["memory_mb"])
    print(json.dumps(traits | {"opened": opened.new() if opened else []}), file=replies)

    for line in requests:
        try:
            reply: dict[str, object] = {"calls": score(json.loads(line))}
        except BaseException as error:
            reply = {"error": describe(error)}
        print(json.dumps(reply | {"opened": opened.new() if opened else []}), file=replies)


def _load(setup: dict[str, Any]) -> tuple[Answering, dict[str, Any]]:
    if setup["function"] is None:
        compare = resolve_name(setup["built_in"])()
        return lambda calls: [[{"score": float(compare(*each))} for each in call] for call in calls], {}
    found, started = UserFunction(**setup["function"]), time.time_ns()
    signature = Signature(found.name, found.load(), setup["is_verifier"])
    function = UsersFunction(signature, setup["seconds"], setup["chat"])
    before = set(sys.modules)

    def score(calls: list[Any]) -> list[list[Reply]]:
        replies = function.score([[_attempt(each) for each in call] for call in calls])
        if len(sys.modules) != len(before):
            found.require_known(new := sys.modules.keys() - before, started)
            before.update(new)
        return replies

    return score, {"is_async": function.is_async, "by_name": signature.convention != "positional"}


def _attempt(fields: dict[str, Any]) -> Attempt:
    fields["origin"] = Origin(**fields["origin"])
    fields["dialogue"] = fields["dialogue"] and Dialogue(**fields["dialogue"])
    return Attempt(**fields)


def _cap_memory(megabytes: int) -> None:
    if sys.platform == "linux":
        # Unlike the address-space limit, this one leaves out libraries and merely reserved ranges.
        limit = psutil.Process().memory_info().data + megabytes * 2**20
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (limit if hard < 0 else min(limit, hard), hard))


if __name__ == "__main__":
    main(int(sys.argv[1]))
