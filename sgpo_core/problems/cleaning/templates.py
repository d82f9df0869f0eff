"""Problems that a template makes from several columns. The filled template is then the problem's text."""

import json
from dataclasses import replace

import polars as pl

from sgpo_core.config.prompt import PromptSettings
from sgpo_core.problems.cells import as_inline, lookup
from sgpo_core.problems.chat import Chat
from sgpo_core.problems.cleaning.questions import Question, question_in
from sgpo_core.problems.columns import Layout, top_columns
from sgpo_core.problems.formats.rows import Values
from sgpo_core.problems.problem_set import Unusable
from sgpo_core.text import filled


def layout_for(prompt: PromptSettings, layout: Layout, names: tuple[str, ...]) -> Layout:
    """A column that the template places is put nowhere else, and tells rows apart."""
    if not (own := tuple(name for path in prompt.columns for name in top_columns(path, names))):
        return layout
    layout = replace(layout, used=(*layout.used, *own), compared=(*layout.compared, *own))
    if "{problem}" not in prompt.template:
        return replace(layout, problem=own, joined=True, context=(), choices=(), distractors=(), code="")
    context = tuple(name for name in layout.context if name not in own)
    return replace(layout, context=context, choices=() if set(own) & set(layout.choices) else layout.choices)


def question_for(prompt: PromptSettings, values: Values, layout: Layout) -> Question:
    """Without `{problem}`, the columns' values stand in for it while rows are selected."""
    cells = {path: as_inline(lookup(values, path)) for path in prompt.columns}
    if empty := [path for path, text in cells.items() if not text]:
        raise Unusable(f"empty {empty[0]}, which prompt.columns names")
    if "{problem}" in prompt.template:
        return question_in(values, layout)
    return Question("\n".join(cells.values()), Chat())


def with_template(prompt: PromptSettings, rows: pl.DataFrame) -> pl.DataFrame:
    def text(problem: str, record: str) -> str:
        values = json.loads(record)["columns"]
        cells = {path: as_inline(lookup(values, path)) for path in prompt.columns}
        return problem and filled(prompt.template, cells | {"problem": problem})

    if not prompt.columns:
        return rows
    return rows.with_columns(
        problem=pl.Series([text(*row) for row in rows["problem", "record"].rows()], dtype=pl.String)
    )
