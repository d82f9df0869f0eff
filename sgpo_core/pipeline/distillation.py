"""Distillation: sample a teacher, keep its shortest right answers, fine-tune a student on them, and score both."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import polars as pl

from sgpo_core.config.reward import RewardSettings, VerifierSettings
from sgpo_core.config.settings import Settings, TrainSettings
from sgpo_core.cost.ledger import Cost, total
from sgpo_core.errors import InputError
from sgpo_core.pipeline.dag import Pipeline
from sgpo_core.pipeline.grades import GradesStage
from sgpo_core.pipeline.model_source import find_model
from sgpo_core.pipeline.pairs import PairsStage
from sgpo_core.pipeline.preflight import check_before_work
from sgpo_core.pipeline.run import Run
from sgpo_core.pipeline.samples import Policy, SamplesStage
from sgpo_core.pipeline.stage import Outcome, cost_of
from sgpo_core.pipeline.summary import score_row
from sgpo_core.pipeline.supervised import SupervisedStage
from sgpo_core.problems import ProblemSet
from sgpo_core.problems.problem_set import DROPPED
from sgpo_core.store.digests import table_digest

ANSWERS = "answers.parquet"


class AnswersStage(GradesStage):
    kind = "answers"

    def __init__(self, run: Run, samples: Outcome, overlap: Outcome | None) -> None:
        super().__init__(run, "distill-answers", samples)
        self._left_out = overlap.facts["problem_ids"] if overlap else []

    def inputs(self) -> dict[str, Any]:
        problems = table_digest(self.samples.problems.frame, "problem", "history")
        return super().inputs() | {"problems": problems, "left_out": self._left_out}

    def summarise(self, graded: pl.DataFrame, folder: Path) -> dict[str, Any]:
        # An answer that was cut off may be graded right, but would teach the student to stop in mid-sentence.
        right = graded.filter("finished", pl.col("verdict") == "right", ~pl.col("problem_id").is_in(self._left_out))
        if right.is_empty():
            raise InputError(
                "The teacher finished no right answer, so there is nothing to teach. "
                "Raise sampling.max_tokens or distill.samples, or use easier problems."
            )
        shortest = right.sort("problem_id", "tokens", "index").unique("problem_id", keep="first", maintain_order=True)
        texts = self.samples.read(["problem_id", "index", "text"]).select("problem_id", "index", answer="text")
        problems = self.samples.problems.frame.select("problem_id", "problem", "history", "row", "file")
        kept = shortest.select("problem_id", "index", "tokens").join(texts, on=["problem_id", "index"])
        kept.join(problems, on="problem_id").sort("problem_id").write_parquet(folder / ANSWERS)
        # Each problem counts once on both sides, or the shortest answers could seem the longer ones.
        typical = right.group_by("problem_id").agg(pl.mean("tokens")).sort("problem_id")
        lengths = {"right_tokens": typical["tokens"].mean(), "kept_tokens": kept["tokens"].mean()}
        return {"problems": len(problems), "kept": len(kept), **lengths}


class _StudentPairsStage(PairsStage):
    """From the text, since the student may have another tokenizer."""

    def inputs(self) -> dict[str, Any]:
        return {"answers": self.after[0].key, "model": self.run.model.identity}

    def read(self) -> ProblemSet:
        answers = pl.read_parquet(self.after[0].artifact.path / ANSWERS, glob=False)
        return ProblemSet(answers, pl.DataFrame(schema=DROPPED), len(answers))


def run_distillation(run: Run) -> dict[str, Any]:
    """Returns the `--json` object. The student gets the devices once the teacher has left them."""
    teacher, student = Pipeline(run), Pipeline(run.with_settings(_student_settings(run.settings)))
    with student.run.opened("distill-student"):
        student.read_benchmarks("problems-student")
        with run.opened("distill"):
            check_before_work(run, "distill")
            overlap = teacher.overlap()
            policy = teacher.final() if run.settings.distill.teacher == "trained" else Policy.base(run)
            samples = run.execute(SamplesStage(run, "distill-samples", teacher.problems(), policy))
            answers = run.execute(AnswersStage(run, samples, overlap))
            teacher.score("teacher", None, policy)
        learner, base = student.run, Policy.base(student.run)
        student.score("untaught", None, base)
        pairs = learner.execute(_StudentPairsStage(learner, "problems-pairs-student", [answers], run.settings.prompt))
        lessons = SupervisedStage(learner, "train-sft-student", pairs, base)
        taught = learner.execute(lessons)
        student.score("student", None, lessons.policy(taught))
        model = str(lessons.weights())

    evaluations = [*teacher.evaluations, *student.evaluations]
    sampling = [profile.stage.after[0] for profile in teacher.profiles]
    costs = {
        "teacher's training": (
            [*sampling, *teacher.phases, *teacher.supervised.values()],
            [run.spent["profile"], run.spent["train"]],
        ),
        "teacher's samples": ([samples], [run.spent["distill"]]),
        "student's training": ([taught], [learner.spent["train"]]),
        "evaluate": (
            [each.outcome.stage.after[0] for each in evaluations],
            [run.spent["evaluate"], learner.spent["evaluate"]],
        ),
    }
    parts: dict[str, tuple[Cost, Cost]] = {
        part: (total(map(cost_of, made)), total(new)) for part, (made, new) in costs.items() if made
    }
    method = total(cost for part, (cost, _) in parts.items() if part != "evaluate")
    return {
        "stages": [outcome.row() for each in (run, learner) for outcome in each.outcomes.values()],
        "answers": {name: value for name, value in answers.facts.items() if name != "verdicts"},
        "scores": [score_row(evaluation) for evaluation in evaluations],
        "model": model,
        "flops": {"paper": method.paper, "executed": method.executed},
        "ledger": [{"part": part, **asdict(cost), "new": asdict(new)} for part, (cost, new) in parts.items()],
    }


def _student_settings(settings: Settings) -> Settings:
    """Without what belongs to the teacher: its training, its server, and stop tokens that the student lacks."""
    name, stop = settings.distill.student or settings.model, settings.sampling.stop
    if stop:
        tokenizer = find_model(name, settings.trust_remote_code).tokenizer
        stop = tuple(text for text in stop if len(tokenizer.encode(text, add_special_tokens=False)) == 1)
    reward = RewardSettings(**settings.reward.model_dump(include=set(VerifierSettings.model_fields)))
    own = {
        "sampling": settings.sampling.model_copy(update={"stop": stop}),
        "resources": settings.resources.model_copy(update={"server": None, "samplers": None}),
    }
    return settings.model_copy(update=own | {"model": name, "train": TrainSettings(), "reward": reward})
