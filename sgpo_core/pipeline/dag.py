"""The order of the stages: problems, profile, plan, phases, evaluation."""

from dataclasses import dataclass, field
from pathlib import Path

from sgpo_core.config.data import PromptSettings
from sgpo_core.errors import InputError
from sgpo_core.pipeline.grades import EvaluationStage, ProfileStage
from sgpo_core.pipeline.pairs import FilePairsStage
from sgpo_core.pipeline.phases import PhaseStage, phases_of
from sgpo_core.pipeline.plans import PlanStage, TablePlanStage
from sgpo_core.pipeline.problems import OverlapStage, Problems, ProblemsStage
from sgpo_core.pipeline.run import Run
from sgpo_core.pipeline.samples import Policy, SamplesStage
from sgpo_core.pipeline.stage import Outcome, Stage
from sgpo_core.pipeline.step_log import STEPS
from sgpo_core.pipeline.supervised import SupervisedStage
from sgpo_core.pipeline.unplanned import UnplannedTraining
from sgpo_core.problems import source_name


@dataclass(frozen=True)
class Evaluation:
    benchmark: str
    policy: str
    """ "base", "final", or "step" along the way."""
    step: int | None
    outcome: Outcome


@dataclass
class Pipeline:
    """Each method runs what it needs first, and does nothing the second time."""

    run: Run
    train_problems: Problems | None = None
    benchmarks: dict[str, Problems] = field(default_factory=dict)
    profiles: list[Outcome] = field(default_factory=list)
    plans: list[Outcome] = field(default_factory=list)
    phases: list[Outcome] = field(default_factory=list)
    supervised: dict[str, Outcome] = field(default_factory=dict)
    """By "before" and "after"."""
    evaluations: list[Evaluation] = field(default_factory=list)

    def everything(self) -> None:
        # All problem files are read first, so that a bad one is found before any long work.
        self.problems()
        self.read_benchmarks()
        self._pairs("after")
        self.plan()
        self.evaluate_base()
        self.evaluate()

    def problems(self) -> Problems:
        if self.train_problems is None:
            run, settings = self.run, self.run.settings
            source, max_tokens = settings.data.train_source(), settings.sampling.max_tokens
            outcome = run.execute(ProblemsStage(run, "problems-train", source, max_tokens, "sampling.max_tokens"))
            self.train_problems = Problems(outcome, settings.data.limit)
        return self.train_problems

    def read_benchmarks(self, prefix: str = "problems-eval") -> dict[str, Problems]:
        run, settings = self.run, self.run.settings
        setting = "eval.max_tokens" if settings.eval.max_tokens else "sampling.max_tokens"
        for source in [] if self.benchmarks else settings.data.eval_sources():
            if (name := source_name(source)) in self.benchmarks:
                raise InputError(f'Two benchmarks are called {name!r}. In data.eval, give one {{path=…, name="…"}}.')
            stage = ProblemsStage(run, f"{prefix}-{name}", source, settings.eval_max_tokens, setting)
            self.benchmarks[name] = Problems(run.execute(stage), settings.eval.limit)
        return self.benchmarks

    def held_out(self) -> list[Outcome]:
        """The benchmarks whose problems may not be trained on."""
        return [] if self.run.settings.data.keep_overlap else [each.outcome for each in self.read_benchmarks().values()]

    def overlap(self) -> Outcome | None:
        held_out = self.held_out()
        return self.run.execute(OverlapStage(self.run, self.problems(), held_out)) if held_out else None

    def start(self) -> Policy:
        """The weights that are profiled, and scored as the base: the model's own, or those after a warm start."""
        return self._supervise("before", Policy.base(self.run))

    def final(self) -> Policy:
        self.train()
        return self._supervise("after", self._trained())

    def profile(self) -> Outcome:
        return self.profiles[0] if self.profiles else self._profile("profile", self.start())

    def plan(self) -> Outcome:
        if not self.plans:
            self.problems()
            self.read_benchmarks()
            self._plan("plan", self.profile() if self.run.settings.plan.profiles else None)
        return self.plans[0]

    def plan_from(self, table: Path) -> None:
        self.plans.append(self.run.execute(TablePlanStage(self.run, table)))

    def train(self) -> Outcome:
        """Returns the last phase."""
        run, settings, plan = self.run, self.run.settings, self.plan()
        for epoch in [] if self.phases else range(1, settings.plan.epochs + 1):
            if epoch > 1 and settings.plan.reprofile:
                plan = self._plan(f"plan-epoch{epoch}", self._profile(f"profile-epoch{epoch}", self._trained()))
            if plan.found is None:
                self.phases.append(run.execute(UnplannedTraining(run, "train")))
                break
            for phase in phases_of(plan, epoch):
                parent = self.phases[-1] if self.phases else None
                stage = PhaseStage(run, phase, self.problems(), plan, parent, self.start())
                stage.snapshots = self._snapshots
                # DAPO may take fewer steps than its rows allow, which only its record shows.
                capped = settings.plan.strategy != "dapo" and stage.most_steps >= (settings.train.max_steps or 2**62)
                if capped or (phase.ends_epoch and epoch == settings.plan.epochs):
                    stage.needs = ("weights",)
                self.phases.append(outcome := run.execute(stage))
                if outcome.found:
                    run.trackers.steps(outcome.found.path / STEPS)
                if capped or (outcome.found and outcome.facts["last_step"] == settings.train.max_steps):
                    if not stage.needs and not (run.workers.trained_to == stage.key or stage.states.part("weights")):
                        self.phases[-1] = run.execute(stage.needing("weights"))
                    return self.phases[-1]
        return self.phases[-1]

    def evaluate_base(self) -> None:
        if not self.evaluations:
            self.score("base", 0, self.start())

    def evaluate(self) -> None:
        last = self.train()
        self.score("final", last.facts["last_step"] if last.found else None, self.final())
        for phase in self.phases:
            if phase.found and isinstance(phase.stage, PhaseStage):
                for step in filter(self._is_evaluated, range(phase.facts["first_step"], phase.facts["last_step"] + 1)):
                    self.score("step", step, phase.stage.snapshot(step))
        if not any(evaluation.policy == "base" for evaluation in self.evaluations):
            self.score("base", 0, self.start())

    def _profile(self, name: str, policy: Policy) -> Outcome:
        samples = self.run.execute(SamplesStage(self.run, f"{name}-samples", self.problems(), policy))
        self.profiles.append(self.run.execute(ProfileStage(self.run, f"{name}-table", samples)))
        return self.profiles[-1]

    def _plan(self, name: str, profile: Outcome | None) -> Outcome:
        self.plans.append(self.run.execute(PlanStage(self.run, name, self.problems(), profile, self.overlap())))
        return self.plans[-1]

    def _pairs(self, when: str) -> Outcome | None:
        run, name = self.run, f"problems-pairs-{when}"
        if name not in run.outcomes and (source := run.settings.sft.source(when)):
            # Instructions are not problems, so they get no template that asks for a boxed answer.
            prompt = run.settings.prompt if when == "before" else PromptSettings(template="{problem}")
            run.execute(FilePairsStage(run, name, source, prompt, self.held_out()))
        return run.outcomes.get(name)

    def _supervise(self, when: str, start: Policy) -> Policy:
        if (pairs := self._pairs(when)) is None:
            return start
        if when not in self.supervised:
            self.supervised[when] = self.run.execute(SupervisedStage(self.run, f"train-sft-{when}", pairs, start))
        stage = self.supervised[when].stage
        assert isinstance(stage, SupervisedStage)
        return stage.policy(self.supervised[when])

    def _trained(self) -> Policy:
        last = self.phases[-1]
        assert isinstance(last.stage, PhaseStage | UnplannedTraining)
        return last.stage.policy(last)

    def score(self, label: str, step: int | None, policy: Policy) -> None:
        for benchmark, stage in self._samplings(f"step{step}" if label == "step" else label, policy).items():
            samples = self.run.execute(stage)
            scores = self.run.execute(EvaluationStage(self.run, stage.name.removesuffix("-samples"), samples))
            self.evaluations.append(Evaluation(benchmark, label, step, scores))
            if scores.found and step is not None:
                self.run.trackers.scores(benchmark, step, scores.facts["score"])

    def _samplings(self, label: str, policy: Policy) -> dict[str, Stage]:
        return {
            name: SamplesStage(self.run, f"evaluate-{label}-{name}-samples", problems, policy)
            for name, problems in self.read_benchmarks().items()
        }

    def _is_evaluated(self, step: int) -> bool:
        every = self.run.settings.eval.every
        return every is not None and step % every == 0

    def _snapshots(self, step: int, policy: Policy) -> list[Stage]:
        return list(self._samplings(f"step{step}", policy).values()) if self._is_evaluated(step) else []
