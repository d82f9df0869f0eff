"""How a controller or an agent calls the policy. Each call is a conversation of its own."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from sgpo_core.episodes.chat_format import Call, ChatFormat
from sgpo_core.episodes.toolbox import Toolbox
from sgpo_core.episodes.tools import BadCall
from sgpo_core.problems.chat import Message
from sgpo_core.rl.environment import Sample, text_of
from sgpo_core.rl.trajectory import Problem, Trajectory
from sgpo_core.rollout.sampler import Decoding, Request, derive_seed
from sgpo_core.rollout.stop_strings import StopStrings


class OutOfRoom(Exception):
    """All calls have been made, or a prompt fills the model's context."""


class Answer(str):
    finished = True
    """False if it ran into a limit of the recipe's."""


def cut_off(text: str) -> Answer:
    answer = Answer(text)
    answer.finished = False
    return answer


class Reply(NamedTuple):
    text: str
    calls: dict[str, Call]
    """By their ids."""
    finished: bool
    prompt_tokens: int
    tokens: int


@dataclass(frozen=True)
class Speaker:
    """How an episode reaches the model."""

    sample: Sample
    decoding: Decoding
    chat: ChatFormat
    context: int
    """The most tokens that a prompt and all that follows it may have."""
    stop_strings: Callable[[tuple[str, ...]], StopStrings]


@dataclass
class Conversation:
    trajectory: Trajectory
    seed: int
    room: int
    """For all that follows its prompt."""
    is_short: bool
    """Whether its caller chose that room, and so has a whole answer once it is full."""
    stop: tuple[str, ...]
    messages: list[Message] = field(default_factory=list)
    """What it adds to the episode's chat."""


