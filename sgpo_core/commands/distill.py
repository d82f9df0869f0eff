"""Distillation: sample a teacher, keep its shortest right answers, fine-tune a student on them, and score both."""

from typing import Any

from sgpo_core.commands.checks import check_before_work
from sgpo_core.commands.summary import ledger
from sgpo_core.config.reward import RewardSettings
from sgpo_core.config.settings import Settings
from sgpo_core.config.train import TrainSettings
from sgpo_core.errors import InputError
from sgpo_core.stages.dag import Pipeline
from sgpo_core.stages.grades import AnswersStage, read_score
from sgpo_core.stages.user_files import UserFiles


def run_distillation(teacher: Pipeline) -> dict[str, Any]:
    """Returns the `--json` object. The student gets the devices once the teacher has left them."""
    if teacher.settings.environment.has_episodes:
        raise InputError(
            "A student learns single answers, which would lack an episode's other turns. Unset `environment`."
        )
    first, trained = teacher.workspace, teacher.settings.distill.teacher == "trained"
    settings = _student_settings(teacher.settings, first.files)
    student = Pipeline(settings, first.store, first.events, teacher.executor, first.files)
    with student.workspace.opened("distill-student"):
        student.read_benchmarks("problems-student")
        with first.opened("distill"):
            check_before_work(teacher, trains=trained)
            overlap = teacher.overlap
            policy = teacher.final() if trained else teacher.specs.base()
            sampling = teacher.specs.samples("distill-samples", "distill", teacher.problems(), policy, ())
            samples = teacher.execute(sampling)
            answers = teacher.execute(AnswersStage(first, "distill-answers", samples, overlap))
            teacher.score("teacher", None, policy)
        student.score("untaught", None, student.specs.base())
        pairs = student.execute(student.specs.student_pairs(answers))
        taught = student.supervise("student", pairs, student.specs.base())
        student.score("student", None, taught)
        model = taught.folder()

    evaluations, spent = [*teacher.evaluations, *student.evaluations], student.workspace.spent
    training = [*teacher.profile_samples, *teacher.phases, *teacher.supervised.values()]
    return {
        "stages": [outcome.row() for each in (teacher, student) for outcome in each.outcomes.values()],
        "answers": {name: value for name, value in answers.facts.items() if name not in ("verdicts", "beyond_range")},
        "scores": [read_score(evaluation) for evaluation in evaluations],
        "model": model,
    } | ledger(
        ("teacher's training", training, first.spent["profile"] + first.spent["train"]),
        ("teacher's samples", [samples], first.spent["distill"]),
        ("student's training", student.supervised.values(), spent["train"]),
        ("evaluate", [each.stage.samples for each in evaluations], first.spent["evaluate"] + spent["evaluate"]),
    )


def _student_settings(settings: Settings, files: UserFiles) -> Settings:
    """Without what belongs to the teacher: its training, its server, and stop tokens that the student lacks."""
    teachers = files.model(settings).stop_tokens(settings.sampling.stop)
    settings = settings.model_copy(update={"model": settings.distill.student or settings.model})
    lacking = teachers.keys() - files.model(settings).stop_tokens(settings.sampling.stop).keys()
    stop = [text for text in settings.sampling.stop if text not in lacking]
    own = {
        "sampling": settings.sampling.model_copy(update={"stop": tuple(stop)}),
        "resources": settings.resources.model_copy(update={"server": None, "samplers": None}),
        "reward": RewardSettings(**settings.reward.verifier_only().model_dump()),
    }
    return settings.model_copy(update=own | {"train": TrainSettings()})
