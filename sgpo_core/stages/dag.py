"""The order of the stages: problems, profile, plan, phases, evaluation."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

from sgpo_core.config.environment import name_of
from sgpo_core.config.settings import Settings
from sgpo_core.engines.group import WorkerGroup
from sgpo_core.problems import benchmarks_by_name, training_by_name
from sgpo_core.stages.budget import Budget, EarlyStopping
from sgpo_core.stages.grades import EvaluationStage, ProfileStage, read_score
from sgpo_core.stages.held_out import HeldOut, describe
from sgpo_core.stages.pairs import PairsStage
from sgpo_core.stages.phase import PhaseStage, phases_of
from sgpo_core.stages.plan import Planning, PlanStage, TablePlanStage, read_plan
from sgpo_core.stages.policy import Policy
from sgpo_core.stages.problems import ProblemsStage
from sgpo_core.stages.results import Results
from sgpo_core.stages.samples import SamplesStage
from sgpo_core.stages.specs import Specs
from sgpo_core.stages.stage import Executor, Outcome, SomeStage, Stage, make
from sgpo_core.stages.step_log import STEPS
from sgpo_core.stages.subset import OverlapStage, Problems
from sgpo_core.stages.supervised import SupervisedStage
from sgpo_core.stages.training import Trained, TrainingStage
from sgpo_core.stages.user_files import UserFiles
from sgpo_core.stages.visits import VisitsStage
from sgpo_core.stages.workspace import Events, Workspace
from sgpo_core.store.store import Store


class Pipeline:
    """Each method runs what it needs first, and does nothing the second time."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        events: Events,
        executor: Executor = make,
        files: UserFiles | None = None,
        workers: WorkerGroup | None = None,
    ) -> None:
        """Runs that follow one another may share their files, and a worker group that its owner then closes."""
        self.settings, self.executor = settings, executor
        self.workspace = Workspace(settings, store, events, files or UserFiles(), workers)
        self.specs = Specs(settings, self.workspace, self.execute)
        self.evaluate_every = settings.eval.every
        self.outcomes: dict[str, Outcome[Stage]] = {}
        self.train_problems: Problems | None = None
        self.benchmarks: dict[str, Problems] = {}
        self.profiles: list[Outcome[ProfileStage]] = []
        self.profile_samples: list[Outcome[SamplesStage]] = []
        """All that the method pays for."""
        self.visits: Outcome[VisitsStage] | None = None
        self.plans: list[Outcome[Planning]] = []
        self.phases: list[Outcome[PhaseStage]] = []
        self.supervised: dict[str, Outcome[SupervisedStage]] = {}
        """By "before", "after" or "student"."""
        self.evaluations: list[Outcome[EvaluationStage]] = []
        self._held_out_scores = HeldOut(self.workspace, bool(settings.eval.every) and settings.checkpoints.keep_best)
        self._pairs: dict[str, Outcome[PairsStage]] = {}

    def execute(self, stage: SomeStage) -> Outcome[SomeStage]:
        self.outcomes[stage.name] = outcome = self.executor(stage)
        if outcome.found:
            self.workspace.note(stage.name, outcome.found.name)
        for note in stage.notes(outcome.found) if outcome.found else ():
            self.workspace.events.say(note)
        return outcome

    def results(self) -> Results:
        """So far."""
        return Results(
            self.settings, self.workspace, {name: own.found for name, own in self.outcomes.items() if own.found}
        )

    def everything(self) -> None:
        # All files are read first, so that a bad one is found before any long work.
        self.problems()
        self.read_benchmarks()
        self._read_pairs("after")
        self.plan()
        self.score("base", 0, self.start())
        self.evaluate()

    def problems(self) -> Problems:
        if self.train_problems is None:
            sources, parts = training_by_name(self.settings.data), []
            for name, source in sources.items():
                name = f"problems-train-{name}" if len(sources) > 1 else "problems-train"
                parts.append(self.execute(self.specs.problems(name, source, benchmark=False)))
            self.train_problems = Problems(parts, self.settings.data.limit, None, self.settings.environment.controllers)
        return self.train_problems

    def read_benchmarks(self, prefix: str = "problems-eval") -> dict[str, Problems]:
        environment = self.settings.environment
        controllers = environment.eval_controllers or environment.controllers
        for name, source in () if self.benchmarks else benchmarks_by_name(self.settings.data).items():
            stage = self.specs.problems(f"{prefix}-{name}", source, benchmark=True)
            problems = Problems([self.execute(stage)], self.settings.eval.limit)
            under = {f"{name}-{name_of(own)}": replace(problems, controllers=(own,)) for own in controllers}
            self.benchmarks |= under if len(under) > 1 else {name: replace(problems, controllers=controllers)}
        return self.benchmarks

    @cached_property
    def overlap(self) -> Outcome[OverlapStage] | None:
        if held_out := self._held_out():
            return self.execute(OverlapStage(self.workspace, "problems-overlap", self.problems(), held_out))
        return None

    def start(self) -> Policy:
        """The weights that are profiled, and scored as the base: the model's own, or those after a warm start."""
        return self.supervise("before", self._read_pairs("before"), self.specs.base())

    def profile(self) -> Outcome[ProfileStage]:
        return self.profiles[0] if self.profiles else self._profile("", self.start())

    def plan(self) -> Outcome[Planning]:
        if not self.plans:
            self.problems()
            self.read_benchmarks()
            needs_profile = self.specs.strategy.profiles and not self.settings.plan.table
            self._plan("", self.profile() if needs_profile else None)
        return self.plans[0]

    def plan_from(self, table: Path) -> None:
        self.plans.append(self.execute(TablePlanStage(self.workspace, "plan", table=table, **self.specs.planning())))

    def table(self) -> Outcome[Stage]:
        """The difficulty table."""
        if self.specs.strategy.profiles_as_it_trains:
            self.train()
        return self.visits or self.profile()

    def train(self) -> Outcome[PhaseStage]:
        """Returns the last phase."""
        if not self.phases:
            self._train_epochs()
            if all(phase.found for phase in self.phases) and (why := self.results().no_signal):
                self.workspace.events.say(why)
            if self.specs.strategy.profiles_as_it_trains:
                first = [phase for phase in self.phases if phase.stage.span[0] < 1 / self.settings.plan.epochs]
                self.visits = self.execute(
                    VisitsStage(self.workspace, "profile-table", first, self.settings.plan.threshold)
                )
        return self.phases[-1]

    def final(self) -> Policy:
        trained = Trained.by(self.train())
        return self.supervise("after", self._read_pairs("after"), trained)

    def supervise(self, when: str, pairs: Outcome[PairsStage] | None, start: Policy) -> Policy:
        if pairs and when not in self.supervised:
            self.supervised[when] = self.execute(self.specs.supervised(when, pairs, start))
        return Trained.by(self.supervised[when]) if pairs else start

    def evaluate(self) -> None:
        last = self.train()
        final = self.final()
        if not any(evaluation.stage.policy == "base" for evaluation in self.evaluations):
            self.score("base", 0, self.start())
        if not self.workspace.is_dry:
            self._held_out_scores.catch_up(self._evaluated_steps(), self._scores_of, None)
        self.score("final", last.facts["last_step"] if last.found else None, final)
        for stage, step in self._evaluated_steps():
            self.score("step", step, stage.snapshot(step))

    def score(self, label: str, step: int | None, policy: Policy) -> None:
        scores = []
        for benchmark, sampling in self._samplings(f"step{step}" if label == "step" else label, policy).items():
            name, samples = sampling.name.removesuffix("-samples"), self.execute(sampling)
            stage = EvaluationStage(self.workspace, name, samples, benchmark, label, step)
            self.evaluations.append(evaluation := self.execute(stage))
            scores += [read_score(evaluation)] if evaluation.found else []
        for own in scores if step is not None else ():
            self.workspace.trackers.scores(own["benchmark"], own["step"], own)
        if scores and label != "step":
            self.workspace.events.say(describe(f"The {label} model", scores))

    def _held_out(self) -> list[Outcome[ProblemsStage]]:
        """The benchmarks whose problems may not be trained on."""
        if self.settings.data.keep_overlap:
            return []
        return list({each.parts[0].stage.name: each.parts[0] for each in self.read_benchmarks().values()}.values())

    def _read_pairs(self, when: str) -> Outcome[PairsStage] | None:
        if when not in self._pairs and (source := self.settings.sft.source(when)):
            self._pairs[when] = self.execute(self.specs.file_pairs(when, source, self._held_out()))
        return self._pairs.get(when)

    def _profile(self, epoch: str, policy: Policy) -> Outcome[ProfileStage]:
        commands = ("train", "profile") if epoch else ("profile",)
        samples = self.specs.samples(f"profile{epoch}-samples", "profile", self.problems(), policy, commands)
        self.profile_samples.append(self.execute(samples))
        spec = self.profile_samples[-1], self.settings.plan.threshold
        self.profiles.append(self.execute(ProfileStage(self.workspace, f"profile{epoch}-table", *spec)))
        return self.profiles[-1]

    def _profile_first_phase(self, plan: Outcome[Planning]) -> Outcome[SamplesStage]:
        problems = replace(self.problems(), only=lambda: read_plan(plan).filter(epoch=1, phase=1)["problem_id"])
        samples = self.specs.samples("profile-samples", "profile", problems, self.start(), ("train", "profile"))
        self.profile_samples.append(self.execute(replace(samples, to_train_on=True)))
        return self.profile_samples[-1]

    def _plan(self, epoch: str, profile: Outcome[ProfileStage] | None) -> Outcome[Planning]:
        spec = self.specs.planning()
        spec |= {"problems": self.problems(), "profile": profile, "overlap": self.overlap}
        commands = ("train",) if epoch else ("plan",)
        self.plans.append(self.execute(PlanStage(self.workspace, f"plan{epoch}", **spec, commands=commands)))
        return self.plans[-1]

    def _train_epochs(self) -> None:
        plan, epochs = self.plan(), self.settings.plan.epochs
        for epoch in range(1, epochs + 1):
            if epoch > 1 and self.settings.plan.reprofile:
                plan = self._plan(f"-epoch{epoch}", self._profile(f"-epoch{epoch}", Trained.by(self.phases[-1])))
            phases = phases_of(plan, epoch)
            ends = list(accumulate((1 if rows is None else len(rows) for rows in phases.values()), initial=0))
            for number, (name, rows) in enumerate(phases.items(), 1):
                ends_epoch = number == len(phases)
                span = tuple((epoch - 1 + end / ends[-1]) / epochs for end in ends[number - 1 : number + 1])
                stored = self._profile_first_phase(plan) if plan.stage.profile_samples and not self.phases else None
                place = self._after_earlier_phases() | {"ends_epoch": ends_epoch, "span": span, "stored": stored}
                place |= {"score_step": self._score_step}
                stage = self.specs.phase(name, self.problems(), plan, rows, snapshots=self._snapshots, **place)
                if self._train_phase(stage, rows is None or (ends_epoch and epoch == epochs) or stage.meets_limit):
                    return

    def _after_earlier_phases(self) -> dict[str, Any]:
        start, own = self.start(), self.settings.eval
        stopping = None
        if own.patience and own.every:
            stopping = EarlyStopping(own.patience, own.every, list(self._samplings("base", start).values()))
        paid, workers = [*start.after, *self.profile_samples], self.workspace.workers
        budget = Budget(self.settings.train, paid, list(self.phases), stopping, lambda: workers.reserve().ranks)
        return {"start": start, "parent": self.phases[-1] if self.phases else None, "budget": budget}

    def _train_phase(self, stage: PhaseStage, is_last: bool) -> bool:
        """Returns whether training ends here. The last phase must have its weights stored."""
        outcome = self.execute(replace(stage, needs=("weights",)) if is_last else stage)
        if outcome.found:
            self.workspace.trackers.steps(outcome.found.path / STEPS)
            is_last = is_last or stage.ends_training(outcome.found)
            if is_last and outcome.cached and not stage.states.part("weights"):
                outcome = self.execute(replace(stage, needs=("weights",)))
        self.phases.append(outcome)
        return is_last

    def _samplings(self, label: str, policy: Policy) -> dict[str, SamplesStage]:
        benchmarks, stages = self.read_benchmarks(), {}
        for name, problems in benchmarks.items():
            stage = self.specs.samples(f"evaluate-{label}-{name}-samples", "evaluate", problems, policy, ("evaluate",))
            alike = (other for other in benchmarks.values() if other.controllers == problems.controllers)
            stages[name] = replace(stage, beside=[other for other in alike if other is not problems])
        return stages

    def _evaluated_steps(self) -> Iterator[tuple[TrainingStage, int]]:
        for phase in filter(lambda phase: phase.found, self.phases):
            steps = range(phase.facts["first_step"], phase.facts["last_step"] + 1)
            yield from ((phase.stage, step) for step in steps if self._is_evaluated(step))

    def _score_step(self, stage: TrainingStage, step: int) -> float:
        """While training waits."""
        first = stage.parent.facts["last_step"] + 1 if stage.parent else 1
        own = [(stage, number) for number in range(first, step + 1) if self._is_evaluated(number)]
        earlier = [each for each in self._evaluated_steps() if each[1] < first]
        self._held_out_scores.catch_up([*earlier, *own], self._scores_of, step)
        return self._held_out_scores.means[step]

    def _scores_of(self, stage: TrainingStage, step: int) -> list[dict[str, Any]]:
        """Outside the executor, since it may be called within a phase's own task."""
        scores = []
        for benchmark, sampling in self._samplings(f"step{step}", stage.snapshot(step)).items():
            name = sampling.name.removesuffix("-samples")
            scores.append(
                read_score(EvaluationStage(self.workspace, name, sampling.make(), benchmark, "step", step).make())
            )
        return scores

    def _is_evaluated(self, step: int) -> bool:
        return self.evaluate_every is not None and step % self.evaluate_every == 0

    def _snapshots(self, step: int, policy: Policy) -> list[SamplesStage]:
        return list(self._samplings(f"step{step}", policy).values()) if self._is_evaluated(step) else []
