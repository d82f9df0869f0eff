"""`sgpo distill`: teach a student the trained model's shortest right answers."""

from argparse import ArgumentParser, Namespace
from functools import partial
from typing import Any

from sgpo_core.commands.arguments import Launch, add_recipe, launch
from sgpo_core.commands.checks import check_before_work
from sgpo_core.commands.session import Session
from sgpo_core.config.load import given
from sgpo_core.config.reward import RewardSettings
from sgpo_core.config.settings import Settings
from sgpo_core.config.teacher import TeacherSettings
from sgpo_core.config.train import TrainSettings
from sgpo_core.cost.ledger import Cost
from sgpo_core.errors import InputError
from sgpo_core.pipeline.distill import ask_teacher, teach
from sgpo_core.pipeline.engines import working
from sgpo_core.pipeline.reading import read_benchmarks
from sgpo_core.pipeline.setup import Setup
from sgpo_core.results.summary import ledger
from sgpo_core.stages.states import state_bytes


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--student", metavar="MODEL", help="a folder, a run or a hub name (distill.student)")


def main(arguments: Namespace) -> Launch:
    arguments.overrides += given({"distill.student": arguments.student})
    return launch(arguments, "distill")


def distill(session: Session, settings: Settings) -> dict[str, Any]:
    """The student gets the devices once the teacher has left them."""
    if settings.environment.has_episodes:
        raise InputError(
            "A student learns single answers, which would lack an episode's other turns. Unset `environment`."
        )
    with session.opened(settings, "distill") as (teacher, cache):
        student = Setup(_student_settings(teacher), teacher.files)
        needed = 2 * state_bytes(student.model.shape.parameters, bool(settings.sft.lora_rank))
        cache.workers.before_start.append(partial(session.store.require_space, needed, "Training the student"))
        check_before_work(teacher, cache, trains=settings.distill.teacher == "trained")
        benchmarks = read_benchmarks(student, cache, "problems-student")
        problems, answers = ask_teacher(teacher, cache)
        cache.shelf.settle()
        cache.workers.group.close()
        on_the_teacher = cache.spent["profile"] + cache.spent.pop("train", Cost())
        with working(student, cache.shelf, cache.events) as cache.workers:
            model = teach(student, cache, benchmarks, problems, answers).folder(cache.shelf)
        run, spent = session.results(teacher, cache), cache.spent
    taught = run.supervised.pop("student")
    return {
        "stages": [stage.row() for stage in run.stages],
        "answers": answers.facts["answers"],
        "scores": [evaluation.score for evaluation in run.evaluations],
        "model": model,
    } | ledger(
        ("teacher's training", [*run.profile_samples, *run.phases, *run.supervised.values()], on_the_teacher),
        ("teacher's samples", run.of("distill", "samples"), spent["distill"]),
        ("student's training", [taught], spent["train"]),
        ("evaluate", run.of("evaluate", "samples"), spent["evaluate"]),
    )


def _student_settings(teacher: Setup) -> Settings:
    """Without what belongs to the teacher: its training, its server, and stop tokens that the student lacks."""
    settings = teacher.settings
    teachers = teacher.model.stop_tokens(settings.sampling.stop)
    settings = settings.model_copy(update={"model": settings.distill.student or settings.model})
    lacking = teachers.keys() - Setup(settings, teacher.files).model.stop_tokens(settings.sampling.stop).keys()
    stop = [text for text in settings.sampling.stop if text not in lacking]
    own = {
        "sampling": settings.sampling.model_copy(update={"stop": tuple(stop)}),
        "resources": settings.resources.model_copy(update={"server": None, "samplers": None}),
        "reward": RewardSettings(**settings.reward.verifier_only().model_dump()),
    }
    return settings.model_copy(update=own | {"train": TrainSettings(), "teacher": TeacherSettings()})