class Generate:
    def __init__(self, speaker: Speaker, toolbox: Toolbox, problem: Problem, seed: int) -> None:
        self._speaker, self._toolbox, self._problem, self._seed = speaker, toolbox, problem, seed
        self._asked = max(place for place, own in enumerate(problem.origin.messages) if own["role"] == "user")
        self._uses: Counter[tuple[int, ...]] = Counter()
        self.question: str = problem.origin.messages[self._asked]["content"]
        self.conversations: list[Conversation] = []
        self.running: list[asyncio.Future[Answer]] = []
        self.turns = 0
        self.ran_out = ""
        """Why a call was refused."""

    async def __call__(
        self, asked: str | Sequence[Message], *, max_tokens: int | None = None, stop: str | Sequence[str] = ()
    ) -> Answer:
        """With the run's own tools, until a turn calls none."""
        if asked == self.question:
            prompt = self._problem.prompt
        else:
            prompt = self._speaker.chat.prompt(self.chat_for(asked) if isinstance(asked, str) else _checked(asked))
        return await self._to_its_end(self._converse(self._open(prompt, max_tokens, stop)))

    async def reply(
        self, messages: Sequence[Message], tools: Sequence[Any], max_tokens: int | None, stop: str | Sequence[str]
    ) -> Reply:
        """One turn, for a caller that runs its tools itself."""
        chat = self._speaker.chat.with_tools(tools)
        conversation = self._open(prompt := chat.prompt(messages), max_tokens, stop)
        said = [place for place, own in enumerate(messages) if own["role"] == "assistant"]
        conversation.messages += messages[said[-1] + 1 :] if said else ()
        text, calls = await self._to_its_end(self._turn(conversation)), list[Call]()
        finished = conversation.trajectory.finished
        try:
            calls = [*map(chat.typed, chat.calls_in(text))] if finished else []
        except BadCall as error:
            self._toolbox.refuse_malformed(error)  # The caller gets it as text, as from any server.
        self._toolbox.calls += len(calls)
        conversation.messages.append(message := chat.message(str(text), calls))
        # Templates may show a call's id, so it follows from the seed.
        ids = (f"{derive_seed(conversation.seed, place):09x}"[:9] for place in range(len(calls)))
        return Reply(
            message["content"],
            dict(zip(ids, calls, strict=True)),
            finished,
            len(prompt),
            conversation.trajectory.length,
        )

    def chat_for(self, text: str) -> list[Message]:
        """The text stands in for the user's message, so the system message and the examples stay."""
        messages, own = self._problem.origin.messages, self._asked
        return [*messages[:own], {"role": "user", "content": text}, *messages[own + 1 :]]

    def shortened(self, text: str) -> str:
        return self._speaker.chat.shortened(text, self._toolbox.limits.max_tool_tokens)

    def _open(self, tokens: Sequence[int], max_tokens: int | None, stop: str | Sequence[str]) -> Conversation:
        if max_tokens is not None and max_tokens < 1:
            raise ValueError("max_tokens must be at least 1")
        speaker, prompt = self._speaker, tuple(tokens)
        room = min(speaker.decoding.max_tokens, speaker.context - len(prompt), max_tokens or speaker.context)
        if room < 1 or len(self.conversations) == self._toolbox.limits.max_turns:
            self.ran_out = (
                f"its prompt has {len(prompt)} tokens, and data.max_prompt_tokens or the model's context leaves no room"
                if room < 1
                else "it has made the calls that environment.max_turns allows"
            )
            raise OutOfRoom(self.ran_out)
        # By the prompt rather than the order of the calls, which may depend on timing.
        use, is_own = self._uses[prompt], prompt == tuple(self._problem.prompt)
        seed = self._seed if is_own and not use else derive_seed(self._seed, use, *prompt)
        self._uses[prompt] += 1
        stops = tuple(filter(None, [stop] if isinstance(stop, str) else stop))
        self.conversations.append(
            Conversation(Trajectory(replace(self._problem, prompt=prompt)), seed, room, room == max_tokens, stops)
        )
        return self.conversations[-1]

    def _to_its_end(self, work: Awaitable[Answer]) -> Awaitable[Answer]:
        """A turn that its caller leaves behind is paid for, and trained on."""
        self.running.append(asyncio.ensure_future(work))
        return asyncio.shield(self.running[-1])

    async def _turn(self, conversation: Conversation) -> Answer:
        speaker, so_far, decoding = self._speaker, conversation.trajectory, self._speaker.decoding
        if conversation.stop:
            shared = decoding.stop_strings.strings if decoding.stop_strings else ()
            decoding = replace(decoding, stop_strings=speaker.stop_strings((*shared, *conversation.stop)))
        seed = derive_seed(conversation.seed, len(so_far.tokens)) if so_far.tokens else conversation.seed
        left, self.turns = conversation.room - len(so_far.tokens), self.turns + 1
        [sampled] = speaker.sample(Request([*so_far.problem.prompt, *so_far.tokens], [seed], max_tokens=left), decoding)
        turn = await asyncio.wrap_future(sampled)
        text = text_of(turn, speaker.chat.tokenizer, decoding)
        for string in conversation.stop:  # Unlike the recipe's, even a closing tag is left out.
            text = text.partition(string)[0]
        conversation.trajectory = so_far.with_turn(turn, text)
        return Answer(text) if turn.finished or conversation.is_short else cut_off(text)

    async def _converse(self, conversation: Conversation) -> Answer:
        chat, prefill, turns = self._speaker.chat, self._problem.origin.prefill, 0
        while True:
            text, turns = await self._turn(conversation), turns + 1
            if not conversation.trajectory.finished:
                conversation.messages.append(chat.message(prefill + text, ()))
                return text
            if not (results := await self._toolbox.results(prefill + text, chat, conversation.messages)):
                return text
            so_far = conversation.trajectory
            observation = chat.results(results, so_far.tokens[-1] in self._speaker.decoding.stop_ids)
            if turns == self._toolbox.limits.max_turns or len(so_far.tokens) + len(observation) >= conversation.room:
                return cut_off(text)
            conversation.trajectory, prefill = so_far.with_observation(observation), ""


def _checked(messages: Sequence[Message]) -> Sequence[Message]:
    if not (messages and all(isinstance(each, dict) and "role" in each for each in messages)):
        raise TypeError("generate takes a text, or a list of messages with a `role` and a `content`")
    return messages
