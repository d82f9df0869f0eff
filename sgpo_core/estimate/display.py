"""An estimate as tables and advice."""

from typing import Any

from sgpo_core.report.tables import Table

_METHODS = {"sgpo": "sGPO", "grpo": "uniform GRPO", "dapo": "DAPO", "ppo": "PPO", "sft": "supervised"}
_FASTEST_SHOWN = 3


def estimate_tables(estimate: dict[str, Any]) -> list[Table]:
    """The first is its summary."""
    tables = [_summary(estimate), _stages(estimate), _parts(estimate), _methods(estimate)]
    tables += [_layouts(estimate)] if estimate.get("layouts") else []
    return [*tables, Table("Assumptions", ("",), [(line,) for line in estimate["assumptions"]])]


def recommendation(estimate: dict[str, Any]) -> list[str]:
    """What to do, for an estimate that ranked the layouts."""
    if best := estimate["best"]:
        refused = [] if estimate["fits"] else ["The recipe's own layout does not fit."]
        settings = " ".join(f"--set {setting}" for setting in best["settings"]) or "The recipe needs no change."
        layout, nodes = best["layout"], estimate["cluster"]["nodes"]
        found = f"Best that sgpo runs: {layout['schedule']}, {layout['name']}, about {duration(best['seconds'])}."
        launch = [f"Start it with torchrun on each of the {nodes} nodes."] if nodes > 1 else []
        return [*refused, found, settings, *launch]
    if shortfall := estimate.get("shortfall"):
        short = (
            f"No layout that sgpo runs fits. The leanest is {_bytes(shortfall['bytes'])} short on each device, "
            f"and its largest part is the {shortfall['largest']}."
        )
        changes = [f"  {change}" for change in shortfall["changes"]]
        return [short, "Any one of these would do:" if changes else "No single change would do.", *changes]
    return [f"sgpo runs none of these layouts, since it lacks {' and '.join(estimate['needs']) or 'what they need'}."]


def _summary(estimate: dict[str, Any]) -> Table:
    cluster, worst = estimate["cluster"], estimate["bottleneck"]
    device, nodes = cluster["device"], f" in {cluster['nodes']} nodes" if cluster["nodes"] > 1 else ""
    verdict = "fits" if estimate["fits"] else "does not fit"
    hours = f", {estimate['gpu_hours']:,.1f} GPU-hours" if device["is_gpu"] else ""
    rows = [
        ("model", estimate["model"]),
        ("parameters", f"{estimate['parameters']:,}"),
        ("hardware", f"{cluster['devices']:,} × {device['name']}{nodes}"),
        ("the recipe's layout", f"{estimate['layout']['schedule']}: {estimate['layout']['name']}"),
        ("time", duration(estimate["seconds"]) + hours if estimate["fits"] else "none, since it does not fit"),
        ("peak memory per device", f"{_bytes(estimate['peak_memory'])} of {_bytes(device['memory'])}: {verdict}"),
    ]
    if estimate["fits"]:
        rows.append(("bottleneck", f"{worst['part']} ({worst['share']:.0%} of the time), mostly {worst['cause']}"))
    return Table("Estimate", ("", ""), rows)


def _stages(estimate: dict[str, Any]) -> Table:
    fits = estimate["fits"]
    rows = [
        (s["name"], *_counts(s), _si(s["decode_passes"]), *map(_si, s["flops"].values()), *_time(s, fits))
        for s in estimate["stages"]
    ]
    header = ("", "steps", "rollouts", "passes", "paper's FLOPs", "executed", "time", "GPU-hours")
    return Table("Estimated stages", header, rows, "Cached stages count too.")


def _parts(estimate: dict[str, Any]) -> Table:
    rows = []
    for part in estimate["parts"]:
        causes = sorted(part["causes"].items(), key=lambda cause: -cause[1])
        bound = ", ".join(f"{name} {s / part['seconds']:.0%}" for name, s in causes if s > part["seconds"] / 20)
        memory = _bytes(part["memory"]) if part["memory"] else "-"
        timed = (duration(part["seconds"]), bound) if estimate["fits"] else ("-", "-")
        rows.append((part["name"], _si(part["work"]), _si(part["depth"]), memory, *timed))
    held = ", ".join(f"{name} {_bytes(size)}" for name, size in estimate["memory"].items() if size)
    header = ("", "work (FLOPs)", "depth", "memory", "time", "bound by")
    return Table("Estimated work, depth and memory", header, rows, f"Per device, not all at once: {held}.")


def _methods(estimate: dict[str, Any]) -> Table:
    rows = []
    for method in estimate["methods"]:
        flops = method["flops"]
        paper = " + ".join(_si(x) for x in (flops["paper_profile"], flops["paper"] - flops["paper_profile"]) if x)
        memory = _bytes(method["peak_memory"]) + ("" if method["fits"] else ", too much")
        name, time = _METHODS[method["method"]], _time(method, method["fits"])
        rows.append((name, *_counts(method), paper or "-", _si(flops["executed"]), *time, memory))
    header = ("", "steps", "rollouts", "paper's FLOPs", "executed", "time", "GPU-hours", "memory")
    note = "Same problems, epochs and layout, with profiling and without evaluation. This says nothing of accuracy."
    return Table("Estimated cost of each method", header, rows, note)


def _layouts(estimate: dict[str, Any]) -> Table:
    rows = []
    seen: set[str] = set()
    runnable = 0
    for place, row in enumerate(estimate["layouts"], 1):
        layout = row["layout"]
        features = {layout["schedule"], *layout["techniques"]}
        runnable += row["runnable"]
        if place <= _FASTEST_SHOWN or features - seen or (row["runnable"] and runnable <= _FASTEST_SHOWN):
            cells = layout["schedule"], layout["name"], *_time(row, row["fits"]), _bytes(row["peak_memory"])
            rows.append((str(place), *cells, "yes" if row["runnable"] else "no"))
        seen |= features
    note = f"The fastest, and the best with each schedule and technique. --json lists all {len(estimate['layouts'])}."
    header = ("", "schedule", "layout", "time", "GPU-hours", "memory", "sgpo runs it")
    return Table("Layouts that fit", header, rows, note)


def _counts(row: dict[str, Any]) -> tuple[str, ...]:
    return tuple(f"{row[name]:,}" if row[name] else "-" for name in ("steps", "rollouts"))


def _time(row: dict[str, Any], fits: bool) -> tuple[str, str]:
    if not fits:
        return "-", "-"
    return duration(row["seconds"]), f"{row['gpu_hours']:,.1f}" if row["gpu_hours"] else "-"


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.1f} s"


def _bytes(size: float) -> str:
    if size >= 2**30:
        return f"{size / 2**30:,.1f} GiB"
    return f"{size / 2**20:.0f} MiB" if size >= 2**20 else f"{size / 2**10:.0f} KiB"


def _si(count: float) -> str:
    for power, unit in reversed(list(enumerate("kMGTPEZ", 1))):
        if count >= 0.9995 * 1000**power:
            return f"{count / 1000**power:.3g} {unit}"
    return f"{count:.0f}"
