"""Fills the HTML template. Importing this imports matplotlib, so only a report that is being built does it."""

from dataclasses import replace
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined

from sgpo_core.report import plots
from sgpo_core.report.comparison import comparison_tables
from sgpo_core.report.record import FinishedRun
from sgpo_core.report.tables import (
    WARNINGS,
    Table,
    flops,
    ledger_table,
    plan_table,
    rejected_note,
    result_tables,
    scores_table,
    shown_histogram,
)
from sgpo_core.text import printable

_LONGEST_TEXT = 6000


def run_page(run: FinishedRun) -> str:
    return _render(
        title=f"{run.title}: " * bool(run.title) + f"{run.strategy} on {run.model}", run=_section(run), comparison=None
    )


def comparison_page(result: dict[str, Any], first_runs: dict[str, FinishedRun]) -> str:
    """`first_runs` has each variant's first seed, which is shown in full."""
    overall = [row for row in result["differences"] if row["benchmark"] is None and row["difference"] is not None]
    comparison = {
        "seeds": result["variants"][0]["seeds"],
        "tables": comparison_tables(result),
        "accuracy": plots.compared_accuracy(result),
        "training": plots.compared_training(result),
        "differences": plots.differences(overall) if overall else None,
        "runs": {name: _section(run) for name, run in first_runs.items()},
    }
    models = ", ".join(dict.fromkeys(run.model for run in first_runs.values()))
    return _render(title=f"Comparison on {models}", run=None, comparison=comparison)


def _section(run: FinishedRun) -> dict[str, Any]:
    result = run.result
    scores, histogram = result.get("scores"), shown_histogram(result)
    tiles = {}
    if scores:
        count = len(run.curve[-1]["scores"])
        over = f"mean of {count} benchmarks" if count > 1 else f"mean over {scores[0]['benchmark']}'s problems"
        tiles[f"avg@{scores[0]['k']} from base to final, {over}"] = (
            f"{run.curve[0]['avg']:.1%} → {run.curve[-1]['avg']:.1%}"
        )
    tiles["executed FLOPs"] = flops(result["flops"]["executed"])
    tiles["by the paper's formula"] = flops(result["flops"]["paper"])
    tiles["training steps"] = f"{len(run.steps):,}"
    gains = result_tables({name: result.get(name) for name in ("gains", "moves")})
    return {
        "record": run,
        "tiles": tiles,
        "difficulty": plots.difficulty(histogram) if histogram else None,
        "accuracy": plots.run_accuracy(run) if scores else None,
        "training": plots.training(run.steps) if len(run.steps) else None,
        "plan": plan_table(result["plan"]),
        "scores": [scores_table(scores), *gains, _pass_at(scores)] if scores else [],
        "rewards": result_tables({name: result.get(name) for name in ("sources", "training_moves", "rewards")}),
        "warnings": [result[name] for name in WARNINGS if name in result],
        "ledger": _ledger(result["ledger"]),
        "settings": Table("Settings", ("key", "value"), sorted(run.settings.items())),
    }


def _ledger(ledger: list[dict[str, Any]]) -> Table:
    """Without what was newly spent, which a cached report would get wrong for every later run."""
    table = ledger_table(ledger)
    note = "Cached stages count too. Evaluation is no part of the method's cost." + rejected_note(ledger)
    return replace(table, header=table.header[:-1], rows=[row[:-1] for row in table.rows], note=note)


def _pass_at(scores: list[dict[str, Any]]) -> Table:
    sizes = sorted(scores[0]["pass_at"], key=int)
    rows = [
        (score["benchmark"], score["policy"], *(f"{score['pass_at'][k]:.3f}" for k in sizes))
        for score in sorted(scores, key=lambda score: score["benchmark"])
    ]
    note = "The chance that at least one of k samples is right."
    return Table("pass@k", ("benchmark", "policy", *(f"k = {k}" for k in sizes)), rows, note)


def _shortened(text: str) -> str:
    """Keeps the end, where the answer is."""
    half, extra = _LONGEST_TEXT // 2, len(text) - _LONGEST_TEXT
    return text if extra <= 0 else f"{text[:half]}\n[… {extra:,} characters left out …]\n{text[-half:]}"


def _render(**values: Any) -> str:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, finalize=_without_control_characters
    )
    environment.filters["shortened"] = _shortened
    template = files("sgpo_core.report").joinpath("page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(values)


def _without_control_characters(value: object) -> object:
    # A macro's output is a subclass of str, and is escaped already.
    return printable(value) if type(value) is str else value
