"""An estimate as tables and advice."""

from typing import Any

from sgpo_core.report.tables import Table, flops

_FASTEST_SHOWN = 3


def estimate_tables(estimate: dict[str, Any]) -> list[Table]:
    """The first is its summary."""
    tables = [_summary(estimate), _stages(estimate), _parts(estimate), _methods(estimate)]
    tables += [_layouts(estimate)] if estimate.get("layouts") else []
    return [*tables, Table("Assumptions", ("",), [(line,) for line in estimate["assumptions"]])]


def recommendation(estimate: dict[str, Any]) -> list[str]:
    """What to do, for an estimate that ranked the layouts."""
    if best := estimate["best"]:
        lines = [] if estimate["fits"] else ["The recipe's own layout does not fit."]
        options = {"Best that sgpo runs": best}
        if lora := estimate.get("lora"):
            options = {"Train LoRA adapters, which need far less memory": lora, "To train all the weights": best}
        for title, option in options.items():
            cost = f", at a cost of {option['cost']:,.2f}" if "cost" in option else ""
            layout = f"{option['layout']['schedule']}, {option['layout']['name']}"
            settings = " ".join(f"--set {setting}" for setting in option["settings"]) or "The recipe needs no change."
            lines += [f"{title}: {layout}, about {duration(option['seconds'])}{cost}.", settings]
        nodes = estimate["cluster"]["nodes"]
        return lines + [f"Start it with torchrun on each of the {nodes} nodes."] * (nodes > 1)
    if shortfall := estimate.get("shortfall"):
        short = (
            f"No layout that sgpo runs fits. The leanest is {_bytes(shortfall['bytes'])} short on each device, "
            f"and its largest part is the {shortfall['largest']}."
        )
        changes = [f"  {change}" for change in shortfall["changes"]]
        return [short, "Any one of these would do:" if changes else "No single change would do.", *changes]
    return [f"sgpo runs none of these layouts, since it lacks {' and '.join(estimate['needs']) or 'what they need'}."]


def time_range(estimate: dict[str, Any]) -> str:
    """With the assumption that it rests on."""
    (least, most), answers = (duration(end["seconds"]) for end in estimate["range"]), estimate["answers"]
    return f"{least} to {most}, for answers of about {answers['mean']:,.0f} tokens ({answers['source']})"


def _summary(estimate: dict[str, Any]) -> Table:
    cluster, worst, fits = estimate["cluster"], estimate["bottleneck"], estimate["fits"]
    device, nodes = cluster["device"], f" in {cluster['nodes']} nodes" if cluster["nodes"] > 1 else ""
    memory = f"{_bytes(estimate['peak_memory'])} of {_bytes(device['memory'])}: {'fits' if fits else 'does not fit'}"
    rows = [
        ("model", estimate["model"]),
        ("parameters", f"{estimate['parameters']:,}"),
        ("hardware", f"{cluster['devices']:,} × {device['name']}{nodes}"),
        ("the recipe's layout", f"{estimate['layout']['schedule']}: {estimate['layout']['name']}"),
        ("peak memory per device", memory),
        ("time", time_range(estimate) if fits else "none, since it does not fit"),
    ]
    if fits:
        rows.append(("most likely", f"{duration(estimate['seconds'])}, at {duration(estimate['step_seconds'])} a step"))
        for title, name, digits in (("GPU-hours", "gpu_hours", 1), ("cost", "cost", 2)):
            if estimate.get(name):
                least, most, likely = (f"{row[name]:,.{digits}f}" for row in (*estimate["range"], estimate))
                rows.append((title, f"{least} to {most}, most likely {likely}"))
        if (gains := estimate["tokens_per_pass"])["known"] > 1:
            rows.append(("drafts", "{known:.1f} tokens a pass, and {alone:.1f} at a first visit".format_map(gains)))
        rows.append(("bottleneck", f"{worst['part']} ({worst['share']:.0%} of the time), mostly {worst['cause']}"))
    return Table("Estimate", ("", ""), rows)


def _stages(estimate: dict[str, Any]) -> Table:
    fits, seconds = estimate["fits"], estimate["stage_seconds"]
    rows = [
        (s["name"], *_counts(s), f"{s['decode_passes']:,}", *map(flops, s["flops"].values()), *_time(s, fits))
        for s in estimate["stages"]
    ]
    header = ("", "steps", "rollouts", "passes", "paper's FLOPs", "executed", "time", "GPU-hours")
    more = f" Start-up adds {duration(seconds['start_up'])}, and saving {duration(seconds['save'])}."
    return Table("Estimated stages", header, rows, "Cached stages count too." + more * fits)


def _parts(estimate: dict[str, Any]) -> Table:
    rows = []
    for part in estimate["parts"]:
        causes = sorted(part["causes"].items(), key=lambda cause: -cause[1])
        bound = ", ".join(f"{name} {s / part['seconds']:.0%}" for name, s in causes if s > part["seconds"] / 20)
        memory = _bytes(part["memory"]) if part["memory"] else "-"
        timed = (duration(part["seconds"]), bound) if estimate["fits"] else ("-", "-")
        rows.append((part["name"], flops(part["work"]), flops(part["depth"]), memory, *timed))
    held = ", ".join(f"{name} {_bytes(size)}" for name, size in estimate["memory"].items() if size)
    header = ("", "work (FLOPs)", "depth", "memory", "time", "bound by")
    return Table("Estimated work, depth and memory", header, rows, f"Per device, not all at once: {held}.")


def _methods(estimate: dict[str, Any]) -> Table:
    rows = []
    for method in estimate["methods"]:
        work = method["flops"]
        paper = " + ".join(flops(x) for x in (work["paper_profile"], work["paper"] - work["paper_profile"]) if x)
        memory = _bytes(method["peak_memory"]) + ("" if method["fits"] else ", too much")
        time = _time(method, method["fits"])
        rows.append((method["method"], *_counts(method), paper or "-", flops(work["executed"]), *time, memory))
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
