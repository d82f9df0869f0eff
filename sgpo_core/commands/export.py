"""Writes a finished run's model, adapter, difficulty table or plan for use elsewhere."""

import json
import shutil
from pathlib import Path
from typing import Any
from uuid import uuid4

import polars as pl

from sgpo_core.commands.summary import summarise
from sgpo_core.errors import InputError
from sgpo_core.problems import messages_for
from sgpo_core.report.tables import Table, result_tables
from sgpo_core.stages.dag import Pipeline
from sgpo_core.stages.grades import read_difficulty
from sgpo_core.stages.plan import read_plan
from sgpo_core.store.artifact import MANIFEST
from sgpo_core.text import markdown_text
from sgpo_core.training.options import ADAPTER


def export(pipeline: Pipeline, what: str, target: Path) -> dict[str, Any]:
    """For a pipeline whose executor builds nothing but problems and grades. The target appears whole, or not at all."""
    is_folder = what in ("model", "adapter")
    _require_free(target, is_folder)
    draft = target.absolute().with_name(f".{target.absolute().name}.{uuid4().hex}")
    with pipeline.workspace.opened(f"export {what}"):
        try:
            draft.mkdir(parents=True)
        except OSError as error:
            raise InputError(f"Cannot write {target}: {error.strerror}.") from None
        try:
            facts = (_write_weights if is_folder else _write_rows)(pipeline, what, draft / "export")
            # Copying a large model takes minutes.
            _require_free(target, is_folder)
            (draft / "export").replace(target)
        finally:
            shutil.rmtree(draft)
    return {"what": what, "path": str(target.absolute()), **facts}


def _require_free(target: Path, is_folder: bool) -> None:
    if target.is_symlink() or (target.exists() and not (is_folder and target.is_dir() and not any(target.iterdir()))):
        raise InputError(f"{target} exists already. Give --to a new name.")


def _write_weights(pipeline: Pipeline, what: str, folder: Path) -> dict[str, Any]:
    weights, scored = Path(pipeline.final().folder()), True
    if what == "adapter" and not (weights := weights / ADAPTER).is_dir():
        raise InputError("This model has no adapter stored. Train with train.lora_rank, or export --what model.")
    if what == "adapter" and pipeline.supervised:
        raise InputError("The adapter holds only the last stage of this training, so export --what model instead.")
    try:
        pipeline.evaluate()
    except InputError:
        scored = False
        pipeline.evaluations.clear()
        pipeline.workspace.events.say("The model card has no scores, since the run was not evaluated.")
    shutil.copytree(weights, folder, ignore=shutil.ignore_patterns(MANIFEST, ADAPTER))
    (folder / "README.md").write_text(_model_card(pipeline, what), encoding="utf-8")
    return {"scored": scored}


def _model_card(pipeline: Pipeline, what: str) -> str:
    """Cards get published, so local files go by their names and digests, not their paths."""
    settings, model, result = pipeline.settings, pipeline.specs.model, summarise(pipeline)
    library = "peft" if what == "adapter" else "transformers"
    header = [f"library_name: {library}", "pipeline_tag: text-generation", "tags: [sgpo, reinforcement-learning]"]
    if model.repository:
        header.append(f"base_model: {json.dumps(model.repository)}")
    base = markdown_text(model.repository or model.folder.name)
    data = markdown_text(", ".join(pipeline.problems().sources))
    merged = " LoRA adapters are merged into the weights." if settings.train.lora_rank and what == "model" else ""
    sections = settings.model_dump(mode="json", include={"prompt", "sampling", "profile", "plan", "train", "eval"})
    sections["plan"] |= {
        "strategy": settings.plan.name,
        "table": settings.plan.table and Path(settings.plan.table).name,
    }
    rows = [
        (f"{section}.{name}", value)
        for section, values in sections.items()
        for name, value in values.items()
        if value is not None and name != "critic"
    ]
    lineage = [(stage["name"], stage["key"]) for stage in result["stages"]]
    tables = [
        *reversed(result_tables(result)),
        Table("Lineage", ("stage", "key"), [("base model", model.identity), *lineage]),
        Table("Settings", ("setting", "value"), [("seed", settings.seed), *rows]),
    ]
    introduction = (
        f"# {base}, trained with sgpo\n\nReinforcement learning on {data}, with a verifier's rewards.{merged}"
    )
    return "\n\n".join(["\n".join(["---", *header, "---"]), introduction, *(table.markdown() for table in tables)])


def _write_rows(pipeline: Pipeline, what: str, file: Path) -> dict[str, Any]:
    """TRL reads `prompt` and hands the other columns to a reward function. verl reads the nested ones."""
    rows = read_difficulty(pipeline.table()) if what == "table" else read_plan(pipeline.plan())
    problems, sources = pipeline.problems().frame, pipeline.problems().sources
    asked = problems.select("problem", "history", "source").rows()
    chats = [messages_for(problem, history, sources[source].needs.prompt) for problem, history, source in asked]
    problems = problems.select(
        "problem_id", "problem", "answer", "columns", prompt=pl.Series(chats), data_source="source"
    )
    rows.join(problems, on="problem_id", maintain_order="left").with_columns(
        reward_model=pl.struct(style=pl.lit("rule"), ground_truth="answer"),
        extra_info=pl.struct("problem_id", index=pl.int_range(pl.len())),
    ).write_parquet(file)
    return {"rows": len(rows)}
