"""Rows as prompts with whole answers, where the problem reader would keep only the gold."""

from dataclasses import replace
from typing import Any

from sgpo_core.problems.cells import as_json, as_text, lookup, plain_name
from sgpo_core.problems.chat import chat_of
from sgpo_core.problems.collector import Collector
from sgpo_core.problems.columns import Layout
from sgpo_core.problems.fields import question_in
from sgpo_core.problems.problem_set import Unusable
from sgpo_core.problems.readers.rows import Malformed, Request, Values

# A written-out answer comes before a bare result.
_WRITTEN = (("completion", "response", "output"), ("solution",))


class PairCollector(Collector):
    _NAMING = '{{path = "…", {role}_column = "…"}}'

    def _find_layout(self, names: tuple[str, ...]) -> Layout:
        layout = super()._find_layout(names)
        for rivals in () if layout.answer_named else _WRITTEN:
            if found := tuple(name for name in names if plain_name(name) in rivals):
                return replace(layout, answer=found, used=tuple(dict.fromkeys((*layout.used, *found))))
        return layout

    def _candidate(
        self, values: Values, layout: Layout, number: int, request: Request, file: str | None
    ) -> tuple[Any, ...]:
        try:
            question = question_in(values, layout)
            answers = {path: text for path in layout.answer if (text := _reply(lookup(values, path), path))}
        except Unusable as error:
            return "", "", None, number, file, None, str(error)
        if len(set(answers.values())) > 1:
            raise Malformed(f"{' and '.join(answers)} compete as the answer. Name one with answer_column.")
        column, answer = next(iter(answers.items()), ("", ""))
        reason = "empty problem" if not question.text else "empty answer" if not answer else None
        if reason is None:
            self.columns["problem"] |= dict.fromkeys(question.columns)
            self.columns["answer"][column] = None
        history = as_json(question.history) if question.history else None
        return question.text, answer, None, number, file, history, reason


def _reply(value: Any, path: str) -> str:
    if isinstance(value, list | dict) or plain_name(path) in ("messages", "conversation", "conversations"):
        # A chat that holds only the assistant's turn has no question to come after.
        chat = chat_of(value) and chat_of(
            [{"role": "user", "content": ""}, *value] if isinstance(value, list) else value
        )
        if not chat:
            raise Unusable("answer is not text")
        return chat.reply
    return as_text(value)
