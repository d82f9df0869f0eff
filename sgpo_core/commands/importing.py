"""`sgpo import`: take a colleague's run or profile into the store."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from sgpo_core.commands.arguments import Output
from sgpo_core.commands.session import Session
from sgpo_core.config.load import load_settings, settings_from, with_overrides
from sgpo_core.errors import InputError
from sgpo_core.store.migrations import open_store
from sgpo_core.store.ownership import RUN_ID
from sgpo_core.store.records import RunRecord, read_records
from sgpo_core.store.store import Store
from sgpo_core.store.transfer import copy_run

_NEEDS_CONSENT: dict[str | None, tuple[str, ...]] = {
    "": ("trust_remote_code",),
    "sandbox": ("isolate", "command", "folders"),
}
"""By the name of their table. Each source may have a sandbox of its own."""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="what `sgpo export --what run` or `--what profile` wrote")


def main(arguments: Namespace) -> Output:
    if with_overrides({}, arguments.overrides).keys() - {"name"}:
        raise InputError("A run is imported as it was, so --set can only give it another name.")
    name = load_settings(None, arguments.overrides).name
    result = import_run(arguments.folder, Session.in_terminal(arguments).store, name)
    return result, [f"Imported the {result['what']} {result['title']} ({result['id']})."]


def import_run(folder: Path, store: Store, name: str | None = None) -> dict[str, Any]:
    if not (source := open_store(folder, store.say)).exists:
        raise InputError(f"{folder} is no folder that `sgpo export --what run` or `--what profile` wrote.")
    records, damaged = read_records(source)
    if damaged or not all(RUN_ID.fullmatch(record.id) for record in records):
        raise InputError(f"A run record in {source.root} is damaged. Copy the folder again.")
    wanted = [own for own in records if own.finished and (own.trains or own.command == "profile")]
    if len(wanted) != 1:
        raise InputError(f"{folder} holds {len(wanted)} finished runs or profiles. Export the one that is meant.")
    record, ours = _as_imported(wanted[0], store, name), read_records(store)[0]
    others = [own for own in ours if own.trains and own.artifacts("phase") != record.artifacts("phase")]
    if record.trains and any(record.title in (own.title, own.name) for own in others):
        raise InputError(f"This store has another run called {record.title}. Import this one with --set name=NAME.")
    if any(own.id == record.id for own in others):
        raise InputError(f"This store has another run with the id {record.id}. Export this one again.")
    copy_run(source, store, record)
    return {"what": "run" if record.trains else "profile", "id": record.id, "title": record.title}


def _as_imported(record: RunRecord, store: Store, name: str | None) -> RunRecord:
    def here(value: Any, table: str | None = None) -> Any:
        """Without what only this user can allow, and with the paths of the models that came along."""
        if isinstance(value, dict):
            return {key: here(own, key) for key, own in value.items() if key not in _NEEDS_CONSENT.get(table, ())}
        if isinstance(value, str) and (artifact := "/".join(value.split("/")[-2:])) in record.claims:
            return str(store.root / artifact)
        return [*map(here, value)] if isinstance(value, list) else value

    settings = settings_from(here(record.settings, "") | ({"name": name} if name else {}))
    title = name or record.title or record.id
    return record.model_copy(update={"settings": settings.model_dump(mode="json"), "title": title})
