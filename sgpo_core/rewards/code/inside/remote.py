"""A program's functions and objects, as its tests see them from another sandbox."""

from __future__ import annotations

import builtins
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from types import CoroutineType, GeneratorType
from typing import Any

from sgpo_core.rewards.code.inside.values import Side, Table, raised

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_UNARY = ("neg", "pos", "invert", "abs", "round", "int", "float", "reversed")


class Abandoned(BaseException):
    """The program ended, lacks a name, or sent nonsense. No `except Exception` may take that for an answer."""


class Unsendable(BaseException):
    """A fault of the tests."""


class Program(Side):
    def __init__(self, ask: Callable[[str], str | None]) -> None:
        self._ask = ask
        self.requests = self.abandoned = 0
        self.watches_arguments = False
        self.may_stop_iteration = False
        """Otherwise a function's StopIteration could end a loop of the tests early."""
        self.source_of_class: Callable[[str], list[str]] = lambda name: []
        self._own_streams = {"print": print, "input": input, "stdin": sys.stdin, "out": (sys.stdout, sys.stderr)}
        self._lent: list[Callable[..., Any]] = []
        self._exceptions: dict[tuple[str, type], type[Exception]] = {}
        self._before: dict[int, tuple[Any, Any]] = {}
        self._held: dict[int, Any] = {}
        self._table, self._is_loading = Table(self), False
        self._remotes: dict[int, Remote] = {}
        self._compared: set[tuple[int, int]] = set()

    def do(self, action: str, target: Remote, /, *arguments: Any, **keywords: Any) -> Any:
        # Filling a set compares its items, which asks the program while the two tables differ.
        was_loading, is_shared = self._is_loading, self.watches_arguments and not self._is_loading
        table = self._table if is_shared else Table(self)
        request = {"action": action, "watches": is_shared, "is_first": not table.count} | self._streams()
        try:
            request |= table.dump((target, arguments, tuple(keywords.items())))
        except RecursionError:
            raise Unsendable("a value that is nested too deeply") from None
        self.requests += 1
        try:
            while "lent" in (reply := json.loads(self._ask(json.dumps(request)) or "")):
                request = self._call_back(reply)
            table, self._is_loading = table if is_shared else Table(self), True
            if is_shared:
                self._remember([*arguments, *keywords.values()], table.changes_arguments(reply))
            value = table.load(reply)
            for stream, text in zip((sys.stdout, sys.stderr), reply["printed"]):  # noqa: B905
                if text:
                    stream.write(text)
            error = self._error(reply, action) if "raised" in reply else None
        except Exception:
            self.abandoned += 1
            self._table = Table(self)
            raise Abandoned from None
        finally:
            self._is_loading = was_loading
        if error:
            raise error
        return _awaitable(value) if reply.get("awaited") else value

    def named(self, name: str) -> Any:
        """A constant or a class of exceptions is fetched. Anything else stays with the program."""
        value = self.do("value", remote := Remote(self, name))
        return remote if isinstance(value, Remote) else value

    def are_equal(self, one: Remote, other: Remote) -> bool:
        """Their class and attributes are compared here, so the program's own `==` can only say no."""
        if (pair := (id(one), id(other))) in self._compared:
            return True
        self._compared.add(pair)
        try:
            state = self.do("state", one)
            return bool(state[1]) and state == self.do("state", other) and self.do("eq", one, other) is True
        finally:
            self._compared.remove(pair)

    def as_given(self, value: Any) -> Any:
        """An argument as it was before the program last changed it."""
        return self._before.get(id(value), (value, value))[1]

    def _remember(self, arguments: list[Any], are_changed: bool) -> None:
        """An earlier argument that the program has kept, as a generator does, can change too."""
        for own in arguments:
            self._before.pop(id(own), None)
        self._held = {key: own for key, own in self._held.items() if self._table.holds(own)}
        self._held |= {id(own): own for own in arguments}
        for key in self._held.keys() - self._before.keys() if are_changed else ():
            with suppress(RecursionError):
                self._before[key] = self._held[key], deepcopy(self._held[key], {id(self): self})

    def _streams(self) -> dict[str, Any]:
        """Where the tests have replaced a standard stream, the program gets the replacement."""
        own, stdin = self._own_streams, sys.stdin
        replaced = {name: now for name in ("print", "input") if (now := getattr(builtins, name)) is not own[name]}
        if stdin is not own["stdin"]:
            replaced["stdin"] = lambda how, size: stdin.read(size) if how == "read" else stdin.readline(size)
        streams = {name: self._lend(function) for name, function in replaced.items()}
        return {"streams": streams, "hears": (sys.stdout, sys.stderr) != own["out"]}

    def _call_back(self, message: dict[str, Any]) -> dict[str, Any]:
        function, (arguments, keywords) = self._lent[message["lent"]], Table(self).load(message)
        try:
            return Table(self).dump(function(*arguments, **keywords))
        except Exception as error:
            return raised(error)

    def _error(self, reply: dict[str, Any], action: str) -> Exception:
        kind = self._exception(reply["raised"])
        if issubclass(kind, StopIteration) and action != "next" and not self.may_stop_iteration:
            kind = RuntimeError
        return kind.__new__(kind, str(reply["message"]))

    def _exception(self, lineage: list[list[str]]) -> type[Exception]:
        """The standard library's class, or one that stands for the program's. None of them can skip a test."""
        kind = Exception
        for module, name in lineage:
            is_standard = module.partition(".")[0] in getattr(sys, "stdlib_module_names", ["builtins"])
            known = getattr(sys.modules.get(module), name, None) if is_standard and "unittest" not in module else None
            if isinstance(known, type) and issubclass(known, Exception):
                kind = known
            else:
                kind = self._exceptions.setdefault((name, kind), type(name, (kind,), {}))
        return kind

    def _lend(self, function: Callable[..., Any], is_iterator: bool = False) -> dict[str, Any]:
        """The program can call it, and can see nothing else of it."""
        self._lent.append(function)
        return {"lent": len(self._lent) - 1, "is_iterator": is_iterator}

    def handle_of(self, value: Any) -> Any:
        if isinstance(value, Remote):
            return value.__dict__["handle"]
        if isinstance(value, type) and value in self._exceptions.values():
            return value.__name__
        if getattr(builtins, name := getattr(value, "__name__", ""), None) is value:
            return {"builtin": name}
        if callable(value):
            return self._lend(value)
        if isinstance(value, Iterator) and not hasattr(value, "read"):
            return self._lend(value.__next__, is_iterator=True)
        raise Unsendable(f"an instance of {type(value).__name__}")

    def object_of(self, handle: Any) -> Any:
        if isinstance(handle, list):
            return self._exception(handle)
        return self._remotes.setdefault(int(handle), Remote(self, int(handle)))

    def class_of(self, value: Any) -> Any:
        kind = type(value)
        is_the_tests = kind.__module__ == "__main__" or kind.__name__ == "SimpleNamespace"
        is_record = is_the_tests and hasattr(value, "__dict__") and not callable(value)
        return [kind.__name__, self.source_of_class(kind.__name__)] if is_record else None


