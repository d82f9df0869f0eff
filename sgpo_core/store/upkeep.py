"""Looking after a store: what is in it, why it was made, whether it is sound, and what can go."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from sgpo_core.errors import InputError
from sgpo_core.store import runs
from sgpo_core.store.artifact import Artifact, Damaged, Manifest
from sgpo_core.store.ownership import is_artifact, why_spared
from sgpo_core.store.store import KINDS, Store

# A distillation counts once, by the older of its two records.
_TRAINING = ("run", "train", "compare", "distill-student")
_NOTHING_TO_RESUME = ("export", "report", "check", "compare-report")


def differences(store: Store, wanted: Manifest) -> list[str]:
    """The settings and inputs in which the nearest earlier artifact of the same stage differs."""
    before = wanted.created or float("inf")
    manifests = sorted((found.manifest for found in store.listing(wanted.kind)), key=lambda each: -each.created)
    newest_first = [each for each in manifests if each.created < before and each.stage == wanted.stage]
    return min((_compare(manifest, wanted) for manifest in newest_first), key=len, default=[])


def changed_settings(store: Store, kind: str, settings: Mapping[str, Any]) -> list[str]:
    """From those of the nearest finished run that has an artifact of this kind."""
    ours, found = dotted(runs.work_of(dict(settings))), []
    for record in runs.run_records(store):
        if record.status == "finished" and any(claim.startswith(f"{kind}/") for claim in record.claims):
            found.append(_changes(dotted(runs.work_of(record.settings)), ours))
    return min(found, key=len, default=[])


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
    """Removes what no kept run needs. All runs are kept, or the unfinished and the newest `keep_runs` finished."""
    with store.lock(runs.CLAIMS_LOCK):
        records = list(runs.run_records(store))
        old = [record.id for record in records if keep_runs is not None and _is_old(record, records, keep_runs)]
        forgotten = [run_id for run_id in reversed(old) if not runs.is_running(store, run_id)]
        kept = [record for record in records if record.id not in forgotten]
        claims = {claim for record in kept for claim in record.claims}
        removed, spared = [], []
        for kind, key in _all(store):
            name, path = f"{kind}/{key}", store.path(kind, key)
            if runs.is_claimed(name, claims):
                continue
            size = runs.folder_size(path)
            if reason := why_spared(path) if dry_run else store.remove(kind, key):
                spared.append({"name": name, "reason": reason})
            else:
                removed.append({"name": name, "bytes": size})
        for folder, size in runs.clear_abandoned_scratch(store, dry_run).items():
            removed.append({"name": f"scratch/{folder.name}", "bytes": size})
        for run_id in () if dry_run else forgotten:
            runs.forget(store, run_id)
    return {
        "dry_run": dry_run,
        "removed": removed,
        "spared": spared,
        "forgotten_runs": forgotten,
        "unfinished_runs": [record.id for record in kept if record.status == "unfinished"],
    }


def _is_old(record: runs.RunRecord, records: list[runs.RunRecord], keep_runs: int) -> bool:
    """Only training, or more of the same command, pushes a run out. So an export never costs anyone a model."""
    if record.status == "unfinished" and not record.command.startswith(_NOTHING_TO_RESUME):
        return False
    later = [other.command for other in records if other.status == "finished" and other.started > record.started]
    return max(later.count(record.command), sum(command in _TRAINING for command in later)) >= keep_runs


def _all(store: Store) -> list[tuple[str, str]]:
    return [(kind, key) for kind in KINDS for key in store.keys(kind) if is_artifact(store.path(kind, key))]


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    return [
        f"{name}: {before.get(name, 'default')!r} → {after.get(name, 'default')!r}"
        for name in sorted({*before, *after})
        if before.get(name) != after.get(name)
    ]


def _compare(old: Manifest, new: Manifest) -> list[str]:
    settings = _changes(dotted(old.settings), dotted(new.settings))
    inputs = [name for name in sorted(old.inputs | new.inputs) if old.inputs.get(name) != new.inputs.get(name)]
    return settings + [f"input {name} changed" for name in inputs]


def dotted(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= dotted(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat
