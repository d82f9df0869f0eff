"""Talks to a run's model, under the prompt and with the tools that it was trained with."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import count

from sgpo_core.commands.checks import load_environment
from sgpo_core.commands.runs import Run
from sgpo_core.config.load import load_settings
from sgpo_core.episodes.chat_format import ChatFormat
from sgpo_core.episodes.environment import Episodes
from sgpo_core.errors import InputError
from sgpo_core.problems import messages_for, training_by_name
from sgpo_core.rewards.grade import Attempt, Grade, Origin, Verdict
from sgpo_core.rl.environment import Job
from sgpo_core.rl.roll_out import as_room_allows, roll_out
from sgpo_core.rl.trajectory import Problem, Trajectory
from sgpo_core.rollout.sampler import derive_seed
from sgpo_core.stages.dag import Pipeline
from sgpo_core.stages.saved_models import whole_model
from sgpo_core.stages.workspace import Events


@contextmanager
def chatting(run: Run, overrides: list[str], events: Events) -> Iterator[Callable[[str], Trajectory]]:
    """Yields a function that answers one question on its own, sampled as in evaluation."""
    with run.opened("check", events) as trained:
        if run.settings.environment.factory:
            raise InputError("This run's episodes begin with its environment's `reset`, which needs a row of data.")
        if not (weights := trained.workspace.find("weights", trained.last.key)):
            raise InputError(f"The store no longer has this run's weights, weights/{trained.last.key}.")
        # The stored model is whole, and one question needs none of the run's hardware.
        folder = whole_model(trained.workspace, weights)
        own = run.settings.model_copy(update={"model": str(folder), "resources": type(run.settings.resources)()})
        settings = load_settings(own, ["resources.sampler=torch", *overrides])
        pipeline = Pipeline(settings, run.store, events)
        with pipeline.workspace.opened("check"):
            yield _answering(pipeline)


def _answering(pipeline: Pipeline) -> Callable[[str], Trajectory]:
    settings, workspace, base, spec = (
        pipeline.settings,
        pipeline.workspace,
        pipeline.specs.base(),
        pipeline.specs.environment,
    )
    load_environment(pipeline)
    prompt, stop = settings.prompt_for(next(iter(training_by_name(settings.data).values()))), settings.sampling.stop
    chat = ChatFormat(base.model.tokenizer, spec.schemas, prompt.template_args, base.model.stop_ids(stop))
    environment = Episodes(
        spec, [spec.controller("direct")], {"": chat}, workspace.context - settings.eval_max_tokens, _ungraded
    )
    decoding = base.model.decoding(settings.eval_max_tokens, stop, settings.eval.temperature, settings.eval.top_p)
    workspace.running_workers().have_weights(base.key, base.files)
    numbers = count()

    def answer(question: str) -> Trajectory:
        messages = messages_for(question, None, prompt)
        origin = Origin(prefill=prompt.prefill or "", messages=messages)
        job = Job(
            Problem("", chat.prompt(messages), question, origin=origin),
            [derive_seed(settings.eval.seed, next(numbers))],
        )
        [(_, trajectory)] = roll_out(as_room_allows([job]), environment, workspace.workers.engines.queue, decoding)
        return trajectory

    return answer


def _ungraded(attempt: Attempt) -> Future[Grade]:
    (grade := Future[Grade]()).set_result(Grade(Verdict.NOT_APPLICABLE, None))
    return grade
