"""What a source is called, and what makes it the same source."""

import glob
import hashlib
import time
from pathlib import Path

import xxhash
from pydantic import JsonValue

from sgpo_core.config.data import GYM, DataSettings, ProblemSource, Source, TrainSource
from sgpo_core.errors import InputError
from sgpo_core.problems.formats import reading
from sgpo_core.problems.sources import builtin, gym, hub
from sgpo_core.problems.sources.files import is_hub_name, local_files, without_suffixes

_DIGESTS: dict[tuple[int, ...], str] = {}


def source_name(source: Source) -> str:
    """A short name for reports."""
    if source.name:
        return source.name
    if source.path.startswith((builtin.PREFIX, GYM)):
        return source.path.partition(":")[2]
    path = Path(source.path)
    if not path.exists():
        path = next((each for each in (path, *path.parents) if not glob.has_magic(str(each))), path)
    return without_suffixes(path.absolute().name.partition("@")[0]) or "problems"


def training_by_name(data: DataSettings) -> dict[str, TrainSource]:
    named: dict[str, TrainSource] = {}
    for source in data.train_sources():
        if (name := source_name(source)) in named:
            raise InputError(f'Two sources are called {name!r}. In data.train, give one {{path=…, name="…"}}.')
        named[name] = source
    return named


def benchmarks_by_name(data: DataSettings) -> dict[str, ProblemSource]:
    named: dict[str, ProblemSource] = {}
    for source in data.eval_sources():
        name = source_name(source)
        if isinstance(source, TrainSource):
            name = "holdout" if len(data.train_sources()) == 1 else f"holdout-{name}"
        if name in named:
            raise InputError(f'Two benchmarks are called {name!r}. In data.eval, give one {{path=…, name="…"}}.')
        named[name] = source
    return named


def fingerprint(source: Source, seed: int) -> dict[str, JsonValue]:
    """All that decides what `load_problems` reads, and no path or name. Options at their defaults are left out."""
    unread = {"path", "name", "prompt", "reward", "weight"}
    options = source.model_dump(mode="json", exclude=unread, exclude_defaults=True)
    if isinstance(source, TrainSource) and source.holdout:
        options["seed"] = seed
    return {"content": _content(source, seed), "options": options}


def _content(source: Source, seed: int) -> JsonValue:
    if source.path.startswith(builtin.PREFIX):
        task, part = builtin.parse(source.path)
        return {"task": task, "rows": [part.start, part.stop], "seed": seed}
    if source.path.startswith(GYM):
        return {"task": source.path, "version": gym.installed_version(), "options": gym.options(source, seed)}
    if is_hub_name(source.path):
        snapshot = hub.resolve(source)
        return {"revision": snapshot.revision, "shards": list(snapshot.files)}
    # Sorted, since names decide the files' order. A workbook may give one sheet to training and another to evaluation.
    digests = sorted(map(_digest, local_files(source, notes=[])))
    return {"files": list(digests), "prefers": list(source.default_splits)}


def _digest(file: Path) -> str:
    """A file is read again only once its stamps have changed."""
    with reading(file):
        stat = file.stat()
        stamps = stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        if stamps not in _DIGESTS:
            # Two writes within one tick of the file system's clock leave the same stamps, so let that tick pass.
            tick = 0.02 if stat.st_ctime_ns % 10**9 else 2.0
            time.sleep(min(tick, max(0.0, stat.st_ctime + tick - time.time())))
            with file.open("rb") as stream:
                _DIGESTS[stamps] = hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()
    return _DIGESTS[stamps]
