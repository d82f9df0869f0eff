"""Writes a run's difficulty table or plan for use elsewhere."""

from pathlib import Path
from typing import Any

import polars as pl

from sgpo_core.errors import InputError
from sgpo_core.problems import messages_for
from sgpo_core.problems.formats.delimited import FORMULA
from sgpo_core.results.results import Results
from sgpo_core.stages.grades import read_difficulty
from sgpo_core.stages.plan import PLAN

FORMATS = (".parquet", ".pq", "", ".jsonl", ".csv")


def write_rows(run: Results, what: str, file: Path, suffix: str) -> dict[str, Any]:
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
