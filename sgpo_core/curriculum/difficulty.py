"""The difficulty table: one row per problem, with what its samples showed."""

from pathlib import Path
from typing import Any

import polars as pl

from sgpo_core.curriculum.plan import bucket, credit
from sgpo_core.errors import InputError
from sgpo_core.evaluation.scores import PARTIAL, judged

REQUIRED = ("problem_id", "successes", "samples")


def difficulty_table(grades: pl.DataFrame) -> pl.DataFrame:
    """From one row per sample, with problem_id, verdict, finished, tokens and prompt_tokens.

    A sample on which the verifier failed counts in `errors` alone, and a problem with no other sample has no row.
    """
    verdict = pl.col("verdict")
    grades = grades.with_columns(errors=(verdict == "error").sum().over("problem_id"))
    by_problem = judged(grades).group_by("problem_id", maintain_order=True)
    return by_problem.agg(
        successes=(verdict == "right").sum(),
        samples=pl.len(),
        pass_rate=pl.col("credit").mean(),
        **({PARTIAL: pl.col(PARTIAL).sum()} if PARTIAL in grades.columns else {}),
        prompt_tokens=pl.col("prompt_tokens").first(),
        tokens=pl.col("tokens").sum(),
        max_tokens=pl.col("tokens").max(),
        cut_offs=(~pl.col("finished")).sum(),
        no_answers=(verdict == "no_answer").sum(),
        timeouts=(verdict == "timeout").sum(),
        errors=pl.col("errors").first(),
        **({"step": pl.col("step").first()} if "step" in grades.columns else {}),
    )


def histogram(table: pl.DataFrame, threshold: float) -> list[dict[str, Any]]:
    """Problems by their count of successes, with each count's bucket."""
    counts = table.group_by("successes", "samples", bucket=bucket(threshold)).agg(
        problems=pl.len(), least=credit().min()
    )
    counts = counts.sort(pl.col("successes") / pl.col("samples"), "samples", "least")
    return counts.select("successes", "samples", "problems", "bucket").to_dicts()


def checked_table(table: pl.DataFrame, path: Path) -> pl.DataFrame:
    """Anyone's table with problem_id, successes and samples."""
    if missing := [name for name in REQUIRED if name not in table.columns]:
        raise InputError(f"{path} lacks the column {', '.join(missing)}. It has: {', '.join(table.columns)}.")
    if table.is_empty():
        raise InputError(f"{path} has no rows.")
    for name in REQUIRED[1:]:
        if not table[name].dtype.is_numeric():
            raise InputError(f"{path}: {name} must hold whole numbers, not {table[name].dtype}.")
    if table["problem_id"].dtype.is_nested():
        raise InputError(f"{path}: problem_id must hold text or numbers, not {table['problem_id'].dtype}.")
    successes, samples = pl.col("successes"), pl.col("samples")
    faults = {
        "has an empty value": pl.any_horizontal(pl.col(REQUIRED).is_null()),
        "has a count that is not a whole number": (successes % 1 != 0) | (samples % 1 != 0),
        "needs 0 <= successes <= samples, and at least one sample": ~successes.is_between(0, samples) | (samples < 1),
        "repeats a problem_id": ~pl.col("problem_id").is_first_distinct(),
    }
    if PARTIAL in table.columns:
        if not table[PARTIAL].dtype.is_numeric():
            raise InputError(f"{path}: {PARTIAL} must hold numbers, not {table[PARTIAL].dtype}.")
        faults[f"needs 0 <= {PARTIAL} <= samples - successes"] = ~pl.col(PARTIAL).is_between(0, samples - successes)
    for fault, test in faults.items():
        if len(rows := table.select(test).to_series().arg_true()):
            raise InputError(f"{path}, row {rows[0] + 1}, {fault}: {table.select(REQUIRED).row(rows[0], named=True)}")
    return table.with_columns(pl.col("problem_id").cast(pl.String), pl.col("successes", "samples").cast(pl.Int64))


def has_signal(table: pl.DataFrame) -> bool:
    """Whether its samples were neither all wrong nor all right."""
    return bool(0 < table.select(credit().sum()).item() < table["samples"].sum())


def advice(table: pl.DataFrame, threshold: float) -> str:
    """Why a profile has nothing learnable, and what to change."""
    solved = table.filter(credit() > 0).height

    def share(column: str) -> float:
        return float(table[column].sum()) / float(table["samples"].sum()) if column in table.columns else 0.0

    if solved == len(table):
        return (
            f"all {solved} problems are already solved more often than plan.threshold = {threshold}. "
            "Use harder problems or a smaller model, or raise the threshold."
        )
    if share("cut_offs") >= 0.5:
        return (
            f"{share('cut_offs'):.0%} of the samples were cut off at the token limit, and earn nothing. "
            "Raise sampling.max_tokens, ask for shorter answers, or add the model's end of turn to sampling.stop."
        )
    if share("no_answers") and share("no_answers") >= (1 - share("cut_offs")) / 2:
        return (
            f"no final answer was found in {share('no_answers'):.0%} of the samples. "
            'Ask for a boxed answer in prompt.template, or set reward.extract="lenient".'
        )
    return (
        f"{len(table) - solved} problems were never solved, and {solved} are trivial. "
        "Check the golds with `sgpo data`; then raise profile.samples, or use easier problems or a stronger model."
    )
