"""One pass over a source's rows, keeping one candidate problem for each distinct row."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import polars as pl

from sgpo_core.config.data import Source
from sgpo_core.problems.cleaning.cells import as_json, as_text, lookup
from sgpo_core.problems.cleaning.columns import Layout, layout_of, top_columns
from sgpo_core.problems.cleaning.fields import gold_in, options_in, question_in
from sgpo_core.problems.cleaning.selection import Selection
from sgpo_core.problems.formats.rows import TOO_DEEP, Malformed, Repeats, Request, Row, Values, check_limits
from sgpo_core.problems.problem_set import PROBLEMS, Unusable

MAX_PROBLEM_CHARACTERS = 200_000
# A file is refused when this many rows have gone by without the columns we need.
_PATIENCE = 1000
_CANDIDATES = pl.Schema(
    {name: kind for name, kind in PROBLEMS.items() if name != "problem_id"} | {"reason": pl.String()}
)


class Collector:
    _NAMING = "data.{role}_column"

    def __init__(self, source: Source, notes: list[str]) -> None:
        self.source = source
        self.notes = notes
        self.selection = Selection(source)
        self.read = 0
        self.filtered = 0
        self.columns: dict[str, dict[str, None]] = {"problem": {}, "answer": {}, "choices": {}}
        self._layout = lru_cache(maxsize=1024)(self._find_layout)
        self._repeats = Repeats()
        self._candidates: list[tuple[Any, ...]] = []

    def request(self, split: str | None = None) -> Request:
        """A fresh one for each file, with the split to look for inside it."""

        def header_score(names: Sequence[str]) -> int:
            layout = self._layout(tuple(names))
            return bool(layout.problem) + bool(layout.answer)

        source = self.source.model_copy(update={"split": split})
        return Request(source, lambda names: self._layout(tuple(names)).used, header_score, self.notes)

    def add(self, rows: Iterable[Row], request: Request, file: str | None) -> None:
        names: dict[str, None] = {}
        start = self.read
        for number, values in rows:
            self.read += 1
            if values is None:
                continue
            if self.read - start <= _PATIENCE:
                names |= dict.fromkeys(values)
            elif names:
                self._require_columns(tuple(names))
                names = {}
            try:
                self._add(values, number, request, file)
            except Malformed as error:
                raise Malformed(str(error), number, request.unit) from error
            except RecursionError as error:
                raise Malformed(TOO_DEEP, number, request.unit) from error
        if names:
            self._require_columns(tuple(names))

    def candidates(self) -> pl.DataFrame:
        """The rows that pass the filters; `reason` is set on those that cannot be used."""
        rows = self.selection.apply(pl.DataFrame(self._candidates, schema=_CANDIDATES, orient="row"))
        self.filtered += len(self._candidates) - rows.height
        return rows

    def _find_layout(self, names: tuple[str, ...]) -> Layout:
        return layout_of(names, self.source)

    def _add(self, values: Values, number: int, request: Request, file: str | None) -> None:
        layout = self._layout(tuple(values))
        if self._repeats.seen(values, layout.used or tuple(values)):
            return
        check_limits(values)
        if self.selection.keeps(values):
            self._candidates.append(self._candidate(values, layout, number, request, file))
        else:
            self.filtered += 1

    def _candidate(
        self, values: Values, layout: Layout, number: int, request: Request, file: str | None
    ) -> tuple[Any, ...]:
        text, history, others, reason = "", None, None, None
        try:
            question = question_in(values, layout)
            text = question.text
            if len(text) > MAX_PROBLEM_CHARACTERS:
                text = text[:1000]
                raise Unusable("prompt too long")
            if not text:
                raise Unusable("empty problem")
            options = options_in(values, layout, question)
            text = options.after(text) if options else text
            gold, gold_column = gold_in(values, layout, options, decimal_comma=request.decimal_comma)
        except Unusable as error:
            reason = str(error)
            gold = next(filter(None, (as_text(lookup(values, path)) for path in layout.answer)), "")[:1000]
        else:
            if question.history and self.source.strip is not True:
                history = as_json(question.history)
            # A column that held more than the gold, such as a worked solution, is still of use to a verifier.
            spent = {*question.columns, *([gold_column] if as_text(values.get(gold_column)) == gold else [])}
            others = as_json({name: value for name, value in values.items() if name not in spent})
            self.columns["problem"] |= dict.fromkeys(question.columns)
            self.columns["answer"][gold_column] = None
            self.columns["choices"] |= dict.fromkeys((*layout.choices, *layout.distractors) if options else ())
        return text, gold, others, number, file, history, reason

    def _require_columns(self, names: tuple[str, ...]) -> None:
        source, layout = self.source, self._layout(names)
        has = f"Its columns are: {', '.join(repr(name[:40]) for name in names[:40])}."
        for path in filter(None, (*source.problem_column, source.answer_column, *source.where)):
            if not top_columns(path, names):
                raise Malformed(f"there is no column {path!r}. {has}")
        for role, found in (("problem", layout.problem), ("answer", layout.answer)):
            if not found:
                raise Malformed(
                    f"no column looks like the {role}. {has} Name it with {self._NAMING.format(role=role)}."
                )
