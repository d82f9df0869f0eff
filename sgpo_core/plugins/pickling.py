"""Sends a function that has no file, such as a notebook's, to other processes, and identifies it by what is sent."""

import functools
import hashlib
import io
import os
from collections.abc import Callable
from types import CodeType
from typing import Any

import cloudpickle

_CODE = ["code", "consts", "names", "varnames", "freevars", "cellvars", "flags", "exceptiontable", "qualname"]
_CODE += ["argcount", "posonlyargcount", "kwonlyargcount"]
_CACHED = type(functools.cache(len))


def pickled(value: Any) -> bytes:
    """With the globals that it uses. Whatever a module holds is only named."""
    _Pickler(stream := io.BytesIO()).dump(value)
    return stream.getvalue()


def fingerprint(value: Any) -> str:
    """Unlike its pickle, it is the same in another process."""
    _CanonicalPickler(stream := io.BytesIO()).dump(value)
    return hashlib.sha256(stream.getvalue()).hexdigest()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if value is os.environ:
            return getattr, (os, "environ")  # Its secrets must not be stored.
        if isinstance(value, _CACHED) and (value.__module__ == "__main__" or "<locals>" in value.__qualname__):
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


class _CanonicalPickler(_Pickler):
    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if isinstance(value, type) and isinstance(reduced, tuple) and reduced[2:]:
            return reduced[0], reduced[1][:-2], *reduced[2:]  # cloudpickle gives each class a random id.
        return reduced

    def persistent_id(self, value: Any) -> Any:
        """Leaves out the order of sets, the cell that code came from, and which equal texts are one object."""
        if type(value) in (set, frozenset):
            return [type(value).__name__, *sorted(map(fingerprint, value))]
        if isinstance(value, CodeType):
            return ["code", *(getattr(value, f"co_{name}") for name in _CODE)]
        return value.encode(errors="surrogatepass") if type(value) is str else None


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
