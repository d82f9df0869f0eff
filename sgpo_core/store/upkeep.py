"""Looking after a store: what is in it, why it was made, whether it is sound, and what can go."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from sgpo_core.errors import InputError
from sgpo_core.store.artifact import Artifact, Damaged, Manifest
from sgpo_core.store.runs import CLAIMS_LOCK, abandoned_scratch, forget, is_claimed, is_running, run_records
from sgpo_core.store.store import KINDS, Store


def differences(store: Store, wanted: Manifest) -> list[str]:
    """The settings and inputs in which the nearest earlier artifact of the same stage differs."""
    before = wanted.created or float("inf")
    earlier = [found.manifest for found in store.listing(wanted.kind) if found.manifest.created < before]
    earlier = [manifest for manifest in earlier if manifest.stage == wanted.stage]
    newest_first = sorted(earlier, key=lambda manifest: -manifest.created)
    return min((_compare(manifest, wanted) for manifest in newest_first), key=len, default=[])


def locate(store: Store, name: str) -> Artifact:
    """By kind/key, a key, the start of either, or a path."""
    name = name.rstrip("/")
    if Path(name).is_dir():
        name = "/".join(Path(name).absolute().parts[-2:])
    matches = [found for found in store.listing() if name and f"/{found.name}".find(f"/{name}") >= 0]
    # A phase's weights and optimizer state share its key.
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


def damage(store: Store) -> Iterator[tuple[str, str | None]]:
    """Each artifact's name, and what is wrong with it, if anything."""
    for kind, key in _all(store):
        try:
            Artifact.read(store.path(kind, key)).verify()
        except Damaged as fault:
            yield f"{kind}/{key}", str(fault)
        else:
            yield f"{kind}/{key}", None


def collect_garbage(store: Store, keep_runs: int | None, dry_run: bool) -> dict[str, Any]:
    """Removes what no running or kept run needs. All runs are kept, or only the newest `keep_runs`."""
    with store.lock(CLAIMS_LOCK):
        records = sorted(run_records(store), key=lambda record: -record.started)
        old = [] if keep_runs is None else records[keep_runs:]
        forgotten = [record.id for record in old if not is_running(store, record.id)]
        claims = {claim for record in records if record.id not in forgotten for claim in record.claims}
        unneeded = [(kind, key) for kind, key in _all(store) if not is_claimed(f"{kind}/{key}", claims)]
        scratch = abandoned_scratch(store)
        removed = [
            {"name": path.relative_to(store.root).as_posix(), "bytes": _size(path)}
            for path in (*(store.path(*name) for name in unneeded), *scratch)
        ]
        if not dry_run:
            for run_id in forgotten:
                forget(store, run_id)
            for kind, key in unneeded:
                store.remove(kind, key)
            for folder in scratch:
                shutil.rmtree(folder, ignore_errors=True)
    return {"dry_run": dry_run, "removed": removed, "forgotten_runs": forgotten}


def _all(store: Store) -> list[tuple[str, str]]:
    return [(kind, key) for kind in KINDS for key in store.keys(kind)]


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def _compare(old: Manifest, new: Manifest) -> list[str]:
    before, after = dotted(old.settings), dotted(new.settings)
    settings = [
        f"{name}: {before.get(name, 'default')!r} → {after.get(name, 'default')!r}"
        for name in sorted(before | after)
        if before.get(name) != after.get(name)
    ]
    inputs = [name for name in sorted(old.inputs | new.inputs) if old.inputs.get(name) != new.inputs.get(name)]
    return settings + [f"input {name} changed" for name in inputs]


def dotted(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= dotted(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat
