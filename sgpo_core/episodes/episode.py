"""One episode: a controller calls the policy, and its calls become one trajectory."""

import asyncio
from collections.abc import Iterable
from dataclasses import replace
from functools import reduce

from sgpo_core.episodes.controllers import Controller, Reward, with_the_row
from sgpo_core.episodes.generate import Answer, Generate, OutOfRoom, Speaker, cut_off
from sgpo_core.episodes.toolbox import Toolbox
from sgpo_core.errors import InputError
from sgpo_core.rewards.arguments import row_of
from sgpo_core.rewards.grade import Failure, Score
from sgpo_core.rewards.users_function import describe
from sgpo_core.rl.trajectory import EpisodeRecord, Problem, Trajectory


async def play(controller: Controller, speaker: Speaker, toolbox: Toolbox, problem: Problem, seed: int) -> Trajectory:
    """It comes ungraded."""
    generate, answer = Generate(speaker, toolbox, problem, seed), cut_off("")
    try:
        row = row_of(problem.attempt("", False))[0]
        result = await _result(with_the_row(controller, row), generate, generate.question + await toolbox.reset(row))
        answer = await _answer(result, generate)
        outcome: Score = float(result) if isinstance(result, Reward) else await toolbox.reward()
    except (Exception, SystemExit) as error:
        outcome = Failure(f"The episode failed on {problem.attempt('', False).described}: {describe(error)}")
        await asyncio.gather(*generate.running, return_exceptions=True)
    finally:
        for call in generate.running:
            call.cancel()
        toolbox.close()
    sequences = _joined(own.trajectory for own in generate.conversations if own.trajectory.tokens)
    if not sequences and not isinstance(outcome, Failure):
        raise InputError("A controller never called the model.")
    whole = reduce(Trajectory.with_context, sequences, Trajectory(problem))
    messages = tuple(message for own in generate.conversations for message in own.messages)
    texts = (speaker.chat.tokenizer.decode(list(whole.tokens), skip_special_tokens=own) for own in (False, True))
    record = EpisodeRecord(next(texts), generate.turns, toolbox.calls, toolbox.errors, outcome, messages, next(texts))
    return replace(whole, text=str(answer), finished=answer.finished, episode=record)


async def _result(controller: Controller, generate: Generate, question: str) -> str | Reward:
    try:
        result = await controller(generate, question)
    except* OutOfRoom as errors:
        if not generate.conversations:
            raise errors.exceptions[0] from None
        result = cut_off("")
    if not isinstance(result, str | Reward):
        raise TypeError(f"a controller must return its answer as a string, not as a {type(result).__name__}")
    return result


async def _answer(result: str | Reward, generate: Generate) -> Answer:
    """A controller may have tidied the model's text, which then no longer says whether it was cut off."""
    ended = await asyncio.gather(*generate.running, return_exceptions=True)
    if isinstance(result, Answer):
        return result
    said = [own for own in ended if isinstance(own, Answer)]
    if isinstance(result, Reward):
        return cut_off(said[-1]) if generate.ran_out else said[-1]
    sources = [own for own in said if result.strip() and result.strip() in own] or said
    return Answer(result) if any(own.finished for own in sources) else cut_off(result)


def _joined(conversations: Iterable[Trajectory]) -> list[Trajectory]:
    """One whose prompt begins with all the tokens of another goes on in that one's sequence."""
    sequences: list[Trajectory] = []
    for own in conversations:
        for place, earlier in enumerate(sequences):
            known = (*earlier.problem.prompt, *earlier.tokens)
            if own.problem.prompt[: len(known)] == known:
                sequences[place] = earlier.with_observation(own.problem.prompt[len(known) :]).followed_by(own)
                break
        else:
            sequences.append(own)
    return sequences
