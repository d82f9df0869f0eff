"""Two real steps, a sync and a resume on the user's own model and hardware."""

from dataclasses import replace

from sgpo_core.cluster.failures import explaining_memory
from sgpo_core.errors import SgpoError
from sgpo_core.pipeline.collector import Collector
from sgpo_core.pipeline.phases import update_options
from sgpo_core.pipeline.problems import Problems
from sgpo_core.pipeline.run import Run
from sgpo_core.pipeline.samples import Policy
from sgpo_core.rl.loop import train
from sgpo_core.rl.step import Step
from sgpo_core.rl.strategies.sources import Draw, FixedPlan
from sgpo_core.training.groups import Group

_GROUP_SIZE = 4
# The mean gap between the sampler's and the learner's log-probs that rounding explains.
_TOLERATED_GAP = {"float32": 1e-3, "bfloat16": 0.1}


def smoke_test(run: Run, problems: Problems) -> str:
    layout = run.workers.reserve()
    prompts = 2 * layout.ranks
    rows = [(problem_id, _GROUP_SIZE) for problem_id in problems.frame["problem_id"].head(prompts)]
    graded = Collector(run, problems)

    def collect(draws: list[Draw], step: Step) -> list[Group]:
        # Real rewards may all be equal, which would skip the very update that is under test.
        alternating = [index % 2 == 0 for index in range(_GROUP_SIZE)]
        return [replace(g, rewards=list(map(float, alternating)), successes=alternating) for g in graded(draws, step)]

    def take_step(number: int) -> dict[str, float]:
        [step] = train(FixedPlan(rows, prompts), collect, run.engines(), [number])
        return step.update.metrics

    with explaining_memory():
        engines, options, state = (
            run.engines(),
            update_options(run, Policy.base(run)),
            (run.lease.draft(), run.lease.draft()),
        )
        engines.start_training(options, None, 0)
        take_step(1)
        engines.save(*state, False).result()
        second = take_step(2)
        engines.start_training(options, state, 1)
        resumed = take_step(2)
    if (gap := max(second["logprob_gap"], resumed["logprob_gap"])) > _TOLERATED_GAP[layout.precision]:
        raise SgpoError(f"after a sync, the sampler's and the learner's log-probs differ by {gap:.3g} on average")
    # Only the torch engines on a CPU repeat exactly.
    if layout.in_process and layout.device == "cpu" and resumed != second:
        raise SgpoError(f"the resumed step differs: {resumed} against {second}")
    return f"two steps, a verified sync and a resume ran; the log-prob gap is {gap:.1e}"
