"""One episode: a controller's calls of the policy, each of which is a conversation with the tools."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from sgpo_core.episodes.chat_format import ChatFormat
from sgpo_core.episodes.controllers import Answer, Controller
from sgpo_core.episodes.spec import EnvironmentSpec
from sgpo_core.episodes.toolbox import Toolbox
from sgpo_core.episodes.tools import BadCall
from sgpo_core.errors import InputError
from sgpo_core.problems.chat import Message
from sgpo_core.rewards.arguments import row_of
from sgpo_core.rewards.grade import Failure, Score
from sgpo_core.rewards.users_function import describe
from sgpo_core.rl.environment import Sample, text_of
from sgpo_core.rl.trajectory import EpisodeRecord, Problem, Trajectory
from sgpo_core.rollout.sampler import Decoding, Request, derive_seed


class OutOfRoom(Exception):
    """A controller has made all its calls, or a prompt fills the model's context."""


@dataclass(frozen=True)
class Speaker:
    """How an episode reaches the model."""

    sample: Sample
    decoding: Decoding
    chat: ChatFormat
    context: int
    """The most tokens that a prompt and all that follows it may have."""


class Episode:
    def __init__(self, spec: EnvironmentSpec, toolbox: Toolbox, policy: Speaker, problem: Problem, seed: int) -> None:
        self._spec, self._toolbox, self._policy, self._problem, self._seed = spec, toolbox, policy, problem, seed
        self._messages = list(problem.origin.messages)
        self._asked = max(place for place, own in enumerate(self._messages) if own["role"] == "user")
        self._conversations: list[Trajectory] = []
        self._chats: list[list[Message]] = []
        """What follows the prompt in each conversation."""
        self._running: list[asyncio.Future[Answer]] = []
        self._uses: Counter[tuple[int, ...]] = Counter()
        self._turns = 0

    async def play(self, controller: Controller) -> Trajectory:
        """It comes ungraded."""
        answer = _cut_off("")
        try:
            answer = await self._answer(controller)
            await self._rest()
            outcome: Score = await self._toolbox.reward()
        except (Exception, SystemExit) as error:
            outcome = Failure(f"The episode failed on {self._problem.attempt('', False).described}: {describe(error)}")
            await self._rest()
        finally:
            for conversation in self._running:
                conversation.cancel()
            self._toolbox.close()
        if not (written := [own for own in self._conversations if own.tokens]) and not isinstance(outcome, Failure):
            raise InputError("A controller never called the model.")
        whole = reduce(Trajectory.with_context, written, Trajectory(self._problem))
        decode, tools = self._policy.chat.tokenizer.decode, self._toolbox
        messages = tuple(message for chat in self._chats for message in chat)
        transcript, plain = (decode(list(whole.tokens), skip_special_tokens=own) for own in (False, True))
        record = EpisodeRecord(transcript, self._turns, tools.calls, tools.errors, outcome, messages, plain)
        return replace(whole, text=str(answer), finished=answer.finished, episode=record)

    async def _rest(self) -> None:
        """Turns that a controller left behind are paid for, and trained on."""
        await asyncio.gather(*self._running, return_exceptions=True)

    async def _answer(self, controller: Controller) -> Answer:
        question = self._messages[self._asked]["content"]
        if self._spec.factory:
            question += await self._toolbox.reset(row_of(self._problem.attempt("", False))[0])
        try:
            text = await controller(self._generate, question)
        except* OutOfRoom as errors:
            if not self._turns:
                raise errors.exceptions[0] from None
            text = _cut_off("")
        if not isinstance(text, str):
            raise TypeError(f"a controller must return its answer as a string, not as a {type(text).__name__}")
        if isinstance(text, Answer):
            return text
        # A controller may have tidied the model's text, which then no longer says whether it was cut off.
        said = [own for own in await asyncio.gather(*self._running, return_exceptions=True) if isinstance(own, Answer)]
        sources = [own for own in said if text.strip() and text.strip() in own] or said
        return Answer(text) if any(own.finished for own in sources) else _cut_off(text)

    async def _generate(self, asked: str | Sequence[Message]) -> Answer:
        prompt = self._prompt(asked)
        if len(self._conversations) == self._spec.settings.max_turns:
            raise OutOfRoom
        if len(prompt) >= self._policy.context:
            raise OutOfRoom(
                f"its prompt has {len(prompt)} tokens, and data.max_prompt_tokens or the model's context leaves no room"
            )
        # By the prompt rather than the order of the calls, which may depend on timing.
        use, is_own = self._uses[prompt], prompt == tuple(self._problem.prompt)
        seed = self._seed if is_own and not use else derive_seed(self._seed, use, *prompt)
        self._uses[prompt], self._turns = use + 1, self._turns + 1
        self._conversations.append(Trajectory(replace(self._problem, prompt=prompt)))
        self._chats.append([])
        self._running.append(asyncio.ensure_future(self._converse(len(self._conversations) - 1, seed)))
        return await asyncio.shield(self._running[-1])

    def _prompt(self, asked: str | Sequence[Message]) -> tuple[int, ...]:
        """A text stands in for the user's message, so the system message and the examples stay."""
        messages, own = self._messages, self._asked
        if isinstance(asked, str):
            if asked == messages[own]["content"]:
                return tuple(self._problem.prompt)
            return self._prompt([*messages[:own], {"role": "user", "content": asked}, *messages[own + 1 :]])
        if not (asked and all(isinstance(each, dict) and "role" in each for each in asked)):
            raise TypeError("generate takes a text, or a list of messages with a `role` and a `content`")
        return tuple(self._policy.chat.prompt(asked))

    async def _converse(self, place: int, seed: int) -> Answer:
        """Until a turn calls no tool. Each turn's tokens stay as they were sampled, and results are appended."""
        policy, conversation, limits = self._policy, self._conversations[place], self._spec.settings
        prompt, decoding = conversation.problem.prompt, policy.decoding
        room, turn_seed = min(decoding.max_tokens, policy.context - len(prompt)), seed
        prefill, turns = self._problem.origin.prefill, 1
        while True:
            left = room - len(conversation.tokens)
            [sampled] = policy.sample(Request([*prompt, *conversation.tokens], [turn_seed], max_tokens=left))
            turn = await asyncio.wrap_future(sampled)
            text = text_of(turn, policy.chat.tokenizer, decoding)
            self._conversations[place] = conversation = conversation.with_turn(turn, text)
            if not turn.finished:
                self._chats[place].append(policy.chat.message(prefill + text, ()))
                return _cut_off(text)
            if not (results := await self._results(prefill + text, self._chats[place])):
                return Answer(text)
            observation = policy.chat.results(results, turn.tokens[-1] in decoding.stop_ids)
            if turns == limits.max_turns or len(conversation.tokens) + len(observation) >= room:
                return _cut_off(text)
            conversation, self._turns, prefill = conversation.with_observation(observation), self._turns + 1, ""
            turns, turn_seed = turns + 1, derive_seed(seed, len(conversation.tokens))

    async def _results(self, text: str, messages: list[Message]) -> list[tuple[str, str]]:
        """Each with its tool's name. The turn and its results are added to the messages."""
        chat, toolbox, names = self._policy.chat, self._toolbox, [own["function"]["name"] for own in self._spec.schemas]
        try:
            calls = chat.calls_in(text)
            results = [(call.name, await toolbox.result(call)) for call in calls]
        except BadCall as error:
            toolbox.calls += 1
            calls, results = [], [(names[0], toolbox.refusal(str(error)))]
        results = [(name, chat.shortened(result, self._spec.settings.max_tool_tokens)) for name, result in results]
        messages.append(chat.message(text, [*map(toolbox.as_received, calls)]))
        messages += [{"role": "tool", "name": name, "content": result} for name, result in results]
        # A name that the model made up must not reach the template, where it would count as markup.
        return [(name if name in names else names[0], result) for name, result in results]


def _cut_off(text: str) -> Answer:
    answer = Answer(text)
    answer.finished = False
    return answer
