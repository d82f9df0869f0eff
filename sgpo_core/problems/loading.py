"""From a source to its clean, distinct problems."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import copy_context
from dataclasses import replace
from pathlib import Path

import polars as pl

from sgpo_core.config.data import GYM, EvalSource, Reading, Source, TrainSource
from sgpo_core.config.prompt import PromptSettings
from sgpo_core.errors import InputError
from sgpo_core.problems.chat import Chat
from sgpo_core.problems.cleaning.collector import Collector
from sgpo_core.problems.cleaning.golds import is_object
from sgpo_core.problems.cleaning.holdout import held_out, trained_on
from sgpo_core.problems.cleaning.numerals import comparable
from sgpo_core.problems.cleaning.pairs import PairCollector
from sgpo_core.problems.cleaning.programs import UNCLEAR_RESULTS, as_programming_tasks
from sgpo_core.problems.cleaning.unused import telling_apart, warning
from sgpo_core.problems.formats import read_rows, reading
from sgpo_core.problems.formats.rows import MAX_ROW_SIZE_WITH_TESTS, ROW_LIMIT
from sgpo_core.problems.problem_set import PROBLEMS, Needs, ProblemSet, drop, problem_id, spacing
from sgpo_core.problems.sources import builtin, gym, hub
from sgpo_core.problems.sources.files import is_hub_name, local_files

AcceptsGolds = Callable[[Sequence[str]], list[bool]]
EqualGolds = Callable[[Sequence[tuple[str, str]]], list[bool]]

# Golds are compared in pairs. A problem with more than this many has conflicting ones.
_MAX_GOLDS = 16
_READING_SETTING = re.compile(rf"(?<![\w/.-])data\.({'|'.join(Reading.model_fields)})\b")


def load_problems(
    source: Source,
    seed: int,
    accepts_golds: AcceptsGolds,
    equal_golds: EqualGolds | None = None,
    needs: Needs | None = None,
) -> ProblemSet:
    """Read, filter and clean. The verifier says which golds it accepts as their own answer, and which pairs are equal.

    A source that leaves no problem at all is an InputError.
    """
    collector, context = Collector(source, needs or Needs()), copy_context()
    if collector.needs.tests:
        context.run(ROW_LIMIT.set, MAX_ROW_SIZE_WITH_TESTS)
    with _advising_its_own_table(source) if isinstance(source, EvalSource) else nullcontext():
        context.run(_filled, collector, seed)
        found = _as_set(collector, *_cleaned(collector, accepts_golds, equal_golds))
    if isinstance(source, TrainSource) and source.holdout:
        return _one_side(found, source, seed, by_text=not collector.needs.is_the_row)
    return found


def load_pairs(source: Source, prompt: PromptSettings | None = None) -> ProblemSet:
    """Prompts with whole answers to imitate, in `answer`. A prompt may have several."""
    with _advising_its_own_table(source):
        collector = _filled(PairCollector(source, Needs(prompt or PromptSettings())), 0)
        rows, dropped = collector.candidates()
    rows = rows.unique(["problem", "history", "answer"], keep="first", maintain_order=True)
    ids = pl.Series([problem_id(text) for text in rows["problem"]], dtype=pl.String)
    return _as_set(collector, rows.with_columns(problem_id=ids).select(PROBLEMS.names()), dropped)


@contextmanager
def _advising_its_own_table(source: Source) -> Iterator[None]:
    """The settings under `data` are for training alone. Its encoding or its commas would garble a public benchmark."""
    try:
        yield
    except InputError as error:
        if not (named := _READING_SETTING.search(str(error))):
            raise
        advice = f'Set it in a table in place of this path: {{path = "{source.path}", {named[1]} = …}}.'
        raise InputError(" ".join([_READING_SETTING.sub(r"`\1`", str(error)), advice])) from error


def _one_side(whole: ProblemSet, source: TrainSource, seed: int, *, by_text: bool) -> ProblemSet:
    """The holdout, or what is left to train on."""
    held = held_out(whole.problems, source.holdout, seed)
    if source.is_holdout:
        # The rows that were dropped belong to the training source, which reports them.
        kept, dropped = whole.problems.filter(held), whole.dropped.clear()
        return replace(whole, problems=kept, dropped=dropped, read=len(kept), filtered=0, notes=(), warnings=())
    kept = whole.problems.filter(trained_on(whole.problems, held, by_text))
    gone = len(whole.problems) - len(kept)
    note = f"{held.sum():,} problems are held out, and {gone - held.sum():,} twins of them stay out of training."
    return replace(whole, problems=kept, filtered=whole.filtered + gone, notes=(*whole.notes, note))


def _filled(collector: Collector, seed: int) -> Collector:
    source, notes = collector.source, collector.notes
    if source.path.startswith(builtin.PREFIX):
        collector.add(enumerate(builtin.generate(source.path, seed), 1), collector.request(), None)
        return collector
    if source.path.startswith(GYM):
        collector.add(enumerate(gym.generate(source, seed, notes), 1), collector.request(), None)
        # Its metadata is for the scorer.
        collector.unused.clear()
        return collector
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
    return collector


def _as_set(collector: Collector, problems: pl.DataFrame, dropped: pl.DataFrame) -> ProblemSet:
    columns = {role: list(names) for role, names in collector.columns.items() if names}
    warnings = tuple(dict.fromkeys(warning(name, columns.get("problem", [])) for name in collector.unused))
    notes = tuple(dict.fromkeys(collector.notes))
    result = ProblemSet(problems, dropped, collector.read, collector.filtered, columns, notes, warnings)
    result = replace(result, names=tuple(collector.names))
    if problems.is_empty():
        counts = result.reasons | ({"filtered out": result.filtered} if result.filtered else {})
        causes = "".join(f"; {reason}: {count}" for reason, count in counts.items())
        hints = collector.selection.explain() + "".join(f" {each}" for each in warnings)
        raise InputError(f"{collector.source.path} has no usable problem (rows: {result.read}{causes}).{hints}")
    return result


def _cleaned(
    collector: Collector, accepts_golds: AcceptsGolds, equal_golds: EqualGolds | None
) -> tuple[pl.DataFrame, pl.DataFrame]:
    rows, dropped = collector.candidates()
    rows, dropped = drop(rows, dropped, rows["problem"] == "", "empty problem")
    if collector.needs.tests and collector.needs.whole_rows:
        with reading(collector.source.path):
            is_column_named = bool(collector.source.problem_column or collector.needs.prompt.columns)
            rows, unclear = as_programming_tasks(rows, is_column_named)
        rows, dropped = drop(rows, dropped, unclear, UNCLEAR_RESULTS)
    if equal_golds:
        reason = "solution boxes several results, and marks none as final"
        rows, dropped = drop(rows, dropped, _has_other_result(rows, equal_golds), reason)
    rows = rows.with_columns(
        problem_id=_row_ids(rows) if collector.needs.is_the_row else _ids(rows),
        gold=pl.Series([comparable(gold) for gold in rows["answer"]], dtype=pl.String),
    ).unique(["problem_id", "gold"], keep="first", maintain_order=True)
    rows = _without_equal_golds(rows, equal_golds) if equal_golds else rows
    conflicts = rows["problem_id"].is_duplicated()
    collector.unused |= dict.fromkeys(telling_apart(rows.filter(conflicts)), False)
    rows, dropped = drop(rows, dropped, conflicts, "conflicting golds")
    golds = rows["answer"].unique(maintain_order=True).to_list()
    refused = [gold for gold, accepted in zip(golds, accepts_golds(golds), strict=True) if not accepted]
    objects = list(filter(is_object, refused))
    reason = "gold is an object, which needs a reward.verifier of your own, or data.answer_column to name one key"
    rows, dropped = drop(rows, dropped, rows["answer"].is_in(objects), reason)
    rows, dropped = drop(rows, dropped, rows["answer"].is_in(refused), "gold does not accept itself")
    return rows.select(*PROBLEMS.names(), *(["record"] if collector.needs.whole_rows else [])), dropped


def _has_other_result(rows: pl.DataFrame, equal_golds: EqualGolds) -> pl.Series:
    """A solution may also box one result twice, as a fraction and as a decimal."""
    pairs = rows.select("answer", "rival_box")
    rivals = pairs.drop_nulls().unique(maintain_order=True).rows()
    differing = {pair for pair, equal in zip(rivals, equal_golds(rivals), strict=True) if not equal}
    return pl.Series([pair in differing for pair in pairs.iter_rows()], dtype=pl.Boolean)


def _without_equal_golds(rows: pl.DataFrame, equal_golds: EqualGolds) -> pl.DataFrame:
    """5 equals both 5 cm and 5 km. So that order does not matter, golds merge only if they equal the same ones."""
    versions = rows.select("problem_id", "answer").with_row_index()
    versions = versions.filter(pl.len().over("problem_id").is_between(2, _MAX_GOLDS))
    pairs = versions.join(versions, on="problem_id").filter(pl.col("index") < pl.col("index_right"))
    equal = pl.Series(equal_golds(pairs.select("answer", "answer_right").rows()), dtype=pl.Boolean)
    links = pairs.filter(equal).select("index", "index_right").rows()
    equals = {index: {index} for index in versions["index"]}
    for one, other in links:
        equals[one].add(other)
        equals[other].add(one)
    return rows.filter(~pl.int_range(pl.len()).is_in([other for one, other in links if equals[one] == equals[other]]))


def _ids(rows: pl.DataFrame) -> pl.Series:
    """By the text alone, unless it ends several chats or has several spacings of its code: then those count too."""
    ids = _told_apart(pl.Series(map(problem_id, rows["problem"]), dtype=pl.String), rows["history"])
    texts = zip(rows["problem"], rows["history"], ids.is_duplicated(), strict=True)
    spaces = (_spacing(text, Chat.load(chat)) if repeated else "" for text, chat, repeated in texts)
    return _told_apart(ids, pl.Series(spaces, dtype=pl.String))


def _row_ids(rows: pl.DataFrame) -> pl.Series:
    records = (json.dumps(json.loads(record)["columns"], sort_keys=True).encode() for record in rows["record"])
    return pl.Series([problem_id(record.hex()) for record in records], dtype=pl.String)


def _told_apart(ids: pl.Series, more: pl.Series) -> pl.Series:
    rows = pl.DataFrame({"id": ids, "more": more})
    rows = rows.select("id", pl.when(pl.col("more").n_unique().over("id") > 1).then("more"))
    return pl.Series([problem_id(own + rest) if rest else own for own, rest in rows.rows()], dtype=pl.String)


def _spacing(text: str, chat: Chat) -> str:
    return spacing("\n".join([text, *(str(each.get("content")) for each in (*chat.before, *chat.after))]))
