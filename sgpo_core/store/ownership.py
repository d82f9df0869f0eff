"""Tells what sgpo made from what a user keeps in the same folders. Only the former is ever removed."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from sgpo_core.store.artifact import MANIFEST, Artifact, Damaged

KEY = re.compile(r"(whole-)?[0-9a-f]{24}(-[0-9a-f]+)?")
RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}")
RECORD = re.compile(rf"{RUN_ID.pattern}\.json")
REMOVED = re.compile(r"removed-[0-9a-f]{32}")
DRAFT = re.compile(r"[0-9a-f]{32}")
LOG = re.compile(r"rank-[\w-]+\.log|sgpo-ranks-\w+")

# Stands in for the list of files in a manifest that cannot be read.
_USUAL_FILE = re.compile(
    r"((weights|optimizer)/)?("
    r"(problems|pairs|dropped|samples|difficulty|grades|plan|steps|rollouts|answers)\.parquet"
    r"|(model|optimizer)(-\d+\.safetensors|\.safetensors\.index\.json)"
    r"|(manifest|state|config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json"
    r"|adapter/adapter_(config\.json|model\.safetensors)"
    r"|report\.html|chat_template\.jinja|merges\.txt|tokenizer\.model)"
)


def is_artifact(path: Path) -> bool:
    """Sound or damaged. A key's shape is not enough: its manifest, a lock or a run record must name it."""
    if _mentions(path / MANIFEST, f'"kind": "{path.parent.name}",\n "key": "{path.name}"') or _was_locked(path):
        return True
    records = entries(path.parents[1] / "runs", RECORD)
    return any(_mentions(file, f"{path.parent.name}/{path.name}") for file in records)


def why_spared(path: Path) -> str | None:
    """Why what lies at an artifact's path may not be removed, if it may not."""
    if path.is_symlink() or not path.is_dir() or not is_artifact(path):
        return "sgpo did not make it"
    if path.parent.is_symlink() and not _was_locked(path):
        return f"{path.parent.name} is a link, and another store may have made it"
    try:
        listed = {MANIFEST, *Artifact.read(path).manifest.files}
    except Damaged:
        listed = None
    for file in path.rglob("*"):
        name = file.relative_to(path).as_posix()
        known = _USUAL_FILE.fullmatch(name) if listed is None else name in listed
        if file.is_symlink() or not (known or file.is_dir()):
            return f"it holds {name}, which sgpo did not write"
    return None


def entries(folder: Path, name: re.Pattern[str]) -> list[Path]:
    """Those with such a name. sgpo makes no links in a store, so they are left out."""
    return sorted(path for path in folder.glob("*") if name.fullmatch(path.name) and not path.is_symlink())


def clear(folder: Path, name: re.Pattern[str]) -> None:
    """Removes the entries with such a name, and then the folder, if nothing else is in it."""
    if folder.is_symlink():
        return
    for path in entries(folder, name):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def _was_locked(path: Path) -> bool:
    return any((path.parents[1] / "locks").glob(f"*-{path.name[:24]}.lock"))


def _mentions(file: Path, text: str) -> bool:
    try:
        return text.encode() in file.read_bytes()
    except OSError:
        return False
