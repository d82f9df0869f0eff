"""`sgpo artifacts ls | show | verify | gc`."""

import json
import time
from argparse import Namespace
from typing import Any

from rich.filesize import decimal

from sgpo.flows.terminal import Output
from sgpo_core.errors import InputError
from sgpo_core.report.tables import Table
from sgpo_core.store import upkeep
from sgpo_core.store.artifact import Artifact
from sgpo_core.store.store import Store


def ls(arguments: Namespace) -> Output:
    rows = sorted(map(_row, _store(arguments).listing()), key=lambda row: row["created"])
    return {"artifacts": rows}, [_listing("Artifacts", rows)]


def show(arguments: Namespace) -> Output:
    artifact = upkeep.locate(store := _store(arguments), arguments.name)
    manifest, why = artifact.manifest.model_dump(), upkeep.differences(store, artifact.manifest)
    lineage = [_row(ancestor) for ancestor in upkeep.lineage(store, artifact)]
    rows = [("stage", manifest["stage"]), ("path", artifact.path), ("age", _age(manifest["created"]))]
    rows += [(name, json.dumps(manifest[name])[:600]) for name in ("settings", "inputs", "facts", "libraries")]
    rows += [(name, decimal(file["bytes"])) for name, file in manifest["files"].items()]
    note = f"It missed the cache because: {'; '.join(why) or 'this stage had no other artifact'}."
    result = _row(artifact) | {"manifest": manifest, "lineage": lineage, "why": why}
    return result, [Table(artifact.name, ("", ""), rows, note), _listing("Made from", lineage)]


def verify(arguments: Namespace) -> Output:
    checked = dict(upkeep.damage(_store(arguments)))
    rows = [(name, fault) for name, fault in checked.items() if fault]
    note = "A damaged artifact is never used, and is rebuilt when a stage needs it." if rows else ""
    table = Table(f"{len(rows)} of {len(checked)} artifacts are damaged", ("artifact", "fault"), rows, note)
    damaged = [{"name": name, "fault": fault} for name, fault in rows]
    return {"ok": not damaged, "checked": len(checked), "damaged": damaged}, [table]


def gc(arguments: Namespace) -> Output:
    with (store := _store(arguments)).explaining_disk_errors():
        store.create()
        result = upkeep.collect_garbage(store, arguments.keep_runs, arguments.dry_run)
    rows = [(row["name"], decimal(row["bytes"])) for row in result["removed"]]
    size = decimal(sum(row["bytes"] for row in result["removed"]))
    title = f"{'Would remove' if result['dry_run'] else 'Removed'} {size}, and {len(result['forgotten_runs'])} runs"
    unfinished = " ".join(f"runs/{run_id}.json" for run_id in result["unfinished_runs"])
    note = f"Unfinished runs keep what they need. To give one up, delete its record: {unfinished}"
    tables = [Table(title, ("artifact", "size"), rows, note if unfinished else "")]
    if spared := [(row["name"], row["reason"]) for row in result["spared"]]:
        tables.append(Table("Not needed, but left alone", ("artifact", "why"), spared))
    return result, tables


def _store(arguments: Namespace) -> Store:
    if not (store := Store(arguments.store)).exists:
        raise InputError(f"There is no store in {store.root}. A run makes one; --store names another.")
    return store


def _row(artifact: Artifact) -> dict[str, Any]:
    manifest = artifact.manifest
    own = {"name": artifact.name, "path": str(artifact.path), "bytes": artifact.size}
    return own | manifest.model_dump(include={"kind", "key", "stage", "created", "parents"})


def _listing(title: str, artifacts: list[dict[str, Any]]) -> Table:
    def short(name: str) -> str:
        return name[: name.index("/") + 9] if "-" not in name else name

    rows = [
        (short(a["name"]), a["stage"], decimal(a["bytes"]), _age(a["created"]), " ".join(map(short, a["parents"])))
        for a in artifacts
    ]
    total = decimal(sum(artifact["bytes"] for artifact in artifacts))
    return Table(title, ("artifact", "stage", "size", "age", "made from"), rows, f"{total} in all.")


def _age(created: float) -> str:
    seconds = time.time() - created
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= size:
            return f"{seconds // size:.0f} {unit}"
    return f"{seconds:.0f} s"
