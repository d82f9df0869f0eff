"""The report's figures, each as an SVG image in a data URL."""

import warnings
from base64 import b64encode
from collections import Counter
from collections.abc import Callable, Sequence
from io import BytesIO
from math import ceil
from typing import Any, ParamSpec

import polars as pl
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from sgpo_core.report.record import CURVES, FinishedRun
from sgpo_core.report.tables import flops

_P = ParamSpec("_P")

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")
_MARKERS = "osD^v"
_BUCKETS = {
    "unsolved": "#6b7280",
    "8": "#d55e00",
    "4": "#e69f00",
    "2": "#009e73",
    "learnable": "#0072b2",
    "trivial": "#c3c8d0",
}
_STYLE: dict[str, Any] = {
    # Names may hold dollar signs, and stay text.
    "text.parse_math": False,
    # The browser sets the text, in any script that it has a font for.
    "svg.fonttype": "none",
    "svg.hashsalt": "sgpo",
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9ca3af",
    "legend.frameon": False,
    "lines.markersize": 4,
    "figure.constrained_layout.use": True,
}


def _image(draw: Callable[_P, Figure]) -> Callable[_P, str]:
    def image(*arguments: _P.args, **options: _P.kwargs) -> str:
        with style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            draw(*arguments, **options).savefig(svg := BytesIO(), format="svg", metadata={"Date": None})
        return f"data:image/svg+xml;base64,{b64encode(svg.getvalue()).decode()}"

    return image


@_image
def difficulty(histogram: list[dict[str, Any]]) -> Figure:
    figure = Figure((5, 3.1))
    axes, samples = figure.subplots(), max(row["samples"] for row in histogram)
    # Problems that lost samples to the verifier's errors share a bar with the nearest count.
    heights: Counter[int] = Counter()
    for row in histogram:
        place = round(row["successes"] * samples / row["samples"])
        axes.bar(place, row["problems"], bottom=heights[place], color=_BUCKETS[row["bucket"]])
        heights[place] += row["problems"]
    for place, height in heights.items() if len(heights) <= 17 else ():
        axes.text(place, height, f"{height:,}", ha="center", va="bottom", fontsize=8)
    axes.set(xlabel=f"right answers of {samples}", ylabel="problems", xlim=(-0.7, samples + 0.7))
    axes.xaxis.set_major_locator(MaxNLocator(10, integer=True))
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    buckets = [bucket for bucket in _BUCKETS if any(row["bucket"] == bucket for row in histogram)]
    names = [f"G = {bucket}" if bucket.isdigit() else bucket for bucket in buckets]
    _legend(figure, [Patch(color=_BUCKETS[bucket]) for bucket in buckets], names, columns=5)
    return figure


@_image
def training(steps: pl.DataFrame) -> Figure:
    curves = CURVES | {"seconds": "Seconds per step"}
    curves |= {name: name for name in steps.columns if name.startswith(("reward/", "accuracy/", "metric/"))}
    if "teacher_kl" in steps:
        curves["teacher_kl"] = "KL to the teacher"
    if "tokens_per_pass" in steps and (steps["tokens_per_pass"] > 1).any():
        curves["tokens_per_pass"] = "Tokens of an answer per pass, with drafts"
    figure = Figure((10, 2.1 * (rows := ceil(len(curves) / 3))))
    phases = steps.group_by("phase", maintain_order=True).agg(first=pl.min("step"), last=pl.max("step")).rows()
    grid = list(figure.subplots(rows, 3, sharex=True).flat)
    while len(grid) > len(curves):
        grid.pop().remove()
    bands: dict[str, str] = {}
    for axes, (column, title) in zip(grid, curves.items(), strict=True):
        for phase, first, last in phases:
            size = phase.split("-")[2].removeprefix("g")
            colour = bands[f"G = {size}" if size.isdigit() else size] = _BUCKETS.get(size, _COLOURS[5])
            axes.axvspan(first - 0.5, last + 0.5, facecolor=colour, alpha=0.16, edgecolor="white")
        shown = _thinned(steps.select("step", column).drop_nulls())
        axes.plot(shown["step"], shown[column], color="#1f2937", linewidth=1.1, marker="." if len(shown) < 60 else "")
        axes.set_title(title)
        axes.margins(x=0)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    for axes in grid[-3:]:
        axes.set_xlabel("step")
        axes.tick_params(labelbottom=True)
    _legend(figure, [Patch(color=colour, alpha=0.3) for colour in bands.values()], list(bands), columns=6)
    return figure


@_image
def run_accuracy(run: FinishedRun) -> Figure:
    figure = Figure((5, 3.1))
    axes, benchmarks = figure.subplots(), list(run.curve[0]["scores"])
    spent = [float(point["flops"]["executed"]) for point in run.curve]
    profiling = run.profiling["executed"]
    handles: list[Any] = []
    for number, name in enumerate(benchmarks):
        scores = [point["scores"][name] for point in run.curve]
        handles.append(_line(axes, spent, [score["avg"] for score in scores], profiling, number))
        lows, highs = zip(*(score["interval"] for score in scores), strict=True)
        axes.vlines(spent, lows, highs, color=handles[-1].get_color(), alpha=0.3)
    if profiling:
        handles.append(axes.axvspan(0, float(profiling), color="#e5e7eb", zorder=0))
        benchmarks.append("profiling")
    _cost_axes(axes, "executed FLOPs", f"avg@{run.result['scores'][0]['k']}")
    _legend(figure, handles, benchmarks, columns=2)
    return figure


