"""Two real steps, a sync, a resume and a full micro-batch on the user's own model and hardware."""

import shutil
from dataclasses import replace
from math import ceil
from random import Random
from tempfile import mkdtemp

from sgpo_core.engines.failures import explaining_memory
from sgpo_core.errors import SgpoError
from sgpo_core.pipeline.reading import read_problems
from sgpo_core.pipeline.setup import Setup
from sgpo_core.pipeline.training import Place, phase
from sgpo_core.pipeline.trial import try_rewards
from sgpo_core.rewards.grade import Grade, Verdict
from sgpo_core.rl.loop import train
from sgpo_core.rl.sampled_steps import SampledSteps
from sgpo_core.rl.step import Step
from sgpo_core.rl.strategies.sources import FixedPlan
from sgpo_core.rl.trajectory import Trajectory
from sgpo_core.stages.cache import Cache
from sgpo_core.stages.made import Made
from sgpo_core.stages.plan import Rows
from sgpo_core.store.records import Role
from sgpo_core.training.groups import Completion, Group

_GROUP_SIZE = 4
# The mean gap between the sampler's and the learner's log-probs that rounding explains.
_TOLERATED_GAP = {"float32": 1e-3, "bfloat16": 0.1}


def smoke_test(setup: Setup, cache: Cache) -> str:
    """The ranks' logs of a failed test are moved out of the store, which is temporary."""
    try:
        with explaining_memory():
            return _try_training(setup, cache)
    except SgpoError as error:
        if not (logs := cache.shelf.lease.logs).is_dir():
            raise
        kept = mkdtemp(prefix="sgpo-smoke-logs-")
        shutil.copytree(logs, kept, dirs_exist_ok=True, ignore=shutil.ignore_patterns("sgpo-ranks-*"))
        raise SgpoError(f"{str(error).replace(str(logs.absolute()), kept)}\nThe ranks' logs are in {kept}.") from None


def _try_training(setup: Setup, cache: Cache) -> str:
    settings, workers, problems = setup.settings, cache.workers, read_problems(setup, cache)
    unplanned = Rows(Made(Role(part="plan", name="plan"), "plan", None, None), "smoke", None)
    stage, workers.will_train = phase(setup, problems, Place(unplanned), setup.base), True
    stage = replace(stage, added=replace(stage.added, count_steps=lambda: 2))
    layout, engines = workers.reserve(), workers.running().engines
    try_rewards(setup, cache, trains=True)
    graded, options = stage.collector(workers), stage.options(setup.model.with_weights())
    rows = [(problem_id, _GROUP_SIZE) for problem_id in problems.frame["problem_id"].head(2 * layout.ranks)]

    def alternating(groups: list[list[Trajectory]], step: Step) -> list[list[Trajectory]]:
        # Real rewards may all be equal, which would skip the very update that is under test.
        shaped = graded.shape(groups, step)
        return [[each.with_grade(Grade(Verdict.of(each.index % 2 == 0), None)) for each in group] for group in shaped]

    def take_step(number: int) -> dict[str, float]:
        steps = SampledSteps(FixedPlan(rows, len(rows)), replace(graded, shape=alternating), range(number, number + 1))
        [step] = train(steps, engines)
        return step.update.metrics

    state = cache.shelf.draft(), cache.shelf.draft()
    engines.start_training(options, None, 0)
    take_step(1)
    engines.save(*state, False).result()
    second = take_step(2)
    engines.start_training(options, state, 1)
    resumed = take_step(2)
    if (gap := max(second["logprob_gap"], resumed["logprob_gap"])) > _TOLERATED_GAP[layout.precision]:
        raise SgpoError(f"after a sync, the sampler's and the learner's log-probs differ by {gap:.3g} on average")
    # Only the torch engines on a CPU repeat exactly, and only if no agent's timing decides their batches.
    if layout.in_process and layout.device == "cpu" and not settings.environment.agent and resumed != second:
        raise SgpoError(f"the resumed step differs: {resumed} against {second}")
    longest = max(problems.frame["prompt_ids"].to_list(), key=len)
    # Random answers at the limit share next to no work, so these fill a micro-batch.
    max_tokens, vocabulary, random = settings.sampling.max_tokens, range(len(setup.model.tokenizer)), Random(0)
    right = [index % 2 == 0 for index in range(max(2, ceil(layout.memory.micro_batch_tokens / max_tokens)))]
    answers, rewards = [Completion(random.choices(vocabulary, k=max_tokens), []) for _ in right], [*map(float, right)]
    engines.update([Group(str(rank), longest, answers, rewards, right) for rank in range(layout.ranks)], 3)
    return f"two steps, a verified sync, a resume and a full micro-batch ran; the log-prob gap is {gap:.1e}"
