"""A run's results as plain tables, for the terminal, the Prefect UI and the HTML report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sgpo_core.text import markdown_text

WARNINGS = ("no_signal", "collapse")
"""The keys of a result that say why training went wrong."""
_BAR = 32


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    note: str = ""

    def markdown(self) -> str:
        header, *rows = (" | ".join(markdown_text(str(cell)) for cell in row) for row in (self.header, *self.rows))
        lines = [f"| {line} |" for line in (header, " | ".join("---" for _ in self.header), *rows)]
        return "\n".join([f"### {markdown_text(self.title)}", "", *lines, "", markdown_text(self.note)])


def result_tables(result: dict[str, Any]) -> list[Table]:
    makers: dict[str, Callable[[Any], Table]] = {
        "histogram": histogram_table,
        "sources": sources_table,
        "plan": plan_table,
        "training_moves": training_moves_table,
        "rewards": rewards_table,
        "answers": answers_table,
        "merge": merge_table,
        "curve": curve_table,
        "scores": scores_table,
        "gains": gains_table,
        "moves": moves_table,
        "ledger": ledger_table,
        "no_signal": lambda why: Table("Nothing was learned", ("",), [(why,)]),
        "collapse": lambda why: Table("The policy collapsed", ("",), [(why,)]),
    }
    result = result | {"histogram": shown_histogram(result)}
    return [make(result[name]) for name, make in makers.items() if result.get(name)]


def shown_histogram(result: dict[str, Any]) -> list[dict[str, Any]]:
    """A plan that keeps its table current has no group size for each bucket."""
    rows: list[dict[str, Any]] = result.get("histogram") or []
    return as_learnable(rows) if (result.get("plan") or {}).get("profiled") else rows


def as_learnable(histogram: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [row | {"bucket": "learnable"} if row["bucket"].isdigit() else row for row in histogram]


def histogram_table(histogram: list[dict[str, Any]]) -> Table:
    most = max(row["problems"] for row in histogram)
    rows = [
        (
            f"{row['successes']} of {row['samples']}",
            f"G = {row['bucket']}" if row["bucket"].isdigit() else row["bucket"],
            f"{row['problems']:,}",
            "█" * max(1, round(_BAR * row["problems"] / most)),
        )
        for row in histogram
    ]
    return Table("Difficulty", ("successes", "bucket", "problems", ""), rows)


def plan_table(plan: dict[str, Any]) -> Table:
    rows = [
        (p["epoch"], p["group_size"] or "mixed", f"{p['learnable']:,}", f"{p['unsolved']:,}", f"{p['rollouts']:,}")
        for p in plan["phases"]
    ]
    note = f"{plan['trivial']:,} trivial and {plan['unsolved']:,} unsolved in all."
    if profiled := plan.get("profiled"):
        note = (
            f"{plan['trivial']:,} of the {profiled:,} problems in the table are trivial, and {plan['unsolved']:,} "
            "unsolved. Any others count as learnable for now. Training keeps the table current, visits the learnable "
            "problems most, and draws larger groups while their answers repeat."
        )
    if plan.get("left_out"):
        note += f" {plan['left_out']:,} left out, since a benchmark has them."
    return Table("Plan", ("epoch", "G", "learnable", "unsolved", "rollouts"), rows, note)


def sources_table(sources: list[dict[str, Any]]) -> Table:
    cells = ("{source}", "{problems:,}", "{pass_rate:.3f}", "{trivial:,}", "{unsolved:,}")
    rows = [[cell.format_map(source) for cell in cells] for source in sources]
    return Table("Sources", ("source", "problems", "pass rate", "trivial", "unsolved"), rows)


def rewards_table(rewards: list[dict[str, Any]]) -> Table:
    rows = [
        (row["name"], *("-" if row[end] is None else f"{row[end]:.3f}" for end in ("first", "last"))) for row in rewards
    ]
    note = "Means over the first and the last fifth of the steps, without the functions' weights."
    return Table("Rewards in training", ("", "at first", "at last"), rows, note)


def answers_table(facts: dict[str, Any]) -> Table:
    header = ("problems", "with a right answer", "tokens in a right answer", "in the shortest")
    row = [cell.format_map(facts) for cell in ("{problems:,}", "{kept:,}", "{right_tokens:.1f}", "{kept_tokens:.1f}")]
    return Table("The teacher's answers", header, [row])


def merge_table(facts: dict[str, Any]) -> Table:
    tried = sorted((row["alpha"], f"{row['trace_share']:.0%}") for row in facts["tried"])
    rows = [(f"{alpha:g}", share) for alpha, share in tried or [(facts["alpha"], "not measured")]]
    return Table("Merge", ("α", "answers that reason"), rows, f"Merged at α = {facts['alpha']:g}.")


def scores_table(scores: list[dict[str, Any]]) -> Table:
    k = scores[0]["k"]
    rows = [
        (
            score["benchmark"],
            score["policy"],
            f"{score['avg']:.3f}",
            "{:.2f}-{:.2f}".format(*score["interval"]),
            f"{score['pass_at'][str(k)]:.2f}",
            f"{score['majority']:.2f}",
            f"{score['cut_off']:.0%}",
            "-" if score["avg_finished"] is None else f"{score['avg_finished']:.3f}",
        )
        for score in sorted(scores, key=lambda score: score["benchmark"])
    ]
    header = ("benchmark", "policy", f"avg@{k}", "95%", f"pass@{k}", "vote", "cut off", "finished")
    return Table("Scores", header, rows, '"finished" is the accuracy among answers that were not cut off.')


def gains_table(gains: dict[str, dict[str, Any] | None]) -> Table:
    rows = [
        (name, part, f"{gain[part]['difference']:+.3f}", "{:+.3f} to {:+.3f}".format(*gain[part]["interval"]))
        for name, gain in sorted(gains.items())
        for part in ("total", "format", "skill")
        if gain
    ]
    note = "Format is finishing with an answer more often. Skill is being right more often when there is an answer."
    for name, gain in sorted(gains.items()):
        if gain and (unknown := gain["problems"] - gain["answered_by_both"]):
            note += (
                f" On {unknown} of {gain['problems']} in {name}, a model never answered: any change counts as format."
            )
    return Table("Gain from base to final", ("benchmark", "part", "gain", "95%"), rows, note)


def moves_table(moves: dict[str, list[dict[str, Any]]]) -> Table:
    solved = {"unsolved": "never solved", "learnable": "sometimes solved", "trivial": "nearly always solved"}
    rows = [
        (
            name,
            f"{row['bucket']}: {solved[row['bucket']]}",
            row["problems"],
            *row["now"].values(),
            f"{row['gain']:+.3f}",
        )
        for name, own in sorted(moves.items())
        for row in own
    ]
    header = ("benchmark", "by the base model", "problems", *(f"now {name}" for name in solved), "part of the gain")
    note = (
        "The parts add up to the whole gain. The base model's own samples decide the rows, so luck alone gives the "
        "first row a small gain, and the last a small loss."
    )
    return Table("How the held-out problems moved", header, rows, note)


def training_moves_table(moves: list[dict[str, Any]]) -> Table:
    rows = [(row["bucket"], row["problems"], *row["now"].values()) for row in moves]
    header = ("at first", "problems", *(f"now {name}" for name in moves[0]["now"]))
    note = (
        "From the first and the latest samples of each problem that was drawn twice. In such small groups luck alone "
        "moves many, in both directions, and cooled samples are right more often than the profile's."
    )
    return Table("How the training problems moved", header, rows, note)


def curve_table(curve: list[dict[str, Any]]) -> Table:
    rows = [(own["step"], own["benchmark"], f"{own['avg']:.3f}", f"{own['cut_off']:.0%}") for own in curve]
    return Table("Scores along the way", ("step", "benchmark", f"avg@{curve[0]['k']}", "cut off"), rows)


def ledger_table(ledger: list[dict[str, Any]]) -> Table:
    def row(name: str, parts: list[dict[str, Any]]) -> tuple[str, ...]:
        rollouts, paper, executed, seconds = (
            sum(part[column] for part in parts) for column in ("rollouts", "paper", "executed", "device_seconds")
        )
        new = sum(part["new"]["executed"] for part in parts)
        return name, f"{rollouts:,}", flops(paper), flops(executed), f"{seconds:,.0f} s", flops(new)

    method = [part for part in ledger if part["part"] != "evaluate"]
    rows = [row(part["part"], [part]) for part in method]
    rows += [row("total", method)] if len(method) > 1 else []
    rows += [row("evaluation, apart", [part]) for part in ledger if part not in method]
    header = ("", "rollouts", "paper's formula", "executed", "device time", "newly spent")
    note = "Cached stages count too; the last column is what this run executed."
    return Table("FLOPs", header, rows, note + rejected_note(ledger))


def rejected_note(ledger: list[dict[str, Any]]) -> str:
    rejected = sum(part["rejected"] for part in ledger if part["part"] != "evaluate")
    return f" Of the method's executed FLOPs, {flops(rejected)} went to rejected drafts." if rejected else ""


def stages_table(stages: list[dict[str, Any]]) -> Table:
    def state(stage: dict[str, Any]) -> str:
        return "cached" if stage["cached"] else f"{stage['seconds']:.1f} s" if stage["path"] else "to run"

    rows = [(s["name"], (s["key"] or "not known yet")[:13], state(s), "; ".join(s.get("why", []))) for s in stages]
    return Table("Stages", ("stage", "key", "", "changed" if any(row[3] for row in rows) else ""), rows)


def flops(count: float) -> str:
    for unit, size in (("Z", 1e21), ("E", 1e18), ("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6)):
        if count >= 0.9995 * size:
            return f"{count / size:.3g} {unit}"
    return f"{count:.0f}"
