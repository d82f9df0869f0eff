"""Reads a difficulty table that the user made or edited."""

from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from sgpo_core.config.data import Source
from sgpo_core.curriculum.difficulty import REQUIRED, checked_table
from sgpo_core.errors import InputError
from sgpo_core.problems.cells import plain_name
from sgpo_core.problems.columns import Layout, layout_of
from sgpo_core.problems.formats import read_rows, reading
from sgpo_core.problems.formats.rows import Request
from sgpo_core.stages.subset import Subset
from sgpo_core.store.digests import file_digest

_ROW_FORMATS = (".csv", ".tsv", ".xlsx", ".json", ".jsonl")


@dataclass(frozen=True)
class GivenTable:
    path: Path

    def __post_init__(self) -> None:
        if not self.path.is_file():
            raise InputError(f"The table {self.path} does not exist.")

    def identity(self) -> str:
        return file_digest(self.path)

    def read(self, problems: Subset | None = None) -> pl.DataFrame:
        """Its rows for these problems. It may also cover those that data.limit leaves out."""
        table = _read_table(self.path)
        if problems is None:
            return table
        _require_known(table, self.path, problems.whole["problem_id"])
        if (table := table.join(problems.frame, on="problem_id", how="semi")).is_empty():
            raise InputError(f"{self.path} has none of the {len(problems.frame):,} problems that data.limit leaves.")
        return table


def _read_table(path: Path) -> pl.DataFrame:
    if path.suffix.lower() in _ROW_FORMATS:
        return checked_table(_from_rows(path), path)
    try:
        return checked_table(pl.read_parquet(path, glob=False), path)
    except (pl.exceptions.PolarsError, OSError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from None


def _require_known(table: pl.DataFrame, path: Path, problem_ids: pl.Series) -> None:
    if len(rows := (~table["problem_id"].is_in(problem_ids.implode())).arg_true()):
        raise InputError(
            f"{path}, row {rows[0] + 1}: no training problem has the id {table['problem_id'][rows[0]]!r} "
            f"({len(rows):,} such rows). `sgpo export --what table` writes the ids. Keep them as text in a spreadsheet."
        )


def _required(column: str) -> str | None:
    return next((name for name in REQUIRED if plain_name(name) == plain_name(column)), None)


def _from_rows(path: Path) -> pl.DataFrame:
    source = Source(path=str(path), problem_column=(REQUIRED[0],), answer_column=REQUIRED[1])

    def layout(names: tuple[str, ...]) -> Layout:
        return replace(layout_of(names, source), used=tuple(name for name in names if _required(name)), compared=names)

    rows = []
    with reading(path):
        for number, values in read_rows(path, request := Request(source, layout)):
            if values is None:
                raise InputError(f"{path}, {request.unit} {number}, repeats an earlier row.")
            rows.append({name: None if cell is None else str(cell).strip() or None for name, cell in values.items()})
    if not rows:
        raise InputError(f"{path} has no rows.")
    table = pl.DataFrame(rows, infer_schema_length=None)
    table = table.rename({name: own for name in table.columns if (own := _required(name)) and own not in table.columns})
    for name in (name for name in table.columns if name != REQUIRED[0]):
        cells = table[name].cast(pl.String).str.normalize("NFKC")
        numbers = (cells.str.replace(",", ".") if request.decimal_comma else cells).cast(pl.Float64, strict=False)
        if not len(bad := (numbers.is_null() & cells.is_not_null()).arg_true()):
            table = table.with_columns(numbers)
        elif name in REQUIRED:
            raise InputError(f"{path}, row {bad[0] + 1}: {name} must be a whole number, not {cells[bad[0]]!r}.")
    return table
