"""`sgpo chat`: ask a run's model questions, under the prompt and with the tools that it was trained with."""

import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import count

from rich.console import Console

from sgpo_core.commands.arguments import Output, add_checkpoint
from sgpo_core.commands.checks import check_environment
from sgpo_core.commands.session import Session
from sgpo_core.commands.terminal import print_all
from sgpo_core.config.load import load_settings
from sgpo_core.config.resources import ResourceSettings
from sgpo_core.episodes.chat_format import ChatFormat
from sgpo_core.episodes.environment import Episodes
from sgpo_core.errors import InputError
from sgpo_core.pipeline.setup import Setup
from sgpo_core.problems import messages_for, training_by_name
from sgpo_core.results.checkpoints import checkpoint_of
from sgpo_core.results.runs import Run, all_runs, find_run
from sgpo_core.rewards.grade import Attempt, Grade, Origin, Verdict, done
from sgpo_core.rl.environment import Job
from sgpo_core.rl.roll_out import as_room_allows, roll_out
from sgpo_core.rl.trajectory import Problem, Trajectory
from sgpo_core.rollout.sampler import derive_seed
from sgpo_core.stages.cache import Cache


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="RUN", help="a run's name or id (the newest that has finished)")
    parser.add_argument("--run", help=SUPPRESS)
    add_checkpoint(parser)


def main(arguments: Namespace) -> Output:
    session, wanted, turns = Session.in_terminal(arguments), arguments.name or arguments.run, []
    runs = (
        [find_run(session.store, wanted)] if wanted else [own for own in all_runs(session.store) if own.record.finished]
    )
    if not runs:
        raise InputError(f"No run has finished in {session.store.root}.")
    console = Console(file=sys.__stdout__, markup=False, highlight=False, emoji=False, quiet=arguments.json)
    with chatting(session, runs[-1], arguments.overrides, arguments.checkpoint) as answer:
        for question in filter(None, map(str.strip, sys.stdin)):
            try:
                said = answer(question)
            except InputError as error:
                session.events.say(str(error))
                continue
            text = said.episode.transcript if said.episode and said.episode.tool_calls else said.text
            turns.append(
                {"question": question, "answer": said.problem.origin.prefill + text, "finished": said.finished}
            )
            print_all([f"{turns[-1]['answer']}{'' if said.finished else ' [cut off]'}"], console)
    return {"turns": turns}, []


@contextmanager
def chatting(
    session: Session, run: Run, overrides: list[str], checkpoint: str
) -> Iterator[Callable[[str], Trajectory]]:
    """Yields a function that answers one question on its own, sampled as in evaluation."""
    with run.opened("chat") as trained:
        if run.settings.environment.may_score:
            raise InputError(
                "This run's episodes begin with its agent or its environment's `reset`, which needs a row of data."
            )
        # The stored model is whole, and one question needs none of the run's hardware.
        step, made = checkpoint_of(trained, checkpoint)
        own = run.settings.model_copy(update={"model": str(trained.model(made)), "resources": ResourceSettings()})
        settings = load_settings(own, ["resources.sampler=torch", *overrides])
        with session.opened(settings, "chat", resumable=False) as (setup, cache):
            answer = _answering(setup, cache)
            session.events.say(
                f"This is the model of {run.title} after step {step}. Each line is a question of its own, and Ctrl-D "
                "ends the chat."
            )
            yield answer


def _answering(setup: Setup, cache: Cache) -> Callable[[str], Trajectory]:
    settings, workers, base, spec = setup.settings, cache.workers, setup.base, setup.environment
    check_environment(setup)
    prompt, stop = settings.prompt_for(next(iter(training_by_name(settings.data).values()))), settings.sampling.stop
    chat = ChatFormat(base.model.tokenizer, spec.schemas, prompt.template_args, base.model.stop_ids(stop))
    environment = Episodes(
        spec,
        [spec.controller("direct")],
        {"": chat},
        workers.base.context - settings.eval_max_tokens,
        _ungraded,
        base.model.stop_strings,
    )
    decoding = base.model.decoding(settings.eval_max_tokens, stop, settings.eval.temperature, settings.eval.top_p)
    base.load(cache.shelf, workers)
    numbers = count()

    def answer(question: str) -> Trajectory:
        messages = messages_for(question, None, prompt)
        origin = Origin(prefill=prompt.prefill or "", messages=messages)
        job = Job(
            Problem("", chat.prompt(messages), question, origin=origin),
            [derive_seed(settings.eval.seed, next(numbers))],
        )
        [(_, trajectory)] = roll_out(as_room_allows([job]), environment, workers.group.engines.queue, decoding)
        return trajectory

    return answer


def _ungraded(attempt: Attempt) -> Future[Grade]:
    return done(Grade(Verdict.NOT_APPLICABLE, None))