def finished(value: Any) -> Any:
    """The body of an async function or a generator runs only when it is asked to."""
    if isinstance(value, CoroutineType):
        return __import__("asyncio").run(value)
    return list(value) if isinstance(value, GeneratorType) else value


def is_fault_of_tests(error: BaseException) -> bool:
    """An ImportError that the program raised comes without the module's name."""
    is_missing = isinstance(error, ImportError) and error.name is not None
    is_pytests = type(error).__name__ in ("FixtureLookupError", "UsageError") and "pytest" in type(error).__module__
    return is_missing or is_pytests or isinstance(error, Unsendable)


async def _awaitable(value: Any) -> Any:
    return value


def _forwarded(action: str) -> Callable[..., Any]:
    return lambda self, /, *arguments, **keywords: self.__dict__["program"].do(action, self, *arguments, **keywords)


def _built(value: Any) -> Any:
    if isinstance(value, Remote):
        value.__dict__["is_built"] = True
    return value


def _operator(action: str, is_reflected: bool = False) -> Callable[..., Any]:
    def apply(self: Remote, *others: Any) -> Any:
        if not self.__dict__["is_built"]:
            raise TypeError(f"{action} of an object that the tests did not build")
        operands = (*others, self) if is_reflected else (self, *others)
        return _built(self.__dict__["program"].do(action, *operands))

    return apply


class Remote:
    """Only an object that the tests built, as in `Bag()`, has operators. Any result could otherwise judge itself."""

    def __init__(self, program: Program, handle: int | str) -> None:
        self.__dict__.update(program=program, handle=handle, is_built=False)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        value = self.__dict__["program"].do("call", self, *arguments, **keywords)
        return _built(value) if str(self.__dict__["handle"])[0].isupper() else value

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Remote):
            return False
        own, others = self.__dict__["handle"], other.__dict__["handle"]
        return own == others or (type(own) is type(others) is int and self.__dict__["program"].are_equal(self, other))

    def __hash__(self) -> int:
        handle = self.__dict__["handle"]
        return hash(handle if isinstance(handle, str) else self.__dict__["program"].do("hash", self))

    def __contains__(self, item: object) -> bool:
        if self.__dict__["is_built"]:
            return bool(self.__dict__["program"].do("contains", self, item))
        return any(own == item for own in self)

    def __enter__(self) -> Any:
        return _built(self.__dict__["program"].do("getattr", self, "__enter__")())

    def __exit__(self, kind: Any, error: BaseException | None, traceback: object) -> bool:
        """It learns only of Python's own exceptions, and cannot swallow a failed assertion."""
        is_told = isinstance(error, Exception) and not isinstance(error, AssertionError)
        told = next(own for own in kind.__mro__ if own.__module__ == "builtins") if is_told else None
        program = self.__dict__["program"]
        return bool(program.do("exit", self, told, str(error))) and is_told

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.__dict__["program"].do("getattr", self, name)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, Remote) and self.__dict__["program"].do("isinstance", value, self) is True

    __setattr__ = _forwarded("setattr")
    __getitem__, __setitem__, __delitem__ = _forwarded("getitem"), _forwarded("setitem"), _forwarded("delitem")
    __iter__, __next__, __len__ = _forwarded("iter"), _forwarded("next"), _forwarded("len")
    __bool__, __str__, __repr__ = _forwarded("bool"), _forwarded("str"), _forwarded("repr")


for _name in (*_ARITHMETIC, *_UNARY, "lt", "le", "gt", "ge"):
    setattr(Remote, f"__{_name}__", _operator(_name if _name in _UNARY else f"__{_name}__"))
for _name in _ARITHMETIC:
    setattr(Remote, f"__r{_name}__", _operator(f"__{_name}__", is_reflected=True))
    setattr(Remote, f"__i{_name}__", _operator(f"__i{_name}__"))
