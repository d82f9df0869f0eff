"""`sgpo evaluate`: score a recipe's base and final models, a finished run's, or any model as it is."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from typing import Any

import polars as pl

from sgpo_core.commands.arguments import Launch, add_checkpoint, add_recipe, launch, require_recipe_or_run
from sgpo_core.commands.checks import check_before_work
from sgpo_core.commands.run import summarise
from sgpo_core.commands.session import Session
from sgpo_core.config.data import TrainSource
from sgpo_core.config.settings import Settings
from sgpo_core.errors import InputError
from sgpo_core.pipeline.reading import Benchmarks, read_benchmarks
from sgpo_core.pipeline.run import up_to_scores
from sgpo_core.pipeline.scoring import score
from sgpo_core.pipeline.setup import Setup
from sgpo_core.pipeline.training import starting_weights
from sgpo_core.problems import find_overlap
from sgpo_core.problems.cleaning.holdout import twins_of
from sgpo_core.results.checkpoints import checkpoint_of
from sgpo_core.results.named_runs import settings_of
from sgpo_core.results.results import Results
from sgpo_core.results.runs import Run, find_run
from sgpo_core.results.summary import summary_of
from sgpo_core.stages.cache import Cache
from sgpo_core.stages.subset import Subset, all_problems
from sgpo_core.stages.weights import Weights


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser, or_run=True)
    parser.add_argument("--model", help="score this folder, run or hub model as it is, with no profile and no training")
    add_checkpoint(parser)


def main(arguments: Namespace) -> Launch:
    require_recipe_or_run(arguments)
    require_one_thing(arguments.run, bool(arguments.model), arguments.checkpoint)
    if arguments.run:
        # Bad settings fail here, before Prefect saves them.
        settings_of(find_run(Session.in_terminal(arguments).store, arguments.run), arguments.overrides)
        return Launch("evaluate", {"run": arguments.run, "checkpoint": arguments.checkpoint})
    return launch(arguments, "evaluate", model=arguments.model, untrained=bool(arguments.model))


def require_one_thing(run: str | None, untrained: bool, checkpoint: str) -> None:
    if run and untrained:
        raise InputError("Give either a run or a model to score.")
    if checkpoint != "last" and not run:
        raise InputError("A checkpoint is one of a finished run, so name that run. `sgpo runs` lists them.")


def evaluate(session: Session, settings: Settings) -> dict[str, Any]:
    with session.opened(settings, "evaluate", only="evaluate") as (setup, cache):
        check_before_work(setup, cache, trains=False)
        up_to_scores(setup, cache)
        return summarise(session, setup, cache)


def evaluate_model(session: Session, settings: Settings) -> dict[str, Any]:
    with session.opened(settings, "evaluate", only="evaluate") as (setup, cache):
        benchmarks = _benchmarks(setup, cache)
        session.events.say(f"Scoring on {', '.join(benchmarks)}, with the prompt and the limits of the recipe.")
        score(setup, cache, benchmarks, setup.base, "base", 0)
        return summarise(session, setup, cache)


def evaluate_run(session: Session, settings: Settings, run: Run, checkpoint: str = "last") -> dict[str, Any]:
    """`settings` are the run's, with any changes. Its verifier and benchmarks are read as they are now."""
    for section in ("seed", "continues", "profile", "plan", "train", "teacher", "sft"):
        if getattr(settings, section) != getattr(run.settings, section):
            raise InputError(f"The run {run.title} is trained already, so its `{section}` cannot be changed.")
    with session.opened(settings, "evaluate", only="evaluate") as (setup, cache):
        trained, benchmarks = run.hold(cache.shelf), _benchmarks(setup, cache)
        if trained.base_identity != setup.model.identity:
            raise InputError(f"The model {setup.model.name} is not the one that the run {run.title} began with.")
        if not settings.data.keep_overlap:
            benchmarks = {name: _unseen(name, problems, trained, cache) for name, problems in benchmarks.items()}
        start = Weights(setup.model, trained.supervised.get("before"), start=setup.base)
        step, made = checkpoint_of(trained, checkpoint)
        is_tuned = made is trained.supervised.get("after")
        chosen = Weights(setup.model, made, Weights(setup.model, trained.phases[-1], start) if is_tuned else start)
        model = chosen.folder(cache.shelf)
        score(
            setup, cache, benchmarks, starting_weights(setup, cache, None) if settings.continues else start, "base", 0
        )
        score(setup, cache, benchmarks, chosen, "best" if checkpoint == "best" else "final", step)
        earlier = [own for own in trained.stages if not own.role.benchmark]
        result = summary_of(Results(run.settings, [*earlier, *cache.made.values()], cache.shelf, spent=cache.spent))
        return result | {"stages": [own.row() for own in cache.made.values()], "model": model}


def _benchmarks(setup: Setup, cache: Cache) -> Benchmarks:
    if not setup.settings.data.eval:
        raise InputError("There is no benchmark to score on. Set data.eval.")
    check_before_work(setup, cache, trains=False)
    return read_benchmarks(setup, cache)


def _unseen(name: str, problems: Subset, run: Results, cache: Cache) -> Subset:
    """Without the problems that the run really trained on, whatever its files hold now."""
    asked, trained = problems.whole, run.trained_on
    seen = set(asked["problem_id"]).intersection(trained["problem_id"])
    if not run.settings.environment.factory:
        leaked = trained.filter(pl.col("problem_id").is_in(find_overlap(trained, asked["problem"].to_list())))
        seen.update(find_overlap(asked, leaked["problem"].to_list()))
        if isinstance(problems.parts[0].stage.data.source, TrainSource):
            seen.update(_twins_of_trained(asked, run))
    if len(seen) == len(asked):
        raise InputError(
            f"This run trained on every problem of {name}. data.keep_overlap=true scores them all the same."
        )
    if seen:
        cache.events.say(
            f"This run trained on {len(seen)} of the {len(asked)} problems of {name}, or on their twins, so those are "
            "left out."
        )
    return replace(problems, without=frozenset(seen))


def _twins_of_trained(holdout: pl.DataFrame, run: Results) -> list[str]:
    """The run kept the twins of its own holdout out of training, and of no other."""
    files = [own for own in run.of("problems", "problems") if str(own.role.source).startswith("holdout")]
    own = [all_problems([file]) for file in files if file.role.benchmark]
    parts = (part.select("problem_id", "problem") for part in (holdout, run.problems, run.trained_on, *own))
    whole = pl.concat(parts).unique("problem_id", maintain_order=True)
    ids, new = whole["problem_id"], set(holdout["problem_id"]).difference(*(part["problem_id"] for part in own))
    is_trained, is_new = ids.is_in(run.trained_on["problem_id"].to_list()).to_numpy(), ids.is_in(new)
    pairs = zip(ids.filter(is_new), twins_of(whole, is_new), strict=True)
    return [problem_id for problem_id, twins in pairs if is_trained[twins].any()]
