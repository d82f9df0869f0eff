"""`sgpo artifacts ls | show | verify | gc`."""

import json
import time
from argparse import Namespace
from typing import Any

from rich.console import Console
from rich.filesize import decimal

from sgpo.flows.terminal import print_table
from sgpo_core.errors import InputError
from sgpo_core.report.tables import Table
from sgpo_core.store import upkeep
from sgpo_core.store.artifact import Artifact
from sgpo_core.store.store import Store


def run(arguments: Namespace) -> dict[str, Any]:
    store = Store(arguments.store)
    if not store.exists:
        raise InputError(f"There is no store in {store.root}. A run makes one; --store names another.")
    if arguments.action == "ls":
        return {"artifacts": sorted(map(_row, store.listing()), key=lambda row: row["created"])}
    if arguments.action == "show":
        artifact = upkeep.locate(store, arguments.name)
        return _row(artifact) | {
            "manifest": artifact.manifest.model_dump(),
            "lineage": [_row(ancestor) for ancestor in upkeep.lineage(store, artifact)],
            "why": upkeep.differences(store, artifact.manifest),
        }
    if arguments.action == "verify":
        checked = dict(upkeep.damage(store))
        damaged = [{"name": name, "fault": fault} for name, fault in checked.items() if fault]
        return {"ok": not damaged, "checked": len(checked), "damaged": damaged}
    with store.explaining_disk_errors():
        store.create()
        return upkeep.collect_garbage(store, arguments.keep_runs, arguments.dry_run)


def show(result: dict[str, Any], console: Console) -> None:
    tables = []
    if "artifacts" in result:
        tables.append(_listing("Artifacts", result["artifacts"]))
    elif "manifest" in result:
        manifest = result["manifest"]
        rows = [("stage", result["stage"]), ("path", result["path"]), ("age", _age(result["created"]))]
        rows += [(name, json.dumps(manifest[name])[:600]) for name in ("settings", "inputs", "facts", "libraries")]
        rows += [(name, decimal(file["bytes"])) for name, file in manifest["files"].items()]
        why = "; ".join(result["why"]) or "this stage had no other artifact"
        tables.append(Table(result["name"], ("", ""), rows, f"It missed the cache because: {why}."))
        tables.append(_listing("Made from", result["lineage"]))
    elif "damaged" in result:
        rows = [(row["name"], row["fault"]) for row in result["damaged"]]
        note = "A damaged artifact is never used, and is rebuilt when a stage needs it." if rows else ""
        tables.append(
            Table(f"{len(rows)} of {result['checked']} artifacts are damaged", ("artifact", "fault"), rows, note)
        )
    else:
        rows = [(row["name"], decimal(row["bytes"])) for row in result["removed"]]
        size = decimal(sum(row["bytes"] for row in result["removed"]))
        title = f"{'Would remove' if result['dry_run'] else 'Removed'} {size}, and {len(result['forgotten_runs'])} runs"
        unfinished = " ".join(f"runs/{run_id}.json" for run_id in result["unfinished_runs"])
        note = f"Unfinished runs keep what they need. To give one up, delete its record: {unfinished}"
        tables.append(Table(title, ("artifact", "size"), rows, note if unfinished else ""))
        if spared := [(row["name"], row["reason"]) for row in result["spared"]]:
            tables.append(Table("Not needed, but left alone", ("artifact", "why"), spared))
    for table in tables:
        print_table(table, console)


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
