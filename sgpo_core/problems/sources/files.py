"""From a source's path to the files that hold its rows."""

import difflib
import glob
import re
from collections import defaultdict
from pathlib import Path

from sgpo_core.config.data import Source
from sgpo_core.errors import InputError
from sgpo_core.problems.sources.splits import card_files, choose_split

_SUFFIX = re.compile(r"\.(?:jsonl?|ndjson|csv|tsv|parquet|pq|arrow|xls[xm])(?:\.gz)?$", re.IGNORECASE)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?:@[\w./-]+)?")
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev)(?:ing)?(?![a-z])")
_METADATA = {
    "dataset_info.json",
    "dataset_infos.json",
    "dataset_dict.json",
    "state.json",
    "manifest.json",
    "metadata.json",
}


def without_suffixes(name: str) -> str:
    return _SUFFIX.sub("", name)


def is_hub_name(path: str) -> bool:
    """`owner/name`, unless that is, or looks like a slip for, something on this disk."""
    if not _HUB_NAME.fullmatch(path) or _SUFFIX.search(path):
        return False
    return not Path(path.partition("/")[0]).is_dir() and not path.lower().endswith((".txt", ".gz", ".xls"))


def local_files(source: Source, notes: list[str]) -> list[Path]:
    """The files of a file, folder or glob, in reading order."""
    path = Path(source.path).expanduser()
    try:
        if path.is_dir():
            return _folder(path, source, notes)
        if source.config:
            raise InputError(f"{source.path} is not a data set's folder, so it has no config {source.config!r}.")
        if path.is_file():
            return [path]
        if path.exists():
            raise InputError(f"{source.path} is not a regular file. Save the problems to one.")
        matches = [Path(each) for each in glob.glob(str(path), recursive=True)]  # noqa: PTH207 (patterns may be absolute)
        if files := [each for each in matches if _holds_rows(each)]:
            if source.split:
                raise InputError(f"The glob {source.path} has no splits. Unset `split`, or give the folder.")
            return _in_order(files)
        if glob.has_magic(source.path):
            raise InputError(f"No problem file matches {source.path}.")
        names = [each.name for each in path.parent.iterdir()] if path.parent.is_dir() else []
    except OSError as error:
        raise InputError(f"Cannot read {source.path}: {error.strerror}.") from error
    hint = "".join(f" Did you mean {path.with_name(name)}?" for name in difflib.get_close_matches(path.name, names, 1))
    raise InputError(f"There is no file or folder {source.path}.{hint}")


def _folder(folder: Path, source: Source, notes: list[str]) -> list[Path]:
    card = folder / "README.md"
    if card.is_file() and re.match(rb"(?s)\s*---.*?\nconfigs:", card.read_bytes()):
        return [Path(file) for file in card_files(str(folder), source, notes)]
    if source.config:
        folder = folder / source.config
        if not folder.is_dir():
            raise InputError(f"{source.path} has no config {source.config!r}: no card lists it, and no folder has it.")
    splits: dict[str, list[Path]] = defaultdict(list)
    for file in _in_order(list(folder.rglob("*"))):
        inner = file.relative_to(folder)
        if _holds_rows(file) and not any(part.startswith((".", "__")) for part in inner.parts):
            splits[_split_of(inner, source.split)].append(file)
    if not splits:
        raise InputError(f"{folder} holds no JSON Lines, JSON, Parquet, Arrow, CSV, TSV or xlsx file.")
    if len(splits) == 2 and "unnamed" in splits and not source.split:
        # One shard that happens to have "test" in its name is not a data set with splits.
        named = next(files[0].name for split, files in splits.items() if split != "unnamed")
        raise InputError(
            f"{folder} mixes a split's files ({named}) with others ({splits['unnamed'][0].name}). "
            f"Set `split`, or give a glob such as {folder / '*'} to read them all."
        )
    return splits[choose_split(list(splits), source, notes)]


def _split_of(file: Path, wanted: str | None) -> str:
    name = file.as_posix().lower()
    if wanted and re.search(rf"(?<![a-z0-9]){re.escape(wanted.lower())}(?![a-z])", name):
        return wanted
    if found := _SPLIT.search(name):
        return found[1] if found[1] in ("train", "test") else "validation"
    return "unnamed"


def _holds_rows(file: Path) -> bool:
    # Excel keeps a "~$" lock file beside an open workbook.
    litter = file.name in _METADATA or file.name.startswith(("~$", "."))
    return bool(_SUFFIX.search(file.name)) and not litter and not file.is_dir()


def _in_order(files: list[Path]) -> list[Path]:
    """part-2 comes before part-10."""
    return sorted(files, key=lambda file: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)), file))
