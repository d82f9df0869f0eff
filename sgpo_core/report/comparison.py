"""A comparison's results as plain tables."""

from typing import Any

from sgpo_core.report.tables import Table, flops


def comparison_tables(result: dict[str, Any]) -> list[Table]:
    differences = [_differences(result)] if result["differences"] else []
    return [_variants(result), *differences, _reach(result), _runs(result)]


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
        else "With one seed, intervals cover the choice of problems only, and not the luck of training. Use --seeds 3."
    )
    header = ("variant", "benchmark", "difference", "95%", "problems", "reading")
    return Table(f"Final score against {result['baseline']}", header, list(map(row, result["differences"])), note)


def _reading(found: dict[str, Any]) -> str:
    if found["interval"] is None:
        return "no spread to judge by"
    low, high = found["interval"]
    if low <= 0 <= high:
        return "not told apart"
    return ("higher" if low > 0 else "lower") + (" on this seed" if found["seeds"] == 1 else "")


def _reach(result: dict[str, Any]) -> Table:
    baseline = result["variants"][0]["to_target"]

    def row(variant: dict[str, Any]) -> tuple[str, ...]:
        seeds, spent = f"{variant['seeds_reaching']} of {variant['seeds']}", variant["to_target"]
        if spent is None:
            return variant["name"], "never reached", "never reached", "-", seeds
        if not spent["executed"]:
            return variant["name"], "0 (base model)", "0 (base model)", "-", seeds
        share = f"{spent['executed'] / baseline['executed']:.2f}×" if baseline and baseline["executed"] else "-"
        return variant["name"], flops(spent["paper"]), flops(spent["executed"]), share, seeds

    header = ("variant", "paper's formula", "executed", "of the baseline's", "seeds that got there")
    note = "The first evaluation at which the mean over seeds is at the target, profiling included."
    return Table(f"FLOPs to reach {result['target']:.3f}", header, list(map(row, result["variants"])), note)


def _runs(result: dict[str, Any]) -> Table:
    rows = [
        (run["variant"], run["seed"], f"{run['avg']:.3f}", run["curve"][-1]["step"], flops(run["flops"]["executed"]))
        for run in result["runs"]
    ]
    return Table("Runs", ("variant", "seed", "final", "steps", "executed"), rows)
