"""Removes from a store what no kept run needs. It deletes nothing when in doubt."""

from typing import Any

from sgpo_core.errors import SgpoError
from sgpo_core.store.lease import CLAIMS_LOCK, clear_abandoned_scratch, folder_size
from sgpo_core.store.ownership import clear, entries, why_spared
from sgpo_core.store.records import RunRecord, forget, is_running, listed_runs, read_records
from sgpo_core.store.store import Store
from sgpo_core.store.upkeep import all_artifacts, stores_within
from sgpo_core.store.verdicts import VERDICTS, judges

_MODELS = ("phase", "merged")


def collect_garbage(store: Store, keep_runs: int | None, dry_run: bool) -> dict[str, Any]:
    """All runs are kept, or the unfinished and the newest `keep_runs` that `sgpo runs` lists as finished."""
    with store.lock(CLAIMS_LOCK):
        records, damaged = read_records(store)
        if damaged:
            raise SgpoError(
                f"The run record {damaged[0]} is damaged, so nothing was removed. Restore it, or repeat that run's "
                "command and then delete the record. Otherwise deleting it gives up the run."
            )
        old = _outlived(records, keep_runs) if keep_runs else []
        forgotten = [record.id for record in old if not is_running(store, record.id)]
        kept = [record for record in records if record.id not in forgotten]
        removed, spared = _remove_unclaimed(store, {claim for record in kept for claim in record.claims}, dry_run)
        for folder, size in clear_abandoned_scratch(store, dry_run).items():
            removed.append({"name": f"scratch/{folder.name}", "bytes": size})
        for run_id in () if dry_run else forgotten:
            forget(store, run_id)
    # `sgpo runs` does not list the runs of these stores, so they all stay.
    for name, inner in stores_within(store).items():
        own = collect_garbage(inner, None, dry_run)
        removed += [row | {"name": f"{name}/{row['name']}"} for row in own["removed"]]
        spared += [row | {"name": f"{name}/{row['name']}"} for row in own["spared"]]
    return {
        "dry_run": dry_run,
        "removed": removed,
        "spared": spared,
        "forgotten_runs": forgotten,
        "unfinished_runs": [record.id for record in kept if not record.finished],
    }


def _outlived(records: list[RunRecord], keep_runs: int) -> list[RunRecord]:
    """The older runs, and the other commands that came before every kept run or only looked at an older one."""
    runs = [run for run in listed_runs(records) if run.finished]
    if len(runs) < keep_runs:
        return []
    older, kept = runs[:-keep_runs], runs[-keep_runs:]
    kept_models, all_models = ({name for run in each for name in run.artifacts(*_MODELS)} for each in (kept, runs))

    def is_outlived(record: RunRecord) -> bool:
        models = record.artifacts(*_MODELS)
        if record in kept or (record.resumable and not record.finished):
            return False
        if record in older:
            return True
        if models and models <= kept_models:
            return False
        return record.started < kept[0].started or bool(models and models <= all_models)

    return list(filter(is_outlived, records))


def _remove_unclaimed(
    store: Store, claims: set[str], dry_run: bool
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Returns what was removed, and what was left alone."""
    removed: list[dict[str, Any]] = []
    spared = []
    for kind, key in all_artifacts(store):
        name, path = f"{kind}/{key}", store.path(kind, key)
        if not claims & {name, name.rpartition("-")[0] + "-"}:
            size = folder_size(path)
            if reason := why_spared(path) if dry_run else store.remove(kind, key):
                spared.append({"name": name, "reason": reason})
            else:
                removed.append({"name": name, "bytes": size})
    for judge in () if (store.root / "verdicts").is_symlink() else judges(store.root):
        if (name := f"verdicts/{judge.name}") not in claims and (files := entries(judge, VERDICTS)):
            removed.append({"name": name, "bytes": sum(file.stat().st_size for file in files)})
            if not dry_run:
                clear(judge, VERDICTS)
    return removed, spared
