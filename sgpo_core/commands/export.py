"""`sgpo export`: write a run's final model, LoRA adapter, difficulty table or plan for use elsewhere."""

import shutil
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any
from uuid import uuid4

import polars as pl

from sgpo_core.commands.arguments import Output, add_recipe, require_recipe_or_run
from sgpo_core.commands.session import Session, stored_run
from sgpo_core.config.load import load_settings
from sgpo_core.config.settings import Settings
from sgpo_core.errors import InputError
from sgpo_core.pipeline.run import up_to_plan, up_to_profile, up_to_scores, up_to_training
from sgpo_core.pipeline.setup import Setup
from sgpo_core.problems import messages_for
from sgpo_core.problems.formats.delimited import FORMULA
from sgpo_core.results.model_card import model_card
from sgpo_core.results.results import Results
from sgpo_core.stages.cache import Cache, NotCached
from sgpo_core.stages.grades import read_difficulty
from sgpo_core.stages.made import Made
from sgpo_core.stages.plan import PLAN
from sgpo_core.store.artifact import MANIFEST
from sgpo_core.training.options import ADAPTER

_WEIGHTS = ("model", "adapter")
_FORMATS = (".parquet", ".pq", "", ".jsonl", ".csv")


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser, or_run=True)
    parser.add_argument("--what", choices=(*_WEIGHTS, "table", "plan"), default="model", help="what to write (model)")
    parser.add_argument(
        "--checkpoint", choices=("last", "best"), default="last", help="best is by held-out score (last)"
    )
    parser.add_argument(
        "--to", type=Path, required=True, metavar="PATH", help="a new folder, or a .parquet, .jsonl or .csv file"
    )


def main(arguments: Namespace) -> Output:
    require_recipe_or_run(arguments)
    what = arguments.what
    if arguments.run:
        opened = stored_run(arguments).opened("export")
    else:
        opened = cached_run(Session.in_terminal(arguments), load_settings(arguments.recipe, arguments.overrides), what)
    result = export(opened, what, arguments.to, arguments.checkpoint == "best")
    return result, [f"Wrote the {what}{f' of step {step}' if (step := result.get('step')) else ''} to {result['path']}"]


@contextmanager
def cached_run(session: Session, settings: Settings, what: str) -> Iterator[Results]:
    """As far as this export needs it. A model is exported with whatever scores it has."""
    if not settings.eval.every:
        # No step is then due, but one whose weights and scores are stored is still found.
        settings = settings.model_copy(update={"eval": settings.eval.model_copy(update={"every": sys.maxsize})})
    with session.opened(settings, "export", only="report", resumable=False) as (setup, cache):
        try:
            {"table": _up_to_table, "plan": up_to_plan}.get(what, up_to_scores)(setup, cache)
        except NotCached as lack:
            if lack.missing.role.part != "evaluate":
                raise
        yield session.results(setup, cache)


def _up_to_table(setup: Setup, cache: Cache) -> None:
    """A profile of every problem comes before the table that training left."""
    try:
        up_to_profile(setup, cache)
    except NotCached:
        if not setup.strategy.keeps_table:
            raise
        up_to_training(setup, cache)


def export(opened: AbstractContextManager[Results], what: str, target: Path, best: bool = False) -> dict[str, Any]:
    """The target appears whole, or not at all."""
    if best and what not in _WEIGHTS:
        raise InputError("--checkpoint applies only to a model or an adapter.")
    is_folder = what in _WEIGHTS
    if not is_folder and target.suffix.lower() not in _FORMATS:
        raise InputError(f"A {what} is written as .parquet, .jsonl or .csv, and not as {target.suffix}.")
    _require_free(target, is_folder)
    draft = target.absolute().with_name(f".{target.absolute().name}.{uuid4().hex}")
    with opened as run:
        try:
            draft.mkdir(parents=True)
        except OSError as error:
            raise InputError(f"Cannot write {target}: {error.strerror}.") from None
        try:
            facts = (
                _write_weights(run, what, draft / "export", best)
                if is_folder
                else _write_rows(run, what, draft / "export", target.suffix.lower())
            )
            # Copying a large model takes minutes.
            _require_free(target, is_folder)
            (draft / "export").replace(target)
        finally:
            shutil.rmtree(draft)
    return {"what": what, "path": str(target.absolute()), **facts}


