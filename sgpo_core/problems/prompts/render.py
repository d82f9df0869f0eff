"""From a problem's text to the token ids that the model sees."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import polars as pl
from jinja2 import TemplateError

from sgpo_core.config.prompt import PromptSettings
from sgpo_core.errors import InputError
from sgpo_core.problems.chat import Chat, Message, is_templated
from sgpo_core.problems.problem_set import ProblemSet, drop
from sgpo_core.problems.prompts.instructions import has_instruction, without_instruction
from sgpo_core.problems.prompts.template import templated
from sgpo_core.problems.prompts.tools import describing, function_of, made_visible, shows_tools

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BATCH = 1024
_MARK = re.compile(r"<[|｜]\S{1,40}?[|｜]>|<start_of_turn>")


def messages_for(problem: str, history: str | None, prompt: PromptSettings) -> list[Message]:
    """The chat that asks a problem. If the row says how to write the answer, our settings do not say it again."""
    chat, prefill = Chat.load(history), prefill_for(history, prompt)
    earlier, after = chat.before, [*chat.after, *([{"role": "assistant", "content": prefill}] if prefill else [])]
    if is_templated(problem):
        return [*earlier, {"role": "user", "content": problem}, *after]
    if prompt.system is not None:
        earlier = [message for message in earlier if message["role"] != "system"]
    # A template that names columns is part of the problem's text already.
    around, system = ["", ""] if prompt.columns else prompt.template.split("{problem}"), prompt.system
    if not prompt.columns and any(map(has_instruction, [problem, *(message["content"] for message in earlier)])):
        around = [without_instruction(part) for part in around]
        around = [part if part.strip() else "" for part in around]
        system = system and without_instruction(system).strip()
    opening = [{"role": "system", "content": system}] if system else []
    # After the row's own system message, which a chat template wants first.
    first_turn = int(bool(earlier) and earlier[0]["role"] == "system")
    for example in reversed(prompt.examples or ()):
        asked = {"role": "user", "content": example.problem.join(around)}
        earlier[first_turn:first_turn] = asked, {"role": "assistant", "content": example.answer}
    return [*opening, *earlier, {"role": "user", "content": problem.join(around)}, *after]


def prefill_for(history: str | None, prompt: PromptSettings) -> str:
    """That of the settings, unless the row begins the answer itself."""
    if not prompt.prefill or any(message["role"] == "assistant" for message in Chat.load(history).after[-1:]):
        return ""
    return prompt.prefill


def with_prompts(
    problem_set: ProblemSet,
    tokenizer: "PreTrainedTokenizerBase",
    prompt: PromptSettings,
    max_prompt_tokens: int,
    callable_tools: Sequence[Any] = (),
) -> ProblemSet:
    """Add `prompt` and `prompt_ids`, and drop the problems whose prompt is too long. Dropping all is an InputError.

    The schemas of `callable_tools` replace a row's own.
    """
    are_described = bool(callable_tools) and not shows_tools(tokenizer, callable_tools, prompt.template_args)
    problems = problem_set.problems
    histories = problems.get_column("history", default=pl.repeat(None, len(problems), eager=True))
    texts, warnings = [], dict.fromkeys(problem_set.warnings)
    for name in (name for name in prompt.template_args if name not in str(tokenizer.chat_template)):
        warnings[f"prompt.template_args.{name} has no effect, since the model's chat template never reads it."] = None
    rendered = partial(render, tokenizer=tokenizer, variables=prompt.template_args)
    for problem, history in zip(problems["problem"], histories, strict=True):
        messages, tools = messages_for(problem, history, prompt), list(callable_tools) or Chat.load(history).tools
        if is_templated(problem):
            texts.append(rendered(messages, [], as_written=True))
            _require_named(tools, texts[-1])
            warnings |= dict.fromkeys(_foreign_marks(problem, tokenizer))
            continue
        _require_untemplated(problem)
        if are_described:
            messages, tools = describing(messages, tools), []
        texts.append(rendered(*made_visible(messages, tools, rendered)))
    ids = pl.Series([], dtype=pl.List(pl.Int32))
    for start in range(0, len(texts), _BATCH):
        as_written = map(is_templated, problems["problem"][start : start + _BATCH])
        ids.append(pl.Series(encode(texts[start : start + _BATCH], as_written, tokenizer), dtype=pl.List(pl.Int32)))
    problems = problems.with_columns(prompt=pl.Series(texts, dtype=pl.String), prompt_ids=ids)
    problems, dropped = drop(problems, problem_set.dropped, ids.list.len() > max_prompt_tokens, "prompt too long")
    if texts and problems.is_empty():
        raise InputError(
            f"Every prompt is longer than the limit of {max_prompt_tokens} tokens; the shortest has "
            f"{min(ids.list.len())}. Raise data.max_prompt_tokens, or leave the prompt more of the model's context."
        )
    return replace(problem_set, problems=problems, dropped=dropped, warnings=tuple(warnings))


def render(
    messages: list[Message],
    tools: list[Any],
    tokenizer: "PreTrainedTokenizerBase",
    variables: dict[str, Any],
    *,
    as_written: bool = False,
) -> str:
    messages = list(messages)
    prefill = messages.pop()["content"] if messages[-1]["role"] == "assistant" else ""
    if as_written:
        return "".join(message["content"] for message in messages) + prefill
    if not tokenizer.chat_template:
        parts = [tools, *(each.get(key) for each in messages for key in ("content", "tool_calls")), prefill]
        return "\n\n".join(part if isinstance(part, str) else json.dumps(part) for part in parts if part)
    try:
        text = templated(tokenizer, messages, tools=tools or None, add_generation_prompt=True, **variables)
    except (TemplateError, TypeError) as error:
        roles = ", ".join(message["role"] for message in messages)
        raise InputError(
            f"The model's chat template refuses a prompt with the roles {roles}: {error}. "
            'If it takes no system message, set prompt.system="" and put the text in prompt.template.'
        ) from error
    # Some templates open the thinking themselves.
    return (re.sub(r"<think>\s*\Z", "", str(text)) if "<think>" in prefill else str(text)) + prefill


def _require_named(tools: Sequence[Any], text: str) -> None:
    for name in (name for tool in tools if (name := str(function_of(tool).get("name", ""))) not in text):
        raise InputError(
            f"A problem that is in a chat template already does not tell of the tool {name!r}. "
            "Give the problems as plain text or as messages, or remove the template with data.strip."
        )


def _require_untemplated(problem: str) -> None:
    if (mark := _MARK.match(problem)) and re.search("system|user", problem[:80], re.IGNORECASE):
        raise InputError(
            f"A problem starts with {mark[0]} but ends before the assistant's turn, so it would be in a chat template "
            "twice. Remove the marks with data.strip, or add the start of that turn."
        )


def _foreign_marks(problem: str, tokenizer: "PreTrainedTokenizerBase") -> list[str]:
    mark = _MARK.search(problem)
    if not mark or mark[0] in tokenizer.added_tokens_encoder or mark[0] in str(tokenizer.chat_template):
        return []
    return [f"The problems are in another model's chat template: this model does not know {mark[0]}."]


def encode(texts: list[str], as_written: Iterable[bool], tokenizer: "PreTrainedTokenizerBase") -> list[list[int]]:
    encoded: list[list[int]] = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    # A chat template writes its own special tokens. Other prompts get the BOS that the tokenizer would add,
    # unless they spell it out, and never the EOS that some tokenizers append.
    bos = tokenizer.bos_token_id
    if tokenizer("a")["input_ids"][:1] != [bos]:
        return encoded
    plain = (is_plain or not tokenizer.chat_template for is_plain in as_written)
    return [[bos, *ids] if own and ids[:1] != [bos] else ids for ids, own in zip(encoded, plain, strict=True)]
