"""Rows as prompts with whole answers, where the problem reader would keep only the gold."""

from dataclasses import replace
from typing import Any

from sgpo_core.problems.cells import as_text, lookup, plain_name
from sgpo_core.problems.cleaning.answers import gold_in, options_in
from sgpo_core.problems.cleaning.collector import Candidate, Collector
from sgpo_core.problems.cleaning.messages import messages_in, tidied
from sgpo_core.problems.cleaning.questions import asked
from sgpo_core.problems.cleaning.templates import question_for
from sgpo_core.problems.columns import SYSTEM, Layout, holds_working
from sgpo_core.problems.formats.rows import Malformed, Values
from sgpo_core.problems.problem_set import Unusable

# A written-out answer comes before a bare result.
_WRITTEN = (("completion", "response", "output"), ("solution",))


class PairCollector(Collector):
    _NAMING = '{{path = "…", {role}_column = "…"}}'

    def _find_layout(self, names: tuple[str, ...]) -> Layout:
        layout = super()._find_layout(names)
        for rivals in () if layout.answer_named else _WRITTEN:
            if found := tuple(name for name in names if plain_name(name) in rivals):
                layout = replace(layout, answer=found)
                break
        more = [name for name in names if name in layout.answer or plain_name(name) in SYSTEM]
        return replace(layout, used=(*layout.used, *more), compared=(*layout.compared, *more))

    def _candidate(self, values: Values, layout: Layout) -> Candidate:
        try:
            self._require_text(values, layout)
            question = question_for(self.needs.prompt, values, layout)
            replies = {path: reply for path in layout.answer if (reply := _reply(lookup(values, path)))}
            if len(set(replies.values())) > 1:
                raise Malformed(f"{' and '.join(replies)} compete as the answer. Name one with answer_column.")
            column, answer = next(iter(replies.items()), ("", ""))
            if messages_in(cell := lookup(values, column)) and (own := asked(cell)).text:
                # A reply answers its own chat's last question, whatever another column asks.
                chat = replace(question.chat, before=own.chat.before or question.chat.before)
                question = replace(own, chat=chat, columns=(column,))
            text, options = question.text, None
            if text and answer and (options := options_in(values, layout, question)):
                text = options.after(text)
                if not holds_working(column):
                    answer, _ = gold_in(values, layout, question, options)
            if not text or not answer:
                return Candidate(text, answer, reason="empty answer" if text else "empty problem")
            before = question.chat.before
            if as_text(values.get(layout.history)) not in ("", "[]") and not before:
                raise Unusable("history is not a list of turns")
        except Unusable as error:
            return Candidate("", "", reason=str(error))
        if not any(message["role"] == "system" for message in before):
            before = [*tidied([{"role": "system", "content": lookup(values, name)} for name in SYSTEM])[:1], *before]
        # The results of tools belong to the prompt, unless the answer is the same chat's own reply.
        after = tidied(question.chat.after) if column not in question.columns else []
        chat = replace(question.chat, before=before, after=after if after and after[-1]["role"] == "tool" else [])
        self._record(values, layout, replace(question, text=text, chat=chat), column, layout.choices if options else ())
        return Candidate(text, answer, chat.dump(), record=self._whole_row(values, question, column))


def _reply(value: Any) -> str:
    if messages_in(value):
        replying = asked(value).chat.after
        if any(message["role"] == "tool" or "tool_calls" in message for message in replying):
            raise Unusable("answer calls a tool")
        return as_text(replying[-1]["content"]) if replying else ""
    if isinstance(value, list | dict):
        raise Unusable("answer is not text")
    text = as_text(value)
    # The indentation of code, or the space before a sentence's next word, is part of the answer.
    return value[: len(value) - len(value.lstrip(" \t"))] + text if text and isinstance(value, str) else text
