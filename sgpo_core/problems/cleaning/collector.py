"""One pass over a source's rows, keeping one candidate problem for each distinct row."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import polars as pl

from sgpo_core.config.data import Source
from sgpo_core.problems.cells import as_inline, as_json, as_text, is_content, jsonable, lookup, plain_name, structured
from sgpo_core.problems.chat import Chat, is_templated
from sgpo_core.problems.cleaning.answers import gold_in, options_in
from sgpo_core.problems.cleaning.choices import Options
from sgpo_core.problems.cleaning.golds import is_unfinished, rival_box, states
from sgpo_core.problems.cleaning.messages import messages_in, tidied
from sgpo_core.problems.cleaning.numerals import with_decimal_point
from sgpo_core.problems.cleaning.programs import with_named_tests, with_starter
from sgpo_core.problems.cleaning.questions import Question
from sgpo_core.problems.cleaning.readings import with_decimal_points, with_one_kind_of_option
from sgpo_core.problems.cleaning.selection import Selection
from sgpo_core.problems.cleaning.suites import ENTRY_POINTS, HOLDERS, REFERENCES, TESTS, require_suite
from sgpo_core.problems.cleaning.templates import layout_for, question_for, with_template
from sgpo_core.problems.cleaning.unused import is_picture, points_to, require_whole_problems, unused_parts
from sgpo_core.problems.columns import Layout, holds_working, layout_of, top_columns
from sgpo_core.problems.formats import reading
from sgpo_core.problems.formats.rows import TOO_DEEP, Malformed, Repeats, Request, Row, Values, check_limits, digest_of
from sgpo_core.problems.formats.text import checked, decoded
from sgpo_core.problems.problem_set import DROPPED, Needs, Unusable

MAX_PROBLEM_CHARACTERS = 200_000
# A file is refused when this many rows have gone by without the columns we need.
_PATIENCE = 1000
_TOTALS = ("total", "totals", "grand total", "subtotal")
_SPARE = "gold from a spare column"


class Candidate(NamedTuple):
    problem: str
    answer: str
    history: str | None = None
    columns: str | None = None
    reason: str | None = None
    record: str | None = None
    # Other readings of the gold, which only the whole column or the verifier can rule out.
    with_point: str | None = None
    by_position: str | None = None
    by_text: str | None = None
    rival_box: str | None = None


_CANDIDATES = pl.Schema({"row": pl.Int64} | dict.fromkeys(("file", *Candidate._fields), pl.String))


class Collector:
    _NAMING = "data.{role}_column"
    _NEEDS_A_PROBLEM = True

    def __init__(self, source: Source, needs: Needs) -> None:
        self.source, self.needs = source, needs
        self.notes: list[str] = []
        self.selection = Selection(source)
        self.read = 0
        self.filtered = 0
        self.columns: dict[str, dict[str, None]] = {"problem": {}, "answer": {}, "choices": {}}
        self.unused: dict[str, bool] = {}
        """Columns that look like part of the problem, and whether a problem points to each."""
        self.names: dict[str, None] = {}
        self._layout = lru_cache(maxsize=1024)(self._find_layout)
        self._repeats = Repeats()
        self._requests: dict[str | None, Request] = {}
        self._candidates: list[tuple[Any, ...]] = []

    def request(self, split: str | None = None) -> Request:
        """A fresh one for each file, with the split to look for inside it."""
        return Request(self.source.model_copy(update={"split": split}), self._layout, self.notes)

    def add(self, rows: Iterable[Row], request: Request, file: str | None) -> None:
        self._requests[file] = request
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
                self._add(values, number, file)
            except Malformed as error:
                raise Malformed(str(error), number, request.unit) from error
            except RecursionError as error:
                raise Malformed(TOO_DEEP, number, request.unit) from error
        if names:
            self._require_columns(tuple(names))
        if request.shared:
            used = {plain_name(name) for name in chain(*self.columns.values(), self.source.where)}
            left = {name: each for name, each in request.shared.items() if plain_name(name) not in used}
            stems = [name for name in self._layout(tuple(left)).problem if is_content(left.get(name))]
            self.unused = dict.fromkeys([*stems, *unused_parts(left, used, "")], False) | self.unused

    def candidates(self) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Of the rows that pass the filters, those that can be used and those that are dropped."""
        rows = self.selection.apply(pl.DataFrame(self._candidates, schema=_CANDIDATES, orient="row"))
        self.filtered += len(self._candidates) - rows.height
        # A `label` stands in for an `answer` that the whole file leaves empty, and not for one that a row lacks.
        rows = rows.with_columns(pl.col("reason").replace(_SPARE, "empty gold" if rows["reason"].has_nulls() else None))
        usable = rows.filter(pl.col("reason").is_null())
        usable = pl.concat([usable.clear(), *map(self._settled, usable.partition_by("file"))])
        if not (self.source.problem_column or self.needs.prompt.columns or self.needs.is_the_row):
            with reading(self.source.path):
                require_whole_problems(
                    usable, self.unused, list(self.columns["problem"]), bool(self.columns["choices"])
                )
        return with_template(self.needs.prompt, usable), rows.drop_nulls("reason").select(DROPPED.names())

    def _settled(self, rows: pl.DataFrame) -> pl.DataFrame:
        """One file's rows, with one reading of each gold."""
        request = self._requests[file := rows["file"][0]]
        with reading(f"{self.source.path}, {file}" if file else self.source.path):
            rows = with_decimal_points(rows, request, strict=self.needs.gold or self.needs.reads_gold)
            return with_one_kind_of_option(rows, request)

    def _find_layout(self, names: tuple[str, ...]) -> Layout:
        layout = layout_for(self.needs.prompt, layout_of(names, self.source), names)
        if self.needs.tests:
            # They stand for the gold where a header, or the rows within a document, are looked for.
            tests = tuple(name for name in names if plain_name(name) in TESTS)
            layout = replace(layout, answer=tests or layout.answer, compared=names)
        return replace(layout, used=names, compared=names) if self.needs.is_the_row else layout

    def _add(self, values: Values, number: int, file: str | None) -> None:
        layout = self._layout(tuple(values))
        if not self._repeats.is_new(digest_of(values, layout)):
            return
        check_limits(values)
        if self.selection.keeps(values):
            self._candidates.append((number, file, *self._candidate(self._prepared(values, layout), layout)))
        else:
            self.filtered += 1

    def _prepared(self, values: Values, layout: Layout) -> Values:
        for name in (*layout.problem, *layout.context, *layout.answer):
            # Some writers of Parquet store text as bytes.
            if isinstance(cell := values.get(name), bytes):
                values = values | {name: checked(decoded(io.BytesIO(cell), self.source.encoding).read())}
        return with_named_tests(values, self.source.answer_column) if self.needs.tests else values

    def _candidate(self, values: Values, layout: Layout) -> Candidate:
        text = ""
        try:
            question = question_for(self.needs.prompt, values, layout)
            text = question.text
            if len(text) > MAX_PROBLEM_CHARACTERS:
                text = text[:1000]
                raise Unusable("prompt too long")
            if not text and self._NEEDS_A_PROBLEM:
                is_chat = any(messages_in(lookup(values, path)) for path in layout.problem)
                raise Unusable("chat has no text from the user" if is_chat else "empty problem")
            if text.casefold().rstrip(":") in _TOTALS:
                raise Unusable("a spreadsheet's row of totals")
            self._require_text(values, layout)
            if self.needs.tests and not (layout.joined or self.needs.prompt.columns):
                text = with_starter(text, values)
            options = None if self.needs.tests else options_in(values, layout, question)
            text = options.after(text) if options else text
            gold, gold_column = self._gold(values, layout, question, options)
        except Unusable as error:
            gold = next(filter(None, (as_text(lookup(values, path)) for path in layout.answer)), "")
            return Candidate(text, gold[:1000], reason=str(error))
        cell = as_text(values.get(gold_column))
        # A column that held more than the gold, such as a worked solution, is still of use to a verifier.
        spent = {*question.columns, *([gold_column] if cell == gold else [])}
        spent -= {*layout.tools, layout.history, layout.code}
        others = as_json({name: value for name, value in values.items() if name not in spent})
        choices = (*layout.choices, *layout.distractors) if options else ()
        self._record(values, layout, replace(question, text=text), gold_column, choices)
        reason = None if options or gold_column in layout.answer or not self.needs.gold else _SPARE
        chat, record = self._chat(question, gold, gold_column).dump(), self._whole_row(values, question, gold_column)
        found = Candidate(text, gold, chat, others, reason, record)
        if not gold_column or layout.code or layout.distractors:
            return found
        return self._with_other_readings(found, lookup(values, gold_column), options)

    def _with_other_readings(self, found: Candidate, cell: Any, options: Options | None) -> Candidate:
        if options:
            by_position, by_text = options.readings(as_text(cell))
            return found._replace(by_position=by_position, by_text=by_text)
        # The point of a cell that is typed as a number never separates thousands.
        if isinstance(cell, str) or "," in found.answer:
            found = found._replace(with_point=with_decimal_point(found.answer))
        solution = messages[-1]["content"] if (messages := messages_in(cell)) else cell
        if self.needs.gold and isinstance(structured(solution), str):
            found = found._replace(rival_box=rival_box(solution, found.answer))
        return found

    def _gold(self, values: Values, layout: Layout, question: Question, options: Options | None) -> tuple[str, str]:
        """With its column. Where none is needed, a cell that gives no clean gold is taken as it is."""
        if self.needs.tests:
            require_suite(jsonable(values), self.needs)
            return "", ""
        try:
            return gold_in(values, layout, question, options)
        except Unusable:
            if self.needs.gold:
                raise
        cells = ((lookup(values, path), path) for path in layout.answer)
        return next(((as_inline(cell), path) for cell, path in cells if not messages_in(cell)), ("", ""))

    def _whole_row(self, values: Values, question: Question, gold_column: str) -> str | None:
        if not (self.needs.whole_rows or self.needs.prompt.columns):
            return None
        self.names |= dict.fromkeys(values)
        is_chat = any(messages_in(lookup(values, path)) for path in question.columns)
        return as_json(
            {"columns": values, "gold": lookup(values, gold_column) if gold_column else None, "is_chat": is_chat}
        )

    def _record(self, values: Values, layout: Layout, question: Question, answer: str, choices: Sequence[str]) -> None:
        """Which columns this row used, and which it left out."""
        asked = (*question.columns, *self.needs.prompt.columns)
        for role, names in (("problem", asked), ("answer", filter(None, [answer])), ("choices", choices)):
            self.columns[role] |= dict.fromkeys(names)
        used = {*asked, *layout.problem, *layout.answer, *choices, *self.source.where}
        used |= {*REFERENCES, *TESTS, *ENTRY_POINTS, *HOLDERS} if self.needs.tests else set()
        said = "\n".join([*(message["content"] for message in question.chat.before), question.text])
        if not self.needs.is_the_row:
            for name in unused_parts(values, set(map(plain_name, used)), said):
                self.unused[name] = self.unused.get(name) or points_to(name, said)
        if is_templated(question.text):
            self.notes.append(
                "Problems that are in a chat template already are used as written, without the prompt settings."
            )

    def _chat(self, question: Question, gold: str, gold_column: str) -> Chat:
        """What the prompt keeps of a chat. The assistant's last message stays if it only begins an answer."""
        chat = question.chat
        if self.source.strip is True:
            chat = replace(chat, before=[message for message in chat.before if message["role"] != "system"])
        if not (after := tidied(chat.after)) or after[-1]["role"] != "assistant":
            return replace(chat, after=after)
        last, whole_chat = after[-1]["content"], any(map(holds_working, question.columns))
        if "tool_calls" not in after[-1] and (is_unfinished(last) or not (whole_chat or states(last, gold))):
            return replace(chat, after=[*after[:-1], chat.after[-1]])
        if gold_column not in question.columns:
            self.notes.append("The assistant's replies that end some chats are left out of the prompts.")
        return replace(chat, after=[])

    def _require_text(self, values: Values, layout: Layout) -> None:
        if not layout.joined and any(is_picture(values[name]) for name in layout.pictures):
            raise Unusable("problem needs a picture or a recording")

    def _require_columns(self, names: tuple[str, ...]) -> None:
        source, layout = self.source, self._layout(names)
        has = f"Its columns are: {', '.join(repr(name[:40]) for name in names[:40])}."
        named = (*source.problem_column, source.answer_column, *source.choices_column, *source.where)
        for path in filter(None, (*named, *self.needs.prompt.columns)):
            if not top_columns(path, names):
                raise Malformed(f"there is no column {path!r}. {has}")
        roles = ("problem", layout.problem, self._NEEDS_A_PROBLEM), ("answer", layout.answer, self.needs.gold)
        for role, found, is_needed in roles:
            if is_needed and not found:
                raise Malformed(
                    f"no column looks like the {role}. {has} Name it with {self._NAMING.format(role=role)}."
                )
