"""Distillation: sample a teacher, keep its shortest right answers, fine-tune a student on them, and score both."""

from sgpo_core.pipeline.profiling import training_samples
from sgpo_core.pipeline.reading import Benchmarks, read_inputs, room_for_pairs
from sgpo_core.pipeline.run import up_to_training
from sgpo_core.pipeline.scoring import score
from sgpo_core.pipeline.setup import Setup
from sgpo_core.pipeline.training import fine_tune
from sgpo_core.stages.cache import Cache
from sgpo_core.stages.grades import AnswersStage
from sgpo_core.stages.made import Made
from sgpo_core.stages.pairs import StudentPairsStage
from sgpo_core.stages.subset import Subset
from sgpo_core.stages.weights import Weights
from sgpo_core.store.records import Role


def ask_teacher(setup: Setup, cache: Cache) -> tuple[Subset, Made]:
    """Returns the problems, and the answers that were kept."""
    inputs, own = read_inputs(setup, cache), setup.settings.distill
    teacher = up_to_training(setup, cache) if own.teacher == "trained" else setup.base
    stage = training_samples(setup, teacher, inputs.problems, "distill", own.samples, 0)
    samples = cache.get(stage, Role(part="distill", name="distill-samples"))
    stage_of_answers = AnswersStage(samples, inputs.problems, inputs.overlap)
    answers = cache.get(stage_of_answers, Role(part="distill", name="distill-answers"))
    score(setup, cache, inputs.benchmarks, teacher, "teacher", None)
    return inputs.problems, answers


def teach(student: Setup, cache: Cache, benchmarks: Benchmarks, problems: Subset, answers: Made) -> Weights:
    score(student, cache, benchmarks, student.base, "untaught", None)
    stage = StudentPairsStage(student.model, student.settings.sampling.stop, room_for_pairs(student), answers, problems)
    pairs = cache.get(stage, Role(part="problems", name="problems-pairs-student", policy="student"))
    taught = fine_tune(student, cache, pairs, student.base)
    score(student, cache, benchmarks, taught, "student", None)
    return taught
