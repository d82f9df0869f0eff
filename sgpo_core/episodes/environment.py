"""The environment whose episodes have tools, a user's class, a controller or an agent. They run side by side."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace

from sgpo_core.episodes.chat_format import ChatFormat
from sgpo_core.episodes.controllers import Controller
from sgpo_core.episodes.episode import play
from sgpo_core.episodes.generate import Speaker
from sgpo_core.episodes.spec import EnvironmentSpec
from sgpo_core.episodes.threads import portal
from sgpo_core.episodes.toolbox import PATIENCE_SECONDS, QuickCalls, Toolbox
from sgpo_core.rl.environment import Environment, Grading, Job, Sample
from sgpo_core.rl.trajectory import Trajectory
from sgpo_core.rollout.sampler import Decoding, derive_seed
from sgpo_core.rollout.stop_strings import StopStrings

# More than it takes a turn to travel through an episode's tasks, and become a call or the next request.
_LOOP_ROUNDS = 12
_LONGEST_WAIT_SECONDS = 1.0


@dataclass(frozen=True)
class Episodes(Environment):
    spec: EnvironmentSpec
    controllers: Sequence[Controller]
    chats: Mapping[str, ChatFormat]
    """By the stage that read a problem, since each source may have its own prompt settings."""
    max_prompt_tokens: int
    grade: Grading
    stop_strings: Callable[[tuple[str, ...]], StopStrings]
    _quick: QuickCalls = field(default_factory=QuickCalls)

    def play(self, job: Job, sample: Sample, decoding: Decoding) -> list[Future[Trajectory]]:
        problem, kit, context = job.problem, self.spec.kit, self.max_prompt_tokens + decoding.max_tokens
        speaker = Speaker(sample, decoding, self.chats[problem.origin.stage], context, self.stop_strings)
        # A problem keeps its controller, so that a group compares like with like, and the profile stays true.
        controller = self.controllers[derive_seed(problem.id) % len(self.controllers)]

        async def played(index: int, seed: int) -> Trajectory:
            toolbox = Toolbox(kit, self.spec.settings, self._quick)
            trajectory = replace(await play(controller, speaker, toolbox, problem, seed), index=index)
            # Equal answers share their grade's future, so it must not be cancelled with this episode.
            return trajectory.with_grade(await asyncio.shield(asyncio.wrap_future(self.grade(trajectory.attempt))))

        return [portal().start_task_soon(played, *own) for own in enumerate(job.seeds)]

    def settle(self) -> None:
        wait([portal().start_task_soon(self._settled)], _LONGEST_WAIT_SECONDS)

    async def _settled(self) -> None:
        running = self._quick.running
        while True:
            for _ in range(_LOOP_ROUNDS):
                await asyncio.sleep(0)
            if not running:
                return
            running -= (await asyncio.wait(running, timeout=PATIENCE_SECONDS))[1]
