"""Loads a program, and answers its tests' calls. The tests themselves are in another sandbox."""

from __future__ import annotations
import __future__

import builtins
import json
import operator
import os
import sys

from sgpo_core.rewards.code.inside.values import packed, unpacked

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Host:
    def __init__(self, starter: str, program: str, entry_point: str | None) -> None:
        module = sys.modules["solution"] = type(sys)("solution")
        self._names = module.__dict__
        self._objects: dict[int, Any] = {}
        # Signatures often name `List` without importing it.
        flags = __future__.annotations.compiler_flag
        exec(compile(starter, "starter.py", "exec", flags), self._names)
        self._names.pop(entry_point or "", None)
        exec(compile(program, "main.py", "exec", flags), self._names)

    def answer(self, line: str) -> dict[str, Any]:
        try:
            action, target, arguments, keywords = unpacked(sent := json.loads(line), self._object)
            if action != "call":
                function = getattr(builtins, action, None) or getattr(operator, action)
                return {"value": packed(function(target, *arguments), self._handle)}
            value = target(*arguments, **keywords)
            after = packed(arguments, self._handle)
            changed = {"arguments": after} if after != sent[1][2] else {}
            return {"value": packed(value, self._handle), **changed}
        except Exception as error:
            kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            return {"raised": kind.__name__, "message": str(error)}

    def _handle(self, value: Any) -> int:
        self._objects[id(value)] = value
        return id(value)

    def _object(self, handle: Any) -> Any:
        if isinstance(handle, int):
            return self._objects[handle]
        if isinstance(handle, str):
            if handle not in self._names and hasattr(self._names.get("Solution"), handle):
                return getattr(self._names["Solution"](), handle)
            return self._names[handle]
        if "builtin" in handle:
            return getattr(builtins, handle["builtin"])
        instance = object.__new__(self._names.get(handle["class"]) or type(handle["class"], (), {}))
        instance.__dict__.update(unpacked(handle["attributes"], self._object))
        return instance


def main() -> None:
    with os.fdopen(3) as requests, os.fdopen(os.dup(3), "w", buffering=1) as replies:
        host = Host(**json.loads(requests.readline()))
        print("{}", file=replies)
        for line in requests:
            print(json.dumps(host.answer(line)), file=replies)
    os._exit(0)
