"""A program's functions and objects, as its tests see them from another sandbox."""

from __future__ import annotations

import builtins
import json
from collections.abc import Callable
from typing import Any

from sgpo_core.rewards.code.inside.values import packed, unpacked


class Abandoned(BaseException):
    """The program ended, or sent nonsense. A test's `except Exception` must not take that for an answer."""


class Unsendable(BaseException):
    """A fault of the tests."""


class Program:
    def __init__(self, ask: Callable[[str], str | None]) -> None:
        self._ask = ask
        self.requests = self.abandoned = 0
        self.may_change_arguments = True
        """Otherwise only a function that returns nothing may, since that is how it does its work."""

    def do(self, action: str, target: Remote, *arguments: Any, **keywords: Any) -> Any:
        try:
            request = json.dumps(packed([action, target, list(arguments), keywords], self._described))
        except RecursionError:
            raise Unsendable("a value that holds itself, or is nested too deeply") from None
        self.requests += 1
        try:
            reply = json.loads(self._ask(request) or "")
            if "raised" not in reply:
                is_changed = "arguments" in reply and (self.may_change_arguments or reply["value"] is None)
                changed = unpacked(reply["arguments"], self._remote) if is_changed else arguments
                for own, new in zip(arguments, changed, strict=True):
                    _update(own, new)
                return unpacked(reply["value"], self._remote)
            kind = getattr(builtins, reply["raised"])
            error = kind.__new__(kind, str(reply["message"])) if issubclass(kind, Exception) else Abandoned()
        except Exception:
            self.abandoned += 1
            raise Abandoned from None
        raise error

    def _remote(self, handle: Any) -> Remote:
        return Remote(self, int(handle))

    def _described(self, value: Any) -> Any:
        if isinstance(value, Remote):
            return value.__dict__["handle"]
        if getattr(builtins, name := getattr(value, "__name__", ""), None) is value:
            return {"builtin": name}
        if callable(value) or not hasattr(value, "__dict__"):
            raise Unsendable(f"a {type(value).__name__}")
        return {"class": type(value).__name__, "attributes": packed(vars(value), self._described)}


def _update(own: Any, new: Any) -> None:
    if own is new or type(own) is not type(new):
        return
    if isinstance(own, list):
        own[:] = new
    elif isinstance(own, (dict, set)):
        own.clear()
        own.update(new)


def _forwarded(action: str) -> Callable[..., Any]:
    return lambda self, *arguments, **keywords: self.__dict__["program"].do(action, self, *arguments, **keywords)


class Remote:
    """Comparisons and arithmetic are never forwarded, since they would show the program what is expected."""

    def __init__(self, program: Program, handle: int | str) -> None:
        self.__dict__.update(program=program, handle=handle)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Remote) and self.__dict__ == other.__dict__

    def __hash__(self) -> int:
        return hash(self.__dict__["handle"])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.__dict__["program"].do("getattr", self, name)

    __call__, __setattr__ = _forwarded("call"), _forwarded("setattr")
    __getitem__, __setitem__ = _forwarded("getitem"), _forwarded("setitem")
    __iter__, __next__, __len__ = _forwarded("iter"), _forwarded("next"), _forwarded("len")
    __bool__, __str__ = _forwarded("bool"), _forwarded("str")
