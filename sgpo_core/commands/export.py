"""Writes a finished run's model, adapter, difficulty table or plan for use elsewhere."""

import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from statistics import fmean
from typing import Any
from uuid import uuid4

import polars as pl

from sgpo_core.commands.model_card import model_card
from sgpo_core.errors import InputError
from sgpo_core.problems import messages_for, training_by_name
from sgpo_core.stages.dag import Pipeline
from sgpo_core.stages.grades import read_difficulty
from sgpo_core.stages.plan import read_plan
from sgpo_core.stages.results import Results
from sgpo_core.stages.saved_models import whole_model
from sgpo_core.stages.states import step_key
from sgpo_core.store.artifact import MANIFEST
from sgpo_core.training.options import ADAPTER

_WEIGHTS = ("model", "adapter")


def export(pipeline: Pipeline, what: str, target: Path, best: bool = False) -> dict[str, Any]:
    """For a pipeline whose executor builds nothing but problems and grades."""

    @contextmanager
    def opened() -> Iterator[Results]:
        with pipeline.workspace.opened(f"export {what}"):
            {"table": pipeline.table, "plan": pipeline.plan}.get(what, pipeline.final)()
            with suppress(InputError):
                if what in _WEIGHTS:
                    pipeline.evaluate()
            yield pipeline.results()

    return export_results(opened(), what, target, best)


def export_results(opened: AbstractContextManager[Results], what: str, target: Path, best: bool) -> dict[str, Any]:
    """The target appears whole, or not at all."""
    if best and what not in _WEIGHTS:
        raise InputError("--checkpoint applies only to a model or an adapter.")
    is_folder = what in _WEIGHTS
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
                else _write_rows(run, what, draft / "export")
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
    step, key = _best_step(run) if best else (run.phases[-1].facts["last_step"], run.last.key)
    if not (found := run.workspace.find("weights", key)):
        why = (
            " Only a run that trains with checkpoints.keep_best stores them, so train it again in another store."
            if best
            else ""
        )
        raise InputError(f"The store does not have the weights of step {step}.{why}")
    if not (weights := found.path / ADAPTER if what == "adapter" else whole_model(run.workspace, found)).is_dir():
        raise InputError("This model has no adapter stored. Train with train.lora_rank, or export --what model.")
    if what == "adapter" and run.supervised:
        raise InputError("The adapter holds only the last stage of this training, so export --what model instead.")
    if not run.before_and_after:
        run.workspace.events.say("The model card has no scores, since the run was not evaluated.")
    shutil.copytree(weights, folder, ignore=shutil.ignore_patterns(MANIFEST, ADAPTER))
    (folder / "README.md").write_text(model_card(run, what, step if key != run.last.key else None), encoding="utf-8")
    return {"scored": bool(run.before_and_after), "step": step}


def _best_step(run: Results) -> tuple[int, str]:
    """With the key of its weights. Of equal scores the earliest wins, as it did in training."""
    scores: dict[tuple[int, bool], list[float]] = defaultdict(list)
    for own in (own for own in run.evaluations if own.policy != "base"):
        scores[own.step or 0, own.policy == "step"].append(own.score["avg"])
    if not any(is_along_the_way for _, is_along_the_way in scores):
        raise InputError("This run has no scores along the way to choose a best step by. Train with eval.every.")
    step, is_along_the_way = max(sorted(scores), key=lambda place: fmean(scores[place]))
    base = [own.score["avg"] for own in run.evaluations if own.policy == "base"]
    if base and fmean(scores[step, is_along_the_way]) <= fmean(base):
        run.workspace.events.say(
            f"Even the best step, {step}, scores no higher than the base model's {fmean(base):.3f}."
        )
    phase = next(phase for phase in run.phases if step <= phase.facts["last_step"])
    is_final = not is_along_the_way or (phase is run.last and step == phase.facts["last_step"])
    return step, run.last.key if is_final else step_key(phase.key, step)


def _write_rows(run: Results, what: str, file: Path) -> dict[str, Any]:
    """TRL reads `prompt` and hands the other columns to a reward function. verl reads the nested ones."""
    if what == "table" and not run.table:
        raise InputError(f"This run has no difficulty table, since {run.settings.plan.name} does not profile.")
    rows = read_difficulty(run.table) if what == "table" and run.table else read_plan(run.plans[0])
    problems = run.problems.join(rows, on="problem_id", how="semi")
    prompts = {name: run.settings.prompt_for(source) for name, source in training_by_name(run.settings.data).items()}
    asked = problems.select("problem", "history", "source").rows()
    chats = [messages_for(problem, history, prompts[source]) for problem, history, source in asked]
    problems = problems.select(
        "problem_id", "problem", "answer", "columns", prompt=pl.Series(chats), data_source="source"
    )
    rows.join(problems, on="problem_id", maintain_order="left").with_columns(
        reward_model=pl.struct(style=pl.lit("rule"), ground_truth="answer"),
        extra_info=pl.struct("problem_id", index=pl.int_range(pl.len())),
    ).write_parquet(file)
    return {"rows": len(rows)}
