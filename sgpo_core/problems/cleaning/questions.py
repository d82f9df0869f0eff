"""From one row to a problem's text and the chat around it."""

from dataclasses import dataclass, replace
from typing import Any

from sgpo_core.problems.cells import as_lines, as_text, is_content, lookup, plain_name, structured
from sgpo_core.problems.chat import Chat, Message, is_templated
from sgpo_core.problems.cleaning.messages import messages_in, schemas_in, tidied, tools_in, turns_in
from sgpo_core.problems.cleaning.programs import problem_paths
from sgpo_core.problems.columns import PASSAGES, SYSTEM, Layout
from sgpo_core.problems.formats.rows import Malformed, Values
from sgpo_core.problems.prompts.instructions import unwrapped


@dataclass(frozen=True)
class Question:
    text: str
    chat: Chat
    """`after` holds all that follows the question, which may be a whole reply."""
    columns: tuple[str, ...] = ()


def question_in(values: Values, layout: Layout) -> Question:
    if layout.code:
        code, given = (as_text(values[name]) for name in (layout.code, layout.problem[0]))
        text = f"{code}\n\nInput: {given}\nWhat is the output?" if code else ""
        return Question(text, Chat(), (layout.code, layout.problem[0]))
    question = _joined_columns(values, layout) if layout.joined else _found_columns(values, layout)
    history = turns_in(values[layout.history]) if layout.history and not question.chat.before else []
    if history:
        question = Question(question.text, replace(question.chat, before=history), (*question.columns, layout.history))
    for path in layout.tools:
        if tools := (schemas_in if path in values else tools_in)(lookup(values, path)):
            return Question(question.text, replace(question.chat, tools=tools), (*question.columns, path))
    return question


def asked(value: Any, name: str = "") -> Question:
    """What one cell asks. In a chat, that is the user's last message."""
    chat = Chat()
    if messages := messages_in(value):
        last = max((index for index, each in enumerate(messages) if each["role"] == "user"), default=-1)
        chat = Chat(tidied(messages[: max(last, 0)]), messages[last + 1 :])
        value = messages[last]["content"] if last >= 0 else ""
    elif isinstance(inner := structured(value), dict) and plain_name(name) in ("question", "prompt", "problem"):
        # ARC's own files nest the text. SciKnowEval's `prompt` is an object too, but holds no problem.
        value = next(filter(None, (lookup(inner, key) for key in ("stem", "text", "content", "question"))), None)
    text = as_lines(value, table="table" in plain_name(name))
    # The line break after a template's "assistant" is part of the prompt.
    return Question(
        text + value[len(value.rstrip()) :] if isinstance(value, str) and is_templated(text) else text, chat
    )


def competing(role: str, found: dict[str, str]) -> Malformed:
    shown = " and ".join(f"{path!r} ({text[:40]!r})" for path, text in found.items())
    return Malformed(f"the columns {shown} compete for the {role}. Name one with data.{role}_column.")


def _asked_at(values: Values, path: str) -> Question:
    """A request to the Responses API keeps its system message beside its `input`."""
    question = asked(lookup(values, path), path)
    if path.endswith(".input") and (system := as_text(lookup(values, path.removesuffix("input") + "instructions"))):
        before = [{"role": "system", "content": system}, *question.chat.before]
        return replace(question, chat=replace(question.chat, before=before))
    return question


def _found_columns(values: Values, layout: Layout) -> Question:
    found = {path: each for path in problem_paths(values, layout) if (each := _asked_at(values, path)).text}
    if not found:
        # Alpaca's rows leave `input` empty when the instruction says it all.
        paths = tuple(path for path in layout.context if path.lower() == "instruction")
        return Question(_joined([as_text(values[path]) for path in paths]), Chat(), paths)
    path = min(found, key=lambda each: len(found[each].text))
    text = found[path].text
    if len(found) > 1 and not all(_only_wraps(name, each.text, text) for name, each in found.items()):
        raise competing("problem", {name: each.text for name, each in found.items()})
    # A `table` or an `article` may only name where the row came from.
    names = (name for name in layout.context if plain_name(name) in PASSAGES or is_content(values[name]))
    parts = {name: asked(values[name], name) for name in names}
    turns = {
        name: turns for name in parts if len(turns := turns_in(values[name]) if parts[name].chat.after else []) > 1
    }
    before = {name: part.text for name, part in parts.items() if name not in turns and part.text not in text}
    chat = replace(
        found[path].chat, before=[*(each for own in turns.values() for each in own), *found[path].chat.before]
    )
    return Question(_joined([*before.values(), text]), chat, (*turns, *before, path))


def _joined_columns(values: Values, layout: Layout) -> Question:
    """The columns that the user named. A system message, or a chat before the last column, gives earlier turns."""
    before: list[Message] = []
    found: dict[str, Question] = {}
    for path in layout.problem:
        value, is_last = lookup(values, path), path == layout.problem[-1]
        each = asked(value, path)
        if not is_last and plain_name(path) in SYSTEM:
            each = Question("", Chat(tidied([{"role": "system", "content": each.text}])))
        elif not is_last and (each.chat.after or path == layout.history):
            each = Question("", Chat(turns)) if (turns := turns_in(value)) else each
        if each.text or each.chat.before:
            before += each.chat.before
            found[path] = each
    return Question(
        _joined([one.text for one in found.values() if one.text]), Chat(before, each.chat.after), tuple(found)
    )


def _only_wraps(path: str, text: str, problem: str) -> bool:
    """Whether a rival column says the same, as a `prompt` that was made from the `problem` does."""
    if _squeezed(text) == _squeezed(problem):
        return True
    before, found, after = _squeezed(unwrapped(text)).partition(_squeezed(unwrapped(problem)) or problem)
    around = before + after
    return bool(found) and (not around or (plain_name(path) == "prompt" and not any(map(str.isdigit, around))))


def _joined(parts: list[str]) -> str:
    return ("\n\n" if any("\n" in part for part in parts) else " ").join(parts)


def _squeezed(text: str) -> str:
    return "".join(text.split())
