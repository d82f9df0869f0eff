"""From one row to a problem's text and its gold."""

from dataclasses import dataclass
from typing import Any

from sgpo_core.problems.cells import as_text, lookup, structured
from sgpo_core.problems.chat import Chat, chat_of
from sgpo_core.problems.choices import Options
from sgpo_core.problems.columns import Layout, holds_working
from sgpo_core.problems.golds import comparable, gold_of
from sgpo_core.problems.problem_set import Unusable
from sgpo_core.problems.readers.rows import Malformed, Values


@dataclass(frozen=True)
class Question:
    text: str
    history: list[dict[str, str]]
    columns: list[str]


def question_in(values: Values, layout: Layout) -> Question:
    found = {path: chat for path in layout.problem if (chat := _asked(lookup(values, path))).question}
    if not found:
        # Alpaca's rows leave `input` empty when the instruction says it all.
        paths = [path for path in layout.context if path.lower() == "instruction"]
        return Question(_joined([as_text(values[path]) for path in paths]), [], paths)
    if layout.joined:
        history = [message for chat in found.values() for message in chat.history]
        return Question(_joined([chat.question for chat in found.values()]), history, list(found))
    # Rivals agree if the others only wrap the shortest, as a `prompt` made from a `problem` does.
    path = min(found, key=lambda each: len(found[each].question))
    text = found[path].question
    if len(found) > 1 and not all(_squeezed(text) in _squeezed(chat.question) for chat in found.values()):
        raise _competing("problem", {each: chat.question for each, chat in found.items()})
    before = {each: part for each in layout.context if (part := _asked(values[each]).question) and part not in text}
    return Question(_joined([*before.values(), text]), found[path].history, [*before, path])


def gold_in(values: Values, layout: Layout, options: Options | None, *, decimal_comma: bool) -> tuple[str, str]:
    """The gold, and the column that gave it."""
    golds: dict[str, str] = {}
    failure = Unusable("empty gold")
    for path in layout.answer:
        value = lookup(values, path)
        try:
            chat = chat_of(value) if holds_working(path) else None
            # Next to a `final_answer`, an `answer` may well be the working.
            worked = not options and (holds_working(path) or len(layout.answer) > 1)
            gold = gold_of(chat.reply if chat else value, worked=worked, decimal_comma=decimal_comma)
            if gold and options:
                # The cell may repeat an option's text, with the dollar signs that a gold loses.
                gold = as_text(value) if as_text(value) in options.texts else gold
                gold = options.letter(gold, is_number=isinstance(value, int))
            if gold:
                golds[path] = gold
        except Unusable as error:
            failure = error
    if not golds:
        raise failure
    if len(golds) > 1 and len(set(map(comparable, golds.values()))) > 1:
        raise _competing("answer", golds)
    return next((gold, path) for path, gold in golds.items())


def _asked(value: Any) -> Chat:
    if chat := chat_of(value):
        return chat
    if isinstance(value, list):
        return Chat([], "\n".join(map(as_text, value)), "")
    if isinstance(structured(value), dict):
        # ARC's own files nest the text. SciKnowEval's `prompt` is an object too, but holds no problem.
        value = next(filter(None, (lookup(value, name) for name in ("stem", "text", "content", "question"))), None)
    return Chat([], as_text(value), "")


def _joined(parts: list[str]) -> str:
    return ("\n\n" if any("\n" in part for part in parts) else " ").join(parts)


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _competing(role: str, found: dict[str, str]) -> Malformed:
    shown = " and ".join(f"{path!r} ({text[:40]!r})" for path, text in found.items())
    return Malformed(f"the columns {shown} compete for the {role}. Name one with data.{role}_column.")
