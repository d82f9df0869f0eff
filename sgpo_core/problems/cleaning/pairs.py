"""Rows as prompts with whole answers, where the problem reader would keep only the gold."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sgpo_core.problems.cleaning.cells import as_json, as_text, lookup, plain_name, structured
from sgpo_core.problems.cleaning.chat import Chat, chat_of
from sgpo_core.problems.cleaning.collector import Collector
from sgpo_core.problems.cleaning.columns import Layout, holds_working
from sgpo_core.problems.cleaning.fields import Question, gold_in, options_in, question_in
from sgpo_core.problems.formats.rows import Malformed, Request, Values
from sgpo_core.problems.problem_set import Unusable

# A written-out answer comes before a bare result.
_WRITTEN = (("completion", "response", "output"), ("solution",))
_EARLIER = ("system", "systemprompt", "history")
_TOOLS = {"tool", "function", "function_call", "observation", "ipython"}


class PairCollector(Collector):
    _NAMING = '{{path = "…", {role}_column = "…"}}'

    def _find_layout(self, names: tuple[str, ...]) -> Layout:
        layout = super()._find_layout(names)
        for rivals in () if layout.answer_named else _WRITTEN:
            if found := tuple(name for name in names if plain_name(name) in rivals):
                layout = replace(layout, answer=found)
                break
        more = (name for name in names if name in layout.answer or plain_name(name) in _EARLIER)
        return replace(layout, used=tuple(dict.fromkeys((*layout.used, *more))))

    def _candidate(
        self, values: Values, layout: Layout, number: int, request: Request, file: str | None
    ) -> tuple[Any, ...]:
        try:
            question = question_in(values, layout)
            replies = {path: chat for path in layout.answer if (chat := _reply(lookup(values, path))).reply}
            if len({chat.reply for chat in replies.values()}) > 1:
                raise Malformed(f"{' and '.join(replies)} compete as the answer. Name one with answer_column.")
            column, chat = next(iter(replies.items()), ("", Chat([], "", "")))
            if chat.question:
                # A reply answers its own chat's last question, whatever another column asks.
                question = Question(chat.question, chat.history, [column])
            text, answer = question.text, chat.reply
            if text and answer and (options := options_in(values, layout, question)):
                text = options.after(text)
                if not holds_working(column):
                    answer, _ = gold_in(values, layout, options, decimal_comma=request.decimal_comma)
            history = question.history or _earlier_turns(values)
        except Unusable as error:
            return "", "", None, number, file, None, str(error)
        reason = "empty problem" if not text else "empty answer" if not answer else None
        if reason is None:
            self.columns["problem"] |= dict.fromkeys(question.columns)
            self.columns["answer"][column] = None
        return text, answer, None, number, file, as_json(history) if history else None, reason


def _reply(value: Any) -> Chat:
    if messages := _messages(value):
        # A chat that holds only the assistant's turn has no question to come after.
        chat = chat_of([{"role": "user", "content": ""}, *messages])
        assert chat is not None
        if _TOOLS & set(chat.replying):
            raise Unusable("answer calls a tool")
        return chat
    if isinstance(value, list | dict):
        raise Unusable("answer is not text")
    text = as_text(value)
    # The indentation of code, or the space before a sentence's next word, is part of the answer.
    indentation = value[: len(value) - len(value.lstrip(" \t"))] if text and isinstance(value, str) else ""
    return Chat([], "", indentation + text)


def _messages(value: Any) -> list[Any]:
    """Empty unless each item names its speaker, so that an answer which is JSON stays text."""
    items = structured(value)
    if not isinstance(items, list):
        return []
    return items if all(isinstance(i, dict) and (lookup(i, "role") or lookup(i, "from")) for i in items) else []


def _earlier_turns(values: Values) -> list[dict[str, str]]:
    """From the columns `system` and `history`. A history is a chat, or a list of questions with their answers."""
    system = as_text(lookup(values, "system") or lookup(values, "system_prompt"))
    turns = [{"role": "system", "content": system}] if system else []
    history = lookup(values, "history")
    if isinstance(history, str):
        with suppress(ValueError):
            history = json.loads(history)
    if messages := _messages(history):
        chat = chat_of([*messages, {"role": "user", "content": ""}])
        return turns + (chat.history if chat else [])
    for turn in history if isinstance(history, list) else filter(None, [as_text(history)]):
        if not isinstance(turn, list) or len(turn) != 2:
            raise Unusable("history is not a list of turns")
        turns += [{"role": "user", "content": as_text(turn[0])}, {"role": "assistant", "content": as_text(turn[1])}]
    return turns
