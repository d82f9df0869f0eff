"""`sgpo prove`: a short real run on this machine, whose times and memory are set beside the estimate."""

import platform
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from traceback import format_exc
from typing import Any

from sgpo_core.commands.arguments import Output
from sgpo_core.commands.checks import check_before_work
from sgpo_core.commands.estimate import brief_estimate
from sgpo_core.commands.session import Session
from sgpo_core.config.settings import Settings
from sgpo_core.engines.hardware import accelerators
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.pipeline import run as pipeline
from sgpo_core.pipeline.reading import read_inputs
from sgpo_core.report.tables import Table
from sgpo_core.results.results import Results
from sgpo_core.store.artifact import library_versions

_SECONDS = 15 * 60
_PROBLEMS = (4096, 2048, 1024, 512, 256, 128)
# Only uncooled samples give a log-prob gap.
_SHORT = ("plan.epochs=1", "plan.cooling=1", "eval.limit=8", "eval.samples=4")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", default="paper-1.5b", help="a built-in name or a TOML file (paper-1.5b)")
    parser.add_argument("--to", type=Path, default=Path("sgpo-proof.md"), metavar="FILE", help="(sgpo-proof.md)")


def main(arguments: Namespace) -> Output:
    if (target := arguments.to).exists():
        raise InputError(f"{target} exists already. Name another file with --to.")
    if not target.absolute().parent.is_dir():
        raise InputError(f"There is no folder {target.parent} to write the report in.")
    session = Session.in_terminal(arguments)
    result = prove(session, shortened(session, arguments.recipe, arguments.overrides))
    tables = _tables(result)
    target.write_text("\n\n".join(table.markdown() for table in tables) + "\n", encoding="utf-8")
    return result | {"report": str(target)}, [*tables, f"\nThe report is in {target}. Please send it to us."]


def shortened(session: Session, recipe: str, overrides: Sequence[str]) -> Settings:
    """On all of this machine's GPUs, with as many problems as are estimated to take a quarter of an hour."""
    own = [*_SHORT, *([f"resources.gpus={gpus}"] if (gpus := accelerators()[0]) else [])]
    sizes = [
        replace(session, recipe=recipe).settings([*own, f"data.limit={problems}", *overrides]) for problems in _PROBLEMS
    ]
    short = (each for each in sizes if brief_estimate(each, session.store, session.files)["seconds"] <= _SECONDS)
    return next(short, sizes[-1])


def prove(session: Session, settings: Settings) -> dict[str, Any]:
    """It works in a store of its own, so that nothing is cached, and removes it. A failure is a result too."""
    result: dict[str, Any] = {"machine": _machine(), "model": Path(settings.model).name, "ok": True}
    beside = next(folder for folder in (session.store.root, *session.store.root.parents) if folder.exists())
    with session.in_scratch_store(beside) as scratch:
        try:
            return result | _measured(scratch, settings)
        except Exception as error:
            files = scratch.store.root.glob("runs/**/rank-*.log")
            logs = {log.name: log.read_text(errors="replace")[-2000:] for log in files}
            return result | {
                "ok": False,
                "error": str(error) if isinstance(error, SgpoError) else format_exc(),
                "logs": logs,
            }


def _measured(session: Session, settings: Settings) -> dict[str, Any]:
    with session.opened(settings, "prove") as (setup, cache):
        check_before_work(setup, cache, trains=True)
        problems = len(read_inputs(setup, cache).problems.frame)
        # The estimate leaves downloads out.
        setup.model.with_weights()
        started = perf_counter()
        engines, start_up = cache.workers.running().engines, perf_counter() - started
        pipeline.run(setup, cache)
        cache.shelf.settle()
        run, whole, memory = session.results(setup, cache), perf_counter() - started, engines.peak_memory()
        layout = str(cache.workers.reserve())
    # By now the store has the profile, so the estimate is for the real lengths and pass rates.
    estimate = brief_estimate(settings, session.store, session.files)
    estimated = estimate["stage_seconds"] | {"step": estimate["step_seconds"], "all": estimate["seconds"]}
    return {
        "engines": layout,
        "problems": problems,
        "answer_tokens": int(run.steps["tokens"].sum()) / int(run.steps["rollouts"].sum()),
        "logprob_gap": run.steps["logprob_gap"].max(),
        "seconds": {
            name: {"measured": own, "estimated": estimated[name]}
            for name, own in _seconds(run, start_up, whole).items()
        },
        "peak_memory": {"measured": memory, "estimated": estimate["peak_memory"]},
    }


def _seconds(run: Results, start_up: float, whole: float) -> dict[str, float]:
    """Whatever training took beyond its steps is the loading and saving of states."""
    parts = {part: sum(own.seconds for own in run.stages if own.role.part == part) for part in ("profile", "evaluate")}
    own = {"start_up": start_up, **parts, "train": float(run.steps["seconds"].sum())}
    return own | {"save": whole - sum(own.values()), "step": own["train"] / len(run.steps), "all": whole}


def _machine() -> dict[str, Any]:
    import torch

    gpus = [torch.cuda.get_device_name(gpu) for gpu in range(accelerators()[0] * torch.cuda.is_available())]
    system = {"GPUs": ", ".join(gpus) or "none", "system": platform.platform(), "Python": platform.python_version()}
    return system | {"CUDA": torch.version.cuda or "none"} | library_versions()


def _tables(result: dict[str, Any]) -> list[Table]:
    about = {name: result[name] for name in ("model", "engines", "problems") if name in result}
    machine = Table("Machine", ("", ""), list((result["machine"] | about).items()))
    if not result["ok"]:
        return [machine, Table("The run failed", ("", ""), [("error", result["error"]), *result["logs"].items()])]
    figures = {f"{name.replace('_', '-')}, s": (own, 1) for name, own in result["seconds"].items()}
    rows = [
        (name, *(f"{value / unit:,.1f}" for value in own.values()), f"{own['measured'] / (own['estimated'] or 1):.2f}")
        for name, (own, unit) in (figures | {"peak memory, GB": (result["peak_memory"], 1e9)}).items()
    ]
    note = (
        f"Answers had {result['answer_tokens']:,.0f} tokens on average, and the sampler's and the learner's log-probs "
        f"differed by at most {result['logprob_gap'] or 0:.1e} in a step."
    )
    return [machine, Table("Measured against estimated", ("", "measured", "estimated", "ratio"), rows, note)]
