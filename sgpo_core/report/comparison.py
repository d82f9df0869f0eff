"""A comparison's results as plain tables."""

import re
from math import ceil
from statistics import fmean
from typing import Any

from sgpo_core.report.record import CURVES
from sgpo_core.report.tables import Table, flops

_MOST_POINTS = 8
_SCORING = re.compile(
    r"eval\.(temperature|top_p|max_tokens)|reward\.(verifier|extract|grade_cut_off)|the verifier's source"
)


def comparison_tables(result: dict[str, Any]) -> list[Table]:
    differences = [_differences(result)] if result["differences"] else []
    settings = [_settings(result)] if result.get("settings") else []
    return [_variants(result), *settings, *differences, _training(result), _reach(result), _runs(result)]


def _settings(result: dict[str, Any]) -> Table:
    rows = [(name, *("unset" if own is None else own for own in values)) for name, values in result["settings"].items()]
    return Table("Settings that differ", ("setting", *(variant["name"] for variant in result["variants"])), rows)


def _variants(result: dict[str, Any]) -> Table:
    rows = [
        (
            variant["name"],
            f"{variant['base']:.3f}",
            f"{variant['avg']:.3f}",
            "{:.3f}-{:.3f}".format(*variant["range"]) if variant["seeds"] > 1 else "-",
            f"{variant['rollouts']:,.0f}",
            flops(variant["flops"]["paper"]),
            flops(variant["flops"]["executed"]),
            f"{variant['device_seconds']:,.1f} s",
        )
        for variant in result["variants"]
    ]
    header = ("variant", "base", "final", "seeds' range", "rollouts", "paper's formula", "executed", "device time")
    note = "Means over seeds of avg@k. Every run is charged its whole profile, shared or not, and no evaluation."
    note += "".join(f" {v['name']} trained exactly as {v['same_as']} did." for v in result["variants"] if v["same_as"])
    return Table("Variants", header, rows, note)


def _differences(result: dict[str, Any]) -> Table:
    def row(found: dict[str, Any]) -> tuple[object, ...]:
        names = found["variant"], found["benchmark"] or "all"
        if found["difference"] is None:
            return *names, "-", "-", 0, "no problem in common"
        shown = "{:+.3f} to {:+.3f}".format(*found["interval"]) if found["interval"] else "-"
        return *names, f"{found['difference']:+.3f}", shown, found["problems"], _reading(found)

    seeds = result["variants"][0]["seeds"]
    note = (
        f"Paired by seed and problem. Intervals cover both the {seeds} seeds and the choice of problems."
        if seeds > 1
        else "With one seed, intervals cover only the choice of problems. Three seeds also cover training's luck."
    )
    if unlike := [name for name in result.get("settings", ()) if _SCORING.fullmatch(name)]:
        note = f"They were scored with different {', '.join(unlike)}, which alone may make the difference. {note}"
    header = ("variant", "benchmark", "difference", "95%", "problems", "reading")
    return Table(f"Final score against {result['baseline']}", header, list(map(row, result["differences"])), note)


def _reading(found: dict[str, Any]) -> str:
    if found["interval"] is None:
        return "no spread to judge by"
    low, high = found["interval"]
    if low <= 0 <= high:
        return "not told apart"
    return ("higher" if low > 0 else "lower") + (" on this seed" if found["seeds"] == 1 else "")


def _training(result: dict[str, Any]) -> Table:
    def change(variant: str, column: str) -> str:
        logs = (run["training"][column] for run in result["runs"] if run["variant"] == variant)
        known = [own for log in logs if (own := [value for value in log if value is not None])]
        fifths = [(fmean(own[: ceil(len(own) / 5)]), fmean(own[-ceil(len(own) / 5) :])) for own in known]
        means = map(fmean, zip(*fifths, strict=True))
        return " → ".join(f"{mean:.0f}" if mean >= 100 else f"{mean:.3g}" for mean in means) or "-"

    rows = [(own["name"], *(change(own["name"], column) for column in CURVES)) for own in result["variants"]]
    note = "Means over the first and the last fifth of the steps. The report draws the curves."
    return Table("How training went", ("variant", *(title.lower() for title in CURVES.values())), rows, note)


def _reach(result: dict[str, Any]) -> Table:
    baseline = result["variants"][0]["to_target"]

    def row(variant: dict[str, Any]) -> tuple[str, ...]:
        seeds, spent = f"{variant['seeds_reaching']} of {variant['seeds']}", variant["to_target"]
        if spent is None:
            return variant["name"], "never reached", "never reached", "-", seeds
        if not spent["executed"]:
            return variant["name"], "before training", "before training", "-", seeds
        share = f"{spent['executed'] / baseline['executed']:.2f}×" if baseline and baseline["executed"] else "-"
        return variant["name"], flops(spent["paper"]), flops(spent["executed"]), share, seeds

    header = ("variant", "paper's formula", "executed", "of the baseline's", "seeds that got there")
    note = "The first evaluation at which the mean over seeds is at the target, profiling included."
    if baseline and not baseline["executed"]:
        first = result["variants"][0]
        ended = f"{first['name']} ended at {first['avg']:.3f}, no higher than its base model at {first['base']:.3f}"
        cause = ended if first["avg"] <= first["base"] else f"The base model scores {first['base']:.3f} already"
        note = (
            f"{cause}, so reaching this score takes no training, and there is no cost to compare. Set the target above "
            f"{first['base']:.3f}, or let the baseline learn more, with another train.lr or more plan.epochs."
        )
    return Table(f"FLOPs to reach {result['target']:.3f}", header, list(map(row, result["variants"])), note)


def _runs(result: dict[str, Any]) -> Table:
    def row(run: dict[str, Any]) -> tuple[object, ...]:
        points = [*run["curve"][:-1][:: len(run["curve"]) // _MOST_POINTS + 1], run["curve"][-1]]
        curve = ", ".join(f"{point['step']}: {point['avg']:.2f}" for point in points)
        return (
            run["variant"],
            run["seed"],
            f"{run['avg']:.3f}",
            points[-1]["step"],
            flops(run["flops"]["executed"]),
            curve,
        )

    return Table(
        "Runs", ("variant", "seed", "final", "steps", "executed", "score by step"), list(map(row, result["runs"]))
    )