@_image
def compared_accuracy(result: dict[str, Any]) -> Figure:
    names = [variant["name"] for variant in result["variants"]]
    figure = Figure((10, 3.4 + 0.1 * len(names)))
    handles = {}
    measures = {"executed": "executed FLOPs", "paper": "FLOPs by the paper's formula"}
    for axes, (measure, label) in zip(figure.subplots(1, 2, sharey=True), measures.items(), strict=True):
        for run in result["runs"]:
            spent = [point["flops"][measure] for point in run["curve"]]
            scores = [point["avg"] for point in run["curve"]]
            line = _line(axes, spent, scores, run["profiling"][measure], names.index(run["variant"]))
            line.set(alpha=0.75, linewidth=1.1)
            handles[run["variant"]] = line
        target = axes.axhline(result["target"], color="#6b7280", linestyle=":")
        _cost_axes(axes, label, "avg@k")
    _legend(figure, [*handles.values(), target], [*handles, "target"], columns=4 if max(map(len, names)) < 24 else 2)
    return figure


@_image
def compared_training(result: dict[str, Any]) -> Figure:
    names = [variant["name"] for variant in result["variants"]]
    figure, handles = Figure((10, 4.4 + 0.1 * len(names))), {}
    grid = list(figure.subplots(2, 3, sharex=True).flat)
    for axes, (column, title) in zip(grid, CURVES.items(), strict=True):
        for run in result["runs"]:
            number, steps = names.index(run["variant"]), pl.DataFrame(run["training"], strict=False)
            shown = _thinned(steps.select("step", pl.col(column).cast(pl.Float64)).drop_nulls(), most=100)
            look = {"color": _COLOURS[number % len(_COLOURS)], "marker": _MARKERS[number % len(_MARKERS)]}
            [handles[run["variant"]]] = axes.plot(
                shown["step"], shown[column], linewidth=1.1, alpha=0.8, markevery=len(shown) // 8 + 1, **look
            )
        axes.set_title(title)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    for axes in grid[-3:]:
        axes.set_xlabel("step")
    _legend(figure, [*handles.values()], [*handles], columns=4 if max(map(len, names)) < 24 else 2)
    return figure


@_image
def differences(rows: list[dict[str, Any]]) -> Figure:
    figure = Figure((10, 0.8 + 0.3 * len(rows)))
    axes = figure.subplots()
    for place, row in enumerate(rows):
        axes.plot(row["interval"] or [row["difference"]] * 2, [place] * 2, color=_COLOURS[0])
        axes.plot(row["difference"], place, "o", color=_COLOURS[0])
    axes.axvline(0, color="#6b7280", linestyle=":")
    axes.set_yticks(range(len(rows)), [_label(row["variant"]) for row in rows])
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel="difference in avg@k, with its 95% interval")
    return figure


def _line(axes: Axes, x: Sequence[float], y: Sequence[float], profiling: float, number: int) -> Line2D:
    """Level while profiling, which spends FLOPs and changes no weights."""
    # As floats, since a large run's FLOPs overflow numpy's integers.
    spent = [float(flops) for flops in (x[0], profiling, *x[1:])]
    colour, marker = _COLOURS[number % len(_COLOURS)], _MARKERS[number % len(_MARKERS)]
    return axes.plot(spent, [y[0], *y], color=colour, marker=marker, markevery=[0, *range(2, len(spent))])[0]


def _cost_axes(axes: Axes, cost: str, score: str) -> None:
    axes.set(xlabel=f"{cost}, profiling included", ylabel=score)
    axes.xaxis.set_major_locator(MaxNLocator(6))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: flops(value)))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y", color="#eef0f3")


def _legend(figure: Figure, handles: Sequence[Any], names: Sequence[str], columns: int) -> None:
    legend = figure.legend(handles, ["-"] * len(names), loc="outside upper center", ncols=columns, columnspacing=1.2)
    # Set afterwards, since matplotlib hides a label that starts with an underscore.
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(_label(name))


def _label(name: str) -> str:
    """Short enough to leave room for the plot, and without characters that XML forbids."""
    name = "".join(character if character.isprintable() else "\ufffd" for character in name)
    return name if len(name) <= 56 else f"{name[:24]}…{name[-31:]}"


def _thinned(points: pl.DataFrame, most: int = 400) -> pl.DataFrame:
    """Means of neighbouring steps, so that a long run's plot stays small and legible."""
    window = pl.int_range(pl.len()) // (len(points) // most + 1)
    return points.group_by(window.alias("window"), maintain_order=True).mean()
