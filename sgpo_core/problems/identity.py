"""What a source is called, and what makes it the same source."""

import glob
import hashlib
from pathlib import Path

from pydantic import JsonValue

from sgpo_core.config.data import GYM, DataSettings, ProblemSource, Source, TrainSource
from sgpo_core.errors import InputError
from sgpo_core.problems.formats import reading
from sgpo_core.problems.sources import builtin, gym, hub
from sgpo_core.problems.sources.files import is_hub_name, local_files, without_suffixes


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
    options: JsonValue = source.model_dump(mode="json", exclude=unread, exclude_defaults=True)
    if source.path.startswith(builtin.PREFIX):
        return builtin.describe(source.path) | {"seed": seed, "options": options}
    if isinstance(source, TrainSource) and source.holdout:
        options = [options, {"seed": seed}]
    if source.path.startswith(GYM):
        return {
            "version": gym.installed_version(),
            "task": source.path,
            "gym": gym.options(source, seed),
            "options": options,
        }
    if is_hub_name(source.path):
        snapshot = hub.resolve(source)
        return {"revision": snapshot.revision, "shards": list(snapshot.files), "options": options}
    files = local_files(source, notes=[])
    # A workbook may give its "train" sheet to training and its "test" sheet to evaluation.
    return {"sha256": [_digest(file) for file in files], "prefers": list(source.default_splits), "options": options}


def _digest(file: Path) -> str:
    with reading(file), file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
