"""Loads a program, and answers its tests' calls. The tests themselves are in another sandbox."""

from __future__ import annotations
import __future__

import builtins
import io
import json
import operator
import os
import sys
from types import CoroutineType, MemberDescriptorType

from sgpo_core.rewards.code.inside.values import Side, Table, lineage, raised

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TextIO

# Signatures often name `List` without importing it.
_FLAGS = __future__.annotations.compiler_flag
_OWN_STREAMS = {"print": print, "input": input}


class Undefined(BaseException):
    """No test may take this for an exception that the program raised."""


class Host(Side):
    def __init__(self, requests: TextIO, replies: TextIO) -> None:
        self._requests, self._replies = requests, replies
        module = sys.modules["solution"] = type(sys)("solution")
        self._names = module.__dict__
        self._objects: dict[int, Any] = {}
        self._classes: dict[str, type] = {}
        self._loop: Any = None
        self._table = Table(self)

    def load(self, starter: str, program: str, tested: list[str]) -> None:
        exec(compile(starter, "starter.py", "exec", _FLAGS), self._names)
        # Or a program without its own `gcd` would pass with that of `math`.
        for name in (*tested, "Solution"):
            self._names.pop(name, None)
        exec(compile(program, "main.py", "exec", _FLAGS), self._names)

    def exchange(self, message: dict[str, Any]) -> dict[str, Any]:
        """Sends it, and answers requests until the tests reply or end."""
        while True:
            self._replies.write(json.dumps(message) + "\n")
            if not (line := self._requests.readline()):
                os._exit(0)
            if "action" not in (heard := json.loads(line)):
                return dict(heard)
            message = self._answer(heard)

    def _answer(self, request: dict[str, Any]) -> dict[str, Any]:
        self._use_streams(request["streams"])
        starts = {own: _size(own) for own in (1, 2) if request["hears"]}
        if request["watches"] and request["is_first"]:
            self._table = Table(self)
        table = self._table if request["watches"] else Table(self)
        try:
            target, arguments, keywords = table.load(request)
        except Undefined:
            return {}
        reply: dict[str, Any] = {}
        try:
            value = self._do(request["action"], target, arguments, keywords)
            if isinstance(value, CoroutineType):
                self._loop = self._loop or __import__("asyncio").new_event_loop()
                reply["awaited"] = True
                value = self._loop.run_until_complete(value)
        except Exception as error:
            value, reply = None, raised(error)
        reply["printed"] = [_printed_since(own, start) for own, start in starts.items()]
        return reply | (table if request["watches"] else Table(self)).dump(value)

    def _do(self, action: str, target: Any, arguments: list[Any], keywords: Any) -> Any:
        if action == "value":
            return target
        if action == "state":
            return type(target), _state(target)
        if action == "exit":
            kind, message = arguments
            return target.__exit__(kind, kind and kind(message), None)
        if action == "call":
            return target(*arguments, **dict(keywords))
        return (getattr(builtins, action, None) or getattr(operator, action))(target, *arguments)

    def _use_streams(self, replaced: dict[str, Any]) -> None:
        """Those that the tests have replaced."""
        for name, own in _OWN_STREAMS.items():
            setattr(builtins, name, self.object_of(replaced[name]) if name in replaced else own)
        sys.stdin = _Input(self.object_of(replaced["stdin"])) if "stdin" in replaced else sys.__stdin__

    def handle_of(self, value: Any) -> Any:
        if isinstance(value, type) and issubclass(value, Exception):
            return lineage(value)
        self._objects[id(value)] = value
        return id(value)

    def object_of(self, handle: Any) -> Any:
        if isinstance(handle, dict):
            if "builtin" in handle:
                return _OWN_STREAMS.get(handle["builtin"]) or getattr(builtins, handle["builtin"])
            lent = self._lent(handle["lent"])
            return iter(lent, object()) if handle["is_iterator"] else lent
        if isinstance(handle, str) and hasattr(self._names.get("Solution"), handle):
            return getattr(self._names["Solution"](), handle)
        known: dict[Any, Any] = self._names if isinstance(handle, str) else self._objects
        if handle not in known:
            raise Undefined
        return known[handle]

    def instance_of(self, described: Any) -> Any:
        """Of the program's class of that name, or else of the tests' own."""
        name, statements = described
        if name not in self._classes:
            names = dict(self._names)
            for statement in () if name in names else statements:
                try:  # noqa: SIM105
                    exec(compile(statement, "tests.py", "exec", _FLAGS), names)
                except Exception:
                    pass
            self._classes[name] = names.get(name) or type(name, (), {})
        return object.__new__(self._classes[name])

    def _lent(self, number: int) -> Callable[..., Any]:
        """A function of the tests, which runs in their sandbox."""

        def lent(*arguments: Any, **keywords: Any) -> Any:
            reply = self.exchange({"lent": number} | Table(self).dump([arguments, keywords]))
            if "raised" in reply:
                name = [name for module, name in reply["raised"] if module == "builtins"][-1]
                raise getattr(builtins, name)(reply["message"])
            return Table(self).load(reply)

        return lent


class _Input(io.TextIOBase):
    def __init__(self, read: Callable[[str, int], str]) -> None:
        self._read = read

    def read(self, size: int | None = -1) -> str:
        return self._read("read", -1 if size is None else size)

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        return self._read("readline", size)


def _state(value: Any) -> dict[str, Any]:
    slots = [name for name in dir(value) if isinstance(getattr(type(value), name, None), MemberDescriptorType)]
    return {name: getattr(value, name, None) for name in slots} | dict(getattr(value, "__dict__", {}))


def _size(descriptor: int) -> int:
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream and not stream.closed:
            stream.flush()
    return os.fstat(descriptor).st_size


def _printed_since(descriptor: int, start: int) -> str:
    return os.pread(descriptor, _size(descriptor) - start, start).decode(errors="replace")


def main() -> None:
    with os.fdopen(3) as requests, os.fdopen(os.dup(3), "w", buffering=1) as replies:
        host = Host(requests, replies)
        host.load(**json.loads(requests.readline()))
        host.exchange({})
