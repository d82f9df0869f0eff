"""`sgpo artifacts ls | show | verify | gc`."""

import json
import time
from argparse import ArgumentParser, Namespace
from typing import Any

from rich.filesize import decimal

from sgpo_core.commands.arguments import Output, add_common, count
from sgpo_core.commands.terminal import TerminalEvents
from sgpo_core.report.tables import Table
from sgpo_core.store import upkeep
from sgpo_core.store.artifact import Artifact
from sgpo_core.store.garbage import collect_garbage
from sgpo_core.store.migrations import open_store
from sgpo_core.store.store import Store


def add_arguments(parser: ArgumentParser) -> None:
    actions, parsers = parser.add_subparsers(required=True, metavar="ACTION"), {}
    for action in (ls, show, verify, gc):
        own = actions.add_parser(action.__name__, help=action.__doc__, description=action.__doc__, allow_abbrev=False)
        own.set_defaults(action=action)
        add_common(own)
        parsers[action] = own
    parsers[show].add_argument("name", help="kind/key, a key, or the start of either")
    parsers[gc].add_argument("--dry-run", action="store_true", help="list what would be removed")
    parsers[gc].add_argument("--keep-runs", type=count, metavar="N", help="keep only the newest N runs (all)")


def main(arguments: Namespace) -> Output:
    (store := open_store(arguments.store, TerminalEvents().say)).require_existing()
    output: Output = arguments.action(store, arguments)
    return output


def ls(store: Store, arguments: Namespace) -> Output:
    """list the artifacts with their sizes and ages"""
    rows = sorted(map(_row, store.listing()), key=lambda row: row["created"])
    return {"artifacts": rows}, [_listing("Artifacts", rows)]


def show(store: Store, arguments: Namespace) -> Output:
    """show an artifact, its lineage, and why it was made"""
    artifact = upkeep.locate(store, arguments.name)
    manifest, why = artifact.manifest.model_dump(), upkeep.differences(store, artifact.manifest)
    lineage = [_row(ancestor) for ancestor in upkeep.lineage(store, artifact)]
    rows = [("stage", manifest["stage"]), ("path", artifact.path), ("age", _age(manifest["created"]))]
    rows += [(name, json.dumps(manifest[name])[:600]) for name in ("settings", "inputs", "facts", "libraries")]
    rows += [(name, decimal(file["bytes"])) for name, file in manifest["files"].items()]
    note = f"It missed the cache because: {'; '.join(why) or 'this stage had no other artifact'}."
    result = _row(artifact) | {"manifest": manifest, "lineage": lineage, "why": why}
    return result, [Table(artifact.name, ("", ""), rows, note), _listing("Made from", lineage)]


def verify(store: Store, arguments: Namespace) -> Output:
    """check all that the store holds"""
    checked = dict(upkeep.damage(store))
    rows = [(name, fault) for name, fault in checked.items() if fault]
    note = "A damaged artifact is never used, and is rebuilt when a stage needs it." if rows else ""
    table = Table(f"{len(rows)} of {len(checked)} entries are damaged", ("entry", "fault"), rows, note)
    damaged = [{"name": name, "fault": fault} for name, fault in rows]
    return {"ok": not damaged, "checked": len(checked), "damaged": damaged}, [table]


def gc(store: Store, arguments: Namespace) -> Output:
    """remove what no running or kept run needs"""
    with store.explaining_disk_errors():
        store.create()
        result = collect_garbage(store, arguments.keep_runs, arguments.dry_run)
    rows = [(row["name"], decimal(row["bytes"])) for row in result["removed"]]
    size = decimal(sum(row["bytes"] for row in result["removed"]))
    title = f"{'Would remove' if result['dry_run'] else 'Removed'} {size}, and {len(result['forgotten_runs'])} runs"
    unfinished = " ".join(f"runs/{run_id}.json" for run_id in result["unfinished_runs"])
    note = f"Unfinished runs keep what they need. To give one up, delete its record: {unfinished}"
    tables = [Table(title, ("artifact", "size"), rows, note if unfinished else "")]
    if spared := [(row["name"], row["reason"]) for row in result["spared"]]:
        tables.append(Table("Not needed, but left alone", ("artifact", "why"), spared))
    return result, tables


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
