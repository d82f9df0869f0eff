"""From a source to its clean, distinct problems."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl

from sgpo_core.config.data import Source, TrainSource
from sgpo_core.errors import InputError
from sgpo_core.problems.cleaning.collector import Collector
from sgpo_core.problems.cleaning.holdout import held_out
from sgpo_core.problems.cleaning.numerals import comparable
from sgpo_core.problems.cleaning.pairs import PairCollector
from sgpo_core.problems.formats import read_rows, reading
from sgpo_core.problems.problem_set import DROPPED, PROBLEMS, ProblemSet, drop, problem_id
from sgpo_core.problems.sources import builtin, hub
from sgpo_core.problems.sources.files import is_hub_name, local_files

AcceptsGolds = Callable[[Sequence[str]], list[bool]]

# A list or a decimal comma? An option's number, an ion's charge, or an accountant's negative?
_UNCLEAR = r"^(?:-?\d+,\d+|\([\d.]+\)|[\d.]+-)$"


def load_problems(source: Source, seed: int, accepts_golds: AcceptsGolds) -> ProblemSet:
    """Read, filter and clean. `accepts_golds` says which golds the verifier would accept as their own answer.

    A source that leaves no problem at all is an InputError.
    """
    notes: list[str] = []
    collector = Collector(source, notes)
    _read_into(collector, seed)
    problems, dropped = _cleaned(collector.candidates(), accepts_golds)
    for gold in problems["answer"].filter(problems["answer"].str.contains(_UNCLEAR)).head(1):
        notes.append(f"Golds such as {gold} were left as written. Decimals need a point, negatives a leading minus.")
    found = _as_set(collector, problems, dropped)
    if not (isinstance(source, TrainSource) and source.holdout):
        return found
    kept = problems.filter(held_out(problems, source.holdout, seed) == source.is_holdout)
    if source.is_holdout:
        # The rows that were dropped belong to the training source, which reports them.
        return replace(found, problems=kept, dropped=dropped.clear(), read=len(kept), filtered=0, notes=())
    note = f"{len(problems) - len(kept):,} problems are held out as the benchmark, each with its variations."
    filtered = found.filtered + len(problems) - len(kept)
    return replace(found, problems=kept, filtered=filtered, notes=(*found.notes, note))


def load_pairs(source: Source) -> ProblemSet:
    """Prompts with whole answers to imitate, in `answer`. A prompt may have several."""
    collector = PairCollector(source, [])
    _read_into(collector, 0)
    rows = collector.candidates()
    dropped = rows.filter(pl.col("reason").is_not_null()).select(DROPPED.names())
    rows = rows.filter(pl.col("reason").is_null()).unique(
        ["problem", "history", "answer"], keep="first", maintain_order=True
    )
    ids = pl.Series([problem_id(text) for text in rows["problem"]], dtype=pl.String)
    return _as_set(collector, rows.with_columns(problem_id=ids).select(PROBLEMS.names()), dropped)


def _read_into(collector: Collector, seed: int) -> None:
    source, notes = collector.source, collector.notes
    if source.path.startswith(builtin.PREFIX):
        collector.add(enumerate(builtin.generate(source.path, seed), 1), collector.request(), None)
    else:
        files = hub.download(source, notes) if is_hub_name(source.path) else local_files(source, notes)
        root = Path(os.path.commonpath([file.absolute() for file in files]))
        inner_split = source.split if files == [Path(source.path).expanduser()] else None
        for file in files:
            request = collector.request(inner_split)
            shard = file.absolute().relative_to(root).as_posix() if len(files) > 1 else None
            with reading(file):
                collector.add(read_rows(file, request), request, shard)
            if inner_split and not request.has_splits:
                raise InputError(f"{file} has no splits. Unset `split`, or select rows by a column with `where`.")


def _as_set(collector: Collector, problems: pl.DataFrame, dropped: pl.DataFrame) -> ProblemSet:
    source, notes = collector.source, collector.notes
    columns = {role: list(names) for role, names in collector.columns.items() if names}
    result = ProblemSet(problems, dropped, collector.read, collector.filtered, columns, tuple(dict.fromkeys(notes)))
    if problems.is_empty():
        counts = result.reasons | ({"filtered out": result.filtered} if result.filtered else {})
        causes = "".join(f"; {reason}: {count}" for reason, count in counts.items())
        raise InputError(
            f"{source.path} has no usable problem (rows: {result.read}{causes}).{collector.selection.explain()}"
        )
    return result


def _cleaned(rows: pl.DataFrame, accepts_golds: AcceptsGolds) -> tuple[pl.DataFrame, pl.DataFrame]:
    dropped = rows.filter(pl.col("reason").is_not_null()).select(DROPPED.names())
    rows = rows.filter(pl.col("reason").is_null())
    rows, dropped = drop(rows, dropped, rows["problem"] == "", "empty problem")
    rows = rows.with_columns(
        problem_id=pl.Series([problem_id(text) for text in rows["problem"]], dtype=pl.String),
        gold=pl.Series([comparable(gold) for gold in rows["answer"]], dtype=pl.String),
    ).unique(["problem_id", "gold"], keep="first", maintain_order=True)
    rows, dropped = drop(rows, dropped, rows["problem_id"].is_duplicated(), "conflicting golds")
    golds = rows["answer"].unique(maintain_order=True).to_list()
    refused = [
        gold for gold, accepted in zip(golds, accepts_golds(golds) if golds else [], strict=True) if not accepted
    ]
    rows, dropped = drop(rows, dropped, rows["answer"].is_in(refused), "gold does not accept itself")
    return rows.select(PROBLEMS.names()), dropped
