"""Turns a caller's rows and functions into files in the store, so that settings stay text and keys follow content."""

import keyword
import sys
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import count
from pathlib import Path, PurePath
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from sgpo_core.config.data import WeightedSource
from sgpo_core.config.load import as_overrides, setting_fields
from sgpo_core.config.secrets import holds_token
from sgpo_core.errors import InputError
from sgpo_core.plugins.function import PICKLE
from sgpo_core.plugins.pickling import fingerprint, pickled
from sgpo_core.store.artifact import Manifest
from sgpo_core.store.digests import digest, file_digest
from sgpo_core.store.lease import Lease, leased
from sgpo_core.store.store import Store

_KIND = "given"
_SOURCES = ("data.train", "data.eval", "sft.before", "sft.after")
_LOADER = f'''"""Loads what was given to sgpo as a Python object."""

import pathlib
import pickle
import sys

SGPO_FILES = ["{PICKLE}"]
sys.path.append(str(pathlib.Path.cwd()))
{{name}} = pickle.loads(pathlib.Path(__file__).with_name(SGPO_FILES[0]).read_bytes())
'''


def overrides_from(values: Mapping[str, Any], store: Store) -> list[str]:
    """From dotted keys, or tables of sections, with any Python values."""
    sections = {key.rsplit(".", depth)[0] for key, _ in setting_fields() for depth in range(1, key.count(".") + 1)}
    overrides = []
    for key, value in values.items():
        if key in sections and isinstance(value, Mapping):
            overrides += overrides_from({f"{key}.{name}": own for name, own in value.items()}, store)
        else:
            own = _sources(value, key, store, count(1)) if key in _SOURCES else value
            overrides += as_overrides({key: _plain(own, key, store)})
    return overrides


def _plain(value: Any, key: str, store: Store) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Mapping):
        return {name: _plain(own, key, store) for name, own in value.items() if own is not None}
    if isinstance(value, list | tuple):
        return [_plain(own, key, store) for own in value]
    if callable(value):
        return _stored_function(value, key, store)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise InputError(f"{key} cannot be a {type(value).__name__}.")


def _sources(value: Any, key: str, store: Store, numbers: "count[int]") -> Any:
    """With a file's path in place of any rows."""
    if value is None or isinstance(value, str | PurePath):
        return value
    if _is_a_source(value):
        return {**value, "path": _sources(value["path"], key, store, numbers)}
    if isinstance(value, list | tuple) and not any(_is_a_row(own) for own in value):
        return [_sources(own, key, store, numbers) for own in value]
    name = key.partition(".")[2] + (f"-{number}" if (number := next(numbers)) > 1 else "")
    return _stored_rows(_rows_of(value, key), key, f"{name}.jsonl", store)


def _is_a_source(value: Any) -> bool:
    return isinstance(value, Mapping) and "path" in value and value.keys() <= WeightedSource.model_fields.keys()


def _is_a_row(value: Any) -> bool:
    """A row is an object or a chat."""
    is_chat = isinstance(value, list) and bool(value) and isinstance(value[0], Mapping) and "role" in value[0]
    return is_chat or (isinstance(value, Mapping) and not _is_a_source(value))


def _rows_of(table: Any, key: str) -> Iterable[Any]:
    library = type(table).__module__.partition(".")[0]
    if library == "polars" and hasattr(table, "lazy"):
        table = table.lazy().collect().iter_rows(named=True)
    elif library == "pandas":
        table = table.astype(object).where(table.notna(), None).to_dict("records")
    elif library == "pyarrow":
        table = table.to_pylist()
    if isinstance(table, Mapping):
        raise InputError(f"{key} takes rows, and got a mapping of {', '.join(map(str, table))}. Give one split's rows.")
    if not isinstance(table, Iterable):
        raise InputError(f"{key} takes a path, rows, a frame or a Dataset, and not a {type(table).__name__}.")
    return table


def _stored_rows(rows: Iterable[Any], key: str, name: str, store: Store) -> str:
    def listed(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise TypeError(f"JSON has no {type(value).__name__}")
        return value.tolist()

    with leased(store, _KIND, {}, resumable=False) as lease:
        with (file := lease.draft() / name).open("wb") as lines:
            for number, row in enumerate(rows, 1):
                try:
                    lines.write(to_json(row, inf_nan_mode="null", fallback=listed) + b"\n")
                except (PydanticSerializationError, TypeError, ValueError) as error:
                    raise InputError(f"Row {number} of {key} cannot be stored: {error}") from None
        return str(_publish(store, lease, file.parent, key, [name, file_digest(file)]) / name)


def _stored_function(function: Any, key: str, store: Store) -> str:
    """With the globals that it uses, as they are now."""
    name = getattr(function.func if isinstance(function, partial) else function, "__name__", "")
    name = name if name.isidentifier() and not keyword.iskeyword(name) else "reward"
    try:
        content, identity = pickled(function), fingerprint(function)
    except Exception as error:
        raise InputError(
            f"{key}: {name} uses something that cannot be sent to another process ({error}). "
            "Make clients, locks and open files within the function."
        ) from None
    if holds_token(content.decode("ascii", "replace")):
        raise InputError(f"{key}: {name} holds an API key, which would be stored. Read it from os.environ instead.")
    with leased(store, _KIND, {}, resumable=False) as lease:
        ((draft := lease.draft()) / PICKLE).write_bytes(content)
        (draft / "function.py").write_text(_LOADER.format(name=name), encoding="utf-8")
        return f"{_publish(store, lease, draft, key, [name, identity, sys.version_info[:2]])}/function.py:{name}"


def _publish(store: Store, lease: Lease, draft: Path, setting: str, identity: Any) -> Path:
    lease.claim(_KIND, key := digest([_KIND, identity]))
    with store.lock(f"{_KIND}-{key}"):
        return store.publish(draft, Manifest(kind=_KIND, key=key, stage=setting)).path
