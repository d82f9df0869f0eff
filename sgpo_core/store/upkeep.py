"""Looking into a store: what is in it, why it was made, and whether it is sound."""

import re
from collections.abc import Iterator, Mapping
from os.path import expanduser, realpath
from pathlib import Path
from typing import Any

from sgpo_core.config.settings import Settings
from sgpo_core.errors import InputError
from sgpo_core.store.artifact import Artifact, Damaged, Manifest
from sgpo_core.store.migrations import open_store
from sgpo_core.store.ownership import KEY, entries, is_artifact
from sgpo_core.store.records import read_records, work_of
from sgpo_core.store.store import KINDS, Store
from sgpo_core.store.verdicts import VERDICTS, damaged_lines, judges


def differences(store: Store, wanted: Manifest) -> list[str]:
    """The settings and inputs in which the nearest earlier artifact of the same stage differs."""
    before = wanted.created or float("inf")
    manifests = sorted((found.manifest for found in store.listing(wanted.kind)), key=lambda each: -each.created)
    newest_first = [each for each in manifests if each.created < before and each.stage == wanted.stage]
    return min((_compare(manifest, wanted) for manifest in newest_first), key=len, default=[])


def changed_settings(store: Store, kind: str, settings: Mapping[str, Any]) -> list[str]:
    """From those of the nearest finished run that has an artifact of this kind."""
    ours = dotted(work_of(dict(settings)))
    records = (record for record in read_records(store)[0] if record.finished and record.artifacts(kind))
    return min((_changes(dotted(work_of(record.settings)), ours) for record in records), key=len, default=[])


def locate(store: Store, name: str) -> Artifact:
    """By kind/key, a key, the start of either, or a path."""
    name = name.rstrip("/")
    if Path(name).is_dir():
        name = "/".join(Path(name).absolute().parts[-2:])
    matches = [found for found in store.listing() if name and f"/{name}" in f"/{found.name}"]
    # A phase's weights and optimizer state share its key, and the keys of its steps begin with it.
    matches = [found for found in matches if "-" not in found.manifest.key] or matches
    if len({found.manifest.key for found in matches}) != 1:
        problem = f"{len(matches)} artifacts match" if matches else "No artifact matches"
        raise InputError(f"{problem} {name!r} in {store.root}. `sgpo artifacts ls` lists them.")
    return matches[0]


def lineage(store: Store, artifact: Artifact) -> list[Artifact]:
    """All that it was made from and that is still stored, nearest first."""
    stored = {found.name: found for found in store.listing()}
    names = list(artifact.manifest.parents)
    for name in names:
        names += [parent for parent in stored[name].manifest.parents if parent not in names] if name in stored else []
    return [stored[name] for name in names if name in stored]


def training_behind(store: Store, phase: str | None) -> list[Artifact]:
    """The phase with this key, and those of its ancestors that tell what it was trained on."""
    last = store.find("phase", phase) if phase else None
    ancestors = [last, *lineage(store, last)] if last else []
    return [own for own in ancestors if own.manifest.kind in ("phase", "plan", "problems", "pairs")]


def damage(store: Store) -> Iterator[tuple[str, str | None]]:
    """The name of everything that it holds, and what is wrong with it, if anything."""
    for kind, key in all_artifacts(store):
        try:
            Artifact.read(store.path(kind, key)).verify()
        except Damaged as error:
            yield f"{kind}/{key}", str(error)
        else:
            yield f"{kind}/{key}", None
    records, damaged = read_records(store)
    yield from ((f"runs/{record.id}.json", None) for record in records)
    yield from ((f"runs/{file.name}", f"{file} is unreadable, so `gc` removes nothing") for file in damaged)
    for file in (file for judge in judges(store.root) for file in entries(judge, VERDICTS)):
        lines = damaged_lines(file)
        fault = f"{lines} lines of {file} are unreadable, so the judge is asked again" if lines else None
        yield file.relative_to(store.root).as_posix(), fault
    for folder, inner in stores_within(store).items():
        yield from ((f"{folder}/{name}", fault) for name, fault in damage(inner))


def named_in(store: Store, settings: Any) -> set[str]:
    """The artifacts, as kind/key, that a path among these settings leads into."""
    if isinstance(settings, Mapping | list):
        parts = settings.values() if isinstance(settings, Mapping) else settings
        return {name for part in parts for name in named_in(store, part)}
    if not (isinstance(settings, str) and settings.isprintable()):
        return set()
    path = Path(realpath(expanduser(settings)))  # noqa: PTH111
    within = (folder for folder in (path, *path.parents) if KEY.fullmatch(folder.name))
    return {f"{kind}/{own.name}" for own in within for kind in KINDS if own.parent == (store.root / kind).resolve()}


def all_artifacts(store: Store) -> list[tuple[str, str]]:
    """Their kinds and keys, whether they are sound or not."""
    return [(kind, key) for kind in KINDS for key in store.keys(kind) if is_artifact(store.path(kind, key))]


def stores_within(store: Store) -> dict[str, Store]:
    """A comparison of `resources` keeps one for each variant."""
    found = map(open_store, filter(Path.is_dir, entries(store.root / "resources", re.compile("[0-9a-f]{8}"))))
    return {f"resources/{inner.root.name}": inner for inner in found if inner.exists}


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """A key leaves out what is at its default."""
    defaults = dotted(Settings().model_dump(mode="json"))
    values = {
        name: [own.get(name, defaults.get(name, "default")) for own in (before, after)] for name in {*before, *after}
    }
    return [f"{name}: {old!r} → {new!r}" for name, (old, new) in sorted(values.items()) if old != new]


def _compare(old: Manifest, new: Manifest) -> list[str]:
    settings = _changes(dotted(old.settings), dotted(new.settings))
    inputs = [name for name in sorted(old.inputs | new.inputs) if old.inputs.get(name) != new.inputs.get(name)]
    return settings + [f"input {name} changed" for name in inputs]


def dotted(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= dotted(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat
