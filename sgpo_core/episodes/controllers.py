"""The built-in controllers, after CALM (arXiv 2607.23771). Each calls the policy in roles, and returns an answer."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from sgpo_core.episodes.generate import Generate
from sgpo_core.rewards.math.compare import normal_form
from sgpo_core.rewards.math.extract import final_answer


class Reward(float):
    """What a controller returns in place of an answer, if it scores the episode itself."""


Controller = Callable[..., Awaitable[str | Reward]]
"""It gets `generate` and the user's message, and the row if it asks for that."""


def takes_the_row(controller: Controller) -> bool:
    return "row" in inspect.signature(controller).parameters


def with_the_row(controller: Controller, row: dict[str, Any]) -> Controller:
    return partial(controller, row=row) if takes_the_row(controller) else controller


async def direct(generate: Generate, problem: str) -> str:
    return await generate(problem)


async def vote(generate: Generate, problem: str, votes: int) -> str:
    """The first of the answers that end in the commonest result."""
    answers = await asyncio.gather(*(generate(problem) for _ in range(votes)))
    answers = [answer for answer in answers if answer.finished] or answers
    results = [
        normal_form(own) if (own := final_answer(text, "lenient", problem)) else text.strip() for text in answers
    ]
    return answers[results.index(Counter(results).most_common(1)[0][0])]


async def revise(generate: Generate, problem: str) -> str:
    """Answers, checks that answer, and answers again in the light of the check."""
    shown = f"{problem}\n\nHere is an attempt:\n{_without_thinking(await generate(problem))}"
    check = await generate(f"{shown}\n\nCheck this attempt, and name any mistake in it.")
    return await generate(f"{shown}\n\nA check of it says:\n{_without_thinking(check)}\n\nNow give the right answer.")


def _without_thinking(text: str) -> str:
    return text.rpartition("</think>")[2].strip()