def _require_free(target: Path, is_folder: bool) -> None:
    if target.is_symlink() or (target.exists() and not (is_folder and target.is_dir() and not any(target.iterdir()))):
        raise InputError(f"{target} exists already. Give --to a new name.")


def _write_weights(run: Results, what: str, folder: Path, best: bool) -> dict[str, Any]:
    step, made = _best_step(run) if best else (run.phases[-1].facts["last_step"], run.last)
    model = run.model(made)
    if not (weights := model / ADAPTER if what == "adapter" else model).is_dir():
        raise InputError("This model has no adapter stored. Train with train.lora_rank, or export --what model.")
    if what == "adapter" and run.supervised:
        raise InputError("The adapter holds only the last stage of this training, so export --what model instead.")
    if not run.before_and_after:
        run.shelf.store.say("The model card has no scores, since the run was not evaluated.")
    folder.mkdir()
    # New files get the user's usual permissions, whatever the store's have.
    for file in (file for file in weights.iterdir() if file.is_file() and file.name != MANIFEST):
        shutil.copyfile(file, folder / file.name)
    (folder / "README.md").write_text(model_card(run, what, None if made is run.last else step), encoding="utf-8")
    return {"scored": bool(run.before_and_after), "step": step}


def _best_step(run: Results) -> tuple[int, Made]:
    """Among those whose weights are stored. Of equal scores the earliest wins, as it did in training."""
    say, last = run.shelf.store.say, run.phases[-1].facts["last_step"]
    steps = sorted({own.scored.role.step or 0 for own in run.evaluations if own.policy == "step"})
    if not steps:
        raise InputError("This run has no scores along the way to choose a best step by. Train with eval.every.")
    candidates = [(step, run.weights_at(step), run.scored("step", step)) for step in steps]
    candidates += [(last, run.last, final)] if (final := run.scored("final")) else []
    means = [(fmean(own.score["avg"] for own in scored.values()), step, made) for step, made, scored in candidates]
    ranked = sorted(means, key=lambda own: -own[0])
    stored = (own for own in ranked if run.shelf.find("weights", own[2].identity()))
    if not (best := next(stored, None)):
        raise InputError("The store no longer has the weights of any step that this run scored.")
    if best[0] < ranked[0][0]:
        say(
            f"Step {ranked[0][1]} scored higher, but its weights were not kept. `sgpo run --redo train` with "
            "checkpoints.keep_best keeps them."
        )
    if (base := [own.score["avg"] for own in run.scored("base").values()]) and best[0] <= fmean(base):
        say(f"Even the best step, {best[1]}, scores no higher than the base model's {fmean(base):.3f}.")
    return best[1], best[2]


def _write_rows(run: Results, what: str, file: Path, suffix: str) -> dict[str, Any]:
    """TRL reads `prompt` and hands the other columns to a reward function. verl reads the nested ones."""
    if what == "table" and not run.table:
        raise InputError(f"This run has no difficulty table, since {run.settings.plan.name} does not profile.")
    rows = read_difficulty(run.visits or run.table) if what == "table" and run.table else run.plans[0].table(PLAN)
    problems = run.problems.join(rows, on="problem_id", how="semi")
    sources = zip(run.sources, run.settings.data.train_sources(), strict=True)
    prompts = {made.role.source: run.settings.prompt_for(source) for made, source in sources}
    asked = problems.select("problem", "history", "source").rows()
    chats = [messages_for(problem, history, prompts[source]) for problem, history, source in asked]
    problems = problems.select(
        "problem_id", "problem", "answer", "columns", prompt=pl.Series(chats), data_source="source"
    )
    whole = rows.join(problems, on="problem_id", maintain_order="left").with_columns(
        reward_model=pl.struct(style=pl.lit("rule"), ground_truth="answer"),
        extra_info=pl.struct("problem_id", index=pl.int_range(pl.len())),
    )
    if suffix == ".csv":
        texts = pl.col("problem", "answer", "data_source").str.replace(f"^({FORMULA})", "'$1")
        whole.select(*rows.columns, texts).write_csv(file, include_bom=True)
    elif suffix == ".jsonl":
        whole.write_ndjson(file)
    else:
        whole.write_parquet(file)
    return {"rows": len(rows)}
