"""From one row to a problem's text and its gold."""

from dataclasses import dataclass
from typing import Any

from sgpo_core.problems.cleaning.cells import as_text, lookup, plain_name, structured
from sgpo_core.problems.cleaning.chat import Chat, chat_of
from sgpo_core.problems.cleaning.choices import Options, options_of, shuffled
from sgpo_core.problems.cleaning.columns import Layout, holds_working
from sgpo_core.problems.cleaning.golds import gold_of
from sgpo_core.problems.cleaning.numerals import comparable
from sgpo_core.problems.formats.rows import Malformed, Values
from sgpo_core.problems.problem_set import Unusable
from sgpo_core.problems.prompts.instructions import unwrapped

_LONGEST_PLAIN_GOLD = 200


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
    path = min(found, key=lambda each: len(found[each].question))
    text = found[path].question
    if len(found) > 1 and not all(_only_wraps(each, chat.question, text) for each, chat in found.items()):
        raise _competing("problem", {each: chat.question for each, chat in found.items()})
    before = {each: part for each in layout.context if (part := _asked(values[each]).question) and part not in text}
    return Question(_joined([*before.values(), text]), found[path].history, [*before, path])


def options_in(values: Values, layout: Layout, question: Question) -> Options | None:
    if wrong := [text for name in layout.distractors if (text := as_text(values[name]))]:
        return shuffled(question.text, [*wrong, *(as_text(lookup(values, path)) for path in layout.answer[:1])])
    nested = [lookup(values, f"{path}.choices") for path in question.columns[-1:]]
    return options_of([values[name] for name in layout.choices] or nested)


def gold_in(values: Values, layout: Layout, options: Options | None, *, decimal_comma: bool) -> tuple[str, str]:
    """The gold, and the column that gave it."""
    golds: dict[str, str] = {}
    failure = Unusable("empty gold")
    for path in layout.answer:
        value = lookup(values, path)
        try:
            chat = chat_of(value) if holds_working(path) else None
            worked = not options and _may_be_working(path, value, layout)
            gold = gold_of(chat.reply if chat else value, worked=worked, decimal_comma=decimal_comma)
            if options and layout.distractors and as_text(value) in options.texts and gold:
                gold = options.letter_of_text(as_text(value))
            elif gold and options:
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


def _may_be_working(path: str, value: Any, layout: Layout) -> bool:
    """An `answer` may be the working too: when it is long, or stands next to a `final_answer`."""
    if holds_working(path):
        return True
    rivalled = len(layout.answer) > 1 and plain_name(path) == "answer"
    return not layout.answer_named and isinstance(value, str) and (rivalled or len(value) > _LONGEST_PLAIN_GOLD)


def _only_wraps(path: str, text: str, problem: str) -> bool:
    """Whether a rival column says the same, as a `prompt` that was made from the `problem` does."""
    if _squeezed(text) == _squeezed(problem):
        return True
    before, found, after = _squeezed(unwrapped(text)).partition(_squeezed(unwrapped(problem)) or problem)
    around = before + after
    return bool(found) and (not around or (plain_name(path) == "prompt" and not any(map(str.isdigit, around))))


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
