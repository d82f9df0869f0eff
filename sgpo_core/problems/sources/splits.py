"""Which of a data set's configs and splits to read."""

from sgpo_core.config.data import Source
from sgpo_core.errors import InputError


def choose_split(splits: list[str], source: Source, notes: list[str]) -> str:
    """The split that the settings name, the only one, or the usual one for the source's use."""
    if source.split is None and len(splits) == 1:
        return splits[0]
    for split in [source.split] if source.split else source.default_splits:
        if split in splits:
            notes.append(f"Read the split {split!r} of: {', '.join(splits)}.")
            return split
    problem = f"no split {source.split!r}" if source.split else "several splits"
    raise InputError(f"{source.path} has {problem}. Set `split` to one of: {', '.join(splits)}.")


def card_files(location: str, source: Source, notes: list[str], revision: str | None = None) -> list[str]:
    """The files of a config and split, as `datasets` resolves them for a folder or a name on the hub.

    We read those files ourselves: its own readers infer types, which turns "025" into 25 and rounds long integers.
    """
    import datasets

    try:
        builder = datasets.load_dataset_builder(location, source.config, revision=revision)
    except (ValueError, RuntimeError, FileNotFoundError) as error:
        raise InputError(f"Cannot read the data set {source.path} (check `config`): {error}") from error
    files = {str(split): list(names) for split, names in (builder.config.data_files or {}).items()}
    if not files:
        raise InputError(f"The data set {source.path} lists no data files.")
    return files[choose_split(list(files), source, notes)]
