"""A whole run on one layout: the parts of each step, put together by the schedule."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from sgpo_core.cost.ledger import PAPER_SAMPLING, PAPER_TRAINING
from sgpo_core.estimate import roofline
from sgpo_core.estimate.cluster import Cluster
from sgpo_core.estimate.layout import Parallelism
from sgpo_core.estimate.memory import Memory, estimate_memory
from sgpo_core.estimate.passes import sampled_together
from sgpo_core.estimate.roofline import Part
from sgpo_core.estimate.workload import BatchShape, PhaseShape, Workload

# Assumed, for each node. Answers are graded while the rest still decode.
GRADES_PER_SECOND = 1000
# Assumed: the seconds for imports, Ray, compiling and CUDA graphs, with vLLM and without it.
_VLLM_START, _TORCH_START = 180, 20
# Assumed, in bytes a second: the disk, and the copy to the host that a save keeps training waiting for.
_DISK, _SAVING = 1e9, 10e9


@dataclass(frozen=True)
class StageForecast:
    name: str
    steps: int
    rollouts: float
    paper_flops: float
    depth: float
    seconds: float
    parts: dict[str, Part]

    @property
    def flops(self) -> float:
        return sum(part.work for part in self.parts.values())


@dataclass(frozen=True)
class Forecast:
    layout: Parallelism
    memory: Memory
    profile: StageForecast
    phases: list[StageForecast]
    evaluation: StageForecast
    start_up: float
    saving: float

    @property
    def stages(self) -> list[StageForecast]:
        return [stage for stage in (self.profile, *self.phases, self.evaluation) if stage.seconds]

    @property
    def stage_seconds(self) -> dict[str, float]:
        return {
            "start_up": self.start_up,
            "profile": self.profile.seconds,
            "train": sum(phase.seconds for phase in self.phases),
            "save": self.saving,
            "evaluate": self.evaluation.seconds,
        }

    @cached_property
    def seconds(self) -> float:
        return sum(self.stage_seconds.values())


def critical_path(schedule: str, generation: float, assessments: Sequence[float], trainings: Sequence[float]) -> float:
    """Of one step, in depth or in seconds."""
    match schedule:
        case "disaggregated":
            return generation + max(assessments) + max(trainings)
        case "fused":
            return max(generation, *assessments) + max(trainings)
        case "asynchronous":
            return max(generation + max(assessments), *trainings)
        case _:
            return generation + sum(assessments) + sum(trainings)


def forecast(workload: Workload, layout: Parallelism, cluster: Cluster) -> Forecast:
    memory, models = estimate_memory(workload, layout, cluster), workload.models
    parameters = models.policy.parameters

    def sample(batch: BatchShape, steps: int = 1) -> tuple[Part, Part]:
        drawn = roofline.generation(models.policy, batch, layout, cluster, memory.cache_tokens, steps)
        late = steps * batch.rollouts / GRADES_PER_SECOND / cluster.nodes - drawn.seconds
        return drawn, Part(causes={"grading": max(0, late)})

    def sampling(name: str, batches: Sequence[BatchShape]) -> StageForecast:
        drawn = graded = Part()
        for batch in dict.fromkeys(batches):
            own, times = sample(batch), batches.count(batch)
            drawn, graded = drawn + own[0] * times, graded + own[1] * times
        paper = PAPER_SAMPLING * parameters * sum(batch.rollouts * batch.answers.mean for batch in batches)
        rollouts, parts = sum(batch.rollouts for batch in batches), {"generation": drawn, "assessment": graded}
        return StageForecast(name, 0, rollouts, paper, drawn.depth, drawn.seconds + graded.seconds, parts)

    def train(phase: PhaseShape) -> StageForecast:
        one, blocks = phase.sampled, sampled_together(phase.steps, layout)
        drawn = graded = Part()
        for size, count in blocks.items():
            own, ahead = sample(one, size), count / phase.steps * phase.rounds
            drawn, graded = drawn + own[0] * ahead, graded + own[1] * ahead
        syncs = 1 if layout.streams else blocks.total() / phase.steps
        reference = roofline.reference_pass(models, phase.trained, layout, cluster)
        reference += roofline.teacher_pass(models, phase.taught, layout, cluster)
        trainings = roofline.training(models, phase.trained, layout, cluster)
        sync = roofline.weight_sync(models, layout, cluster) * (syncs * bool(phase.rounds))
        trained = sum(trainings, Part())
        depth = critical_path(layout.schedule, drawn.depth, [reference.depth], [part.depth for part in trainings])
        # A policy and a critic share the learners' devices, so their times add up even where their depths do not.
        seconds = critical_path(layout.schedule, drawn.seconds, [graded.seconds, reference.seconds], [trained.seconds])
        parts = {"generation": drawn, "assessment": graded + reference, "training": trained, "weight sync": sync}
        steps, rollouts = phase.steps, phase.steps * phase.rounds * phase.sampled.rollouts
        paper = PAPER_TRAINING * parameters * rollouts * phase.sampled.answers.mean
        totals = {name: part * steps for name, part in parts.items()}
        return StageForecast(
            phase.name, steps, rollouts, paper, depth * steps, (seconds + sync.seconds) * steps, totals
        )

    phases = [train(phase) for phase in workload.phases]
    profile, evaluation = sampling("profile", workload.profiles), sampling("evaluation", workload.evaluations)
    loading = models.parameters * layout.element_bytes / _DISK
    start_up = (_VLLM_START if layout.vllm else _TORCH_START) + loading
    # A checkpoint can follow any step. Only the last save is not written while something else goes on.
    checkpoints = sum(min(phase.steps, phase.seconds // max(workload.checkpoint_seconds, 1e-9)) for phase in phases)
    saving = models.saved_bytes * ((len(phases) + checkpoints) / _SAVING + 1 / _DISK)
    return Forecast(layout, memory, profile, phases, evaluation, start_up, saving)
