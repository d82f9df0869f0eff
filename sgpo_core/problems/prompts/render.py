"""From a problem's text to the token ids that the model sees."""

import json
from dataclasses import replace
from typing import TYPE_CHECKING

import polars as pl
from jinja2 import TemplateError

from sgpo_core.config.data import PromptSettings
from sgpo_core.errors import InputError
from sgpo_core.problems.problem_set import ProblemSet, drop
from sgpo_core.problems.prompts.instructions import has_instruction, without_instruction

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Message = dict[str, str]
_BATCH = 1024


def messages_for(problem: str, history: str | None, prompt: PromptSettings) -> list[Message]:
    """The chat that asks a problem. If the row says how to write the answer, our settings do not say it again."""
    earlier: list[Message] = json.loads(history) if history else []
    if prompt.system is not None:
        earlier = [message for message in earlier if message["role"] != "system"]
    around, system = prompt.template.split("{problem}"), prompt.system
    if any(map(has_instruction, [problem, *(message["content"] for message in earlier)])):
        around = [without_instruction(part) for part in around]
        around = [part if part.strip() else "" for part in around]
        system = system and without_instruction(system).strip()
    opening = [{"role": "system", "content": system}] if system else []
    # After the row's own system message, which a chat template wants first.
    first_turn = int(bool(earlier) and earlier[0]["role"] == "system")
    for example in reversed(prompt.examples or ()):
        asked = {"role": "user", "content": example.problem.join(around)}
        earlier[first_turn:first_turn] = asked, {"role": "assistant", "content": example.answer}
    return [*opening, *earlier, {"role": "user", "content": problem.join(around)}]


def with_prompts(
    problem_set: ProblemSet, tokenizer: "PreTrainedTokenizerBase", prompt: PromptSettings, max_prompt_tokens: int
) -> ProblemSet:
    """Add `prompt` and `prompt_ids`, and drop the problems whose prompt is too long. Dropping all is an InputError."""
    problems = problem_set.problems
    histories = problems.get_column("history", default=None)
    texts = [
        _render(messages_for(problem, None if histories is None else histories[index], prompt), tokenizer)
        for index, problem in enumerate(problems["problem"])
    ]
    ids = pl.Series([], dtype=pl.List(pl.Int32))
    for start in range(0, len(texts), _BATCH):
        ids.append(pl.Series(_encode(texts[start : start + _BATCH], tokenizer), dtype=pl.List(pl.Int32)))
    problems = problems.with_columns(prompt=pl.Series(texts, dtype=pl.String), prompt_ids=ids)
    problems, dropped = drop(problems, problem_set.dropped, ids.list.len() > max_prompt_tokens, "prompt too long")
    if texts and problems.is_empty():
        raise InputError(
            f"Every prompt is longer than the limit of {max_prompt_tokens} tokens; the shortest has "
            f"{min(ids.list.len())}. Raise data.max_prompt_tokens, or leave the prompt more of the model's context."
        )
    return replace(problem_set, problems=problems, dropped=dropped)


def _render(messages: list[Message], tokenizer: "PreTrainedTokenizerBase") -> str:
    if not tokenizer.chat_template:
        return "\n\n".join(message["content"] for message in messages)
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
    except TemplateError as error:
        roles = ", ".join(message["role"] for message in messages)
        raise InputError(
            f"The model's chat template refuses a prompt with the roles {roles}: {error}. "
            'If it takes no system message, set prompt.system="" and put the text in prompt.template.'
        ) from error


def _encode(texts: list[str], tokenizer: "PreTrainedTokenizerBase") -> list[list[int]]:
    encoded: list[list[int]] = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    # A chat template writes its own special tokens. A base model gets the BOS that its tokenizer would add,
    # unless the template spelled it out, and never the EOS that some tokenizers append.
    bos = tokenizer.bos_token_id
    if tokenizer.chat_template or tokenizer("a")["input_ids"][:1] != [bos]:
        return encoded
    return [ids if ids[:1] == [bos] else [bos, *ids] for ids in encoded]
