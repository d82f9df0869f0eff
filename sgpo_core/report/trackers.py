"""Sends a run's steps and scores to TensorBoard and Weights & Biases, if the settings ask for either."""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import polars as pl

from sgpo_core.config.logging import LogSettings
from sgpo_core.errors import InputError
from sgpo_core.store.digests import digest

_Write = Callable[[int, dict[str, float]], None]


def require_trackers(log: LogSettings) -> None:
    for name in ("tensorboard", "wandb"):
        if getattr(log, name) and find_spec(name) is None:
            raise InputError(f"log.{name} needs the {name} package. Install it with `pip install {name}`.")


class Trackers:
    """Does nothing outside `opened`. A step or a score is sent once, however often it is offered."""

    def __init__(self) -> None:
        self._writers: list[_Write] = []
        self._last_step = 0
        self._scored: dict[str, int] = {}

    @contextmanager
    def opened(self, log: LogSettings, settings: Mapping[str, Any], store: Path) -> Iterator[None]:
        require_trackers(log)
        settings = {name: value for name, value in settings.items() if name != "log"}
        called = (
            re.sub(r"[^\w.=-]+", "-", settings["name"]) if settings["name"] else Path(settings["plan"]["strategy"]).name
        )
        name = f"{called}-seed{settings['seed']}-{digest(settings)[:6]}"
        with ExitStack() as stack:
            stack.callback(self._writers.clear)
            if log.tensorboard:
                self._writers.append(_tensorboard(stack, Path(log.tensorboard).expanduser() / name))
            if log.wandb:
                self._writers.append(_wandb(stack, log, name, settings, store))
            yield

    def steps(self, rows: Iterable[Mapping[str, Any]] | Path) -> None:
        """A phase's rows so far, or its `steps.parquet`. So cached and resumed phases are logged in full."""
        if not self._writers:
            return
        for row in pl.read_parquet(rows, glob=False).to_dicts() if isinstance(rows, Path) else rows:
            if row["step"] > self._last_step:
                self._last_step = row["step"]
                self._write(row["step"], _numbers("train", {name: row[name] for name in row if name != "step"}))

    def scores(self, benchmark: str, step: int, score: Mapping[str, Any]) -> None:
        values = {name: score[name] for name in ("avg", "majority", "cut_off", "mean_tokens")}
        values |= {f"pass_at_{k}": value for k, value in score["pass_at"].items()}
        # They come in order, and again when the run sums them up.
        if step > self._scored.get(benchmark, -1):
            self._scored[benchmark] = step
            self._write(step, _numbers(f"eval/{benchmark}", values))

    def _write(self, step: int, values: dict[str, float]) -> None:
        for write in self._writers:
            write(step, values)


def _numbers(group: str, values: Mapping[str, Any]) -> dict[str, float]:
    return {f"{group}/{name}": float(value) for name, value in values.items() if isinstance(value, int | float)}


def _tensorboard(stack: ExitStack, folder: Path) -> _Write:
    # TensorBoard's own writer, since torch's would import torch into a cached run.
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    try:
        folder.mkdir(parents=True, exist_ok=True)
        writer = stack.enter_context(closing(EventFileWriter(str(folder), flush_secs=5)))
    except OSError as error:
        raise InputError(f"Cannot write to log.tensorboard = {folder.parent}: {error}") from None

    def write(step: int, values: dict[str, float]) -> None:
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])
        writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))

    # Tells TensorBoard that this replaces what an earlier attempt with the same settings wrote.
    writer.add_event(Event(wall_time=time.time(), step=0, session_log=SessionLog(status=SessionLog.START)))
    return write


def _wandb(stack: ExitStack, log: LogSettings, name: str, settings: dict[str, Any], store: Path) -> _Write:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    # Left alone, it would also collect the console, the code, git's state and facts about the host.
    only_ours = wandb.Settings(
        console="off",
        silent=True,
        save_code=False,
        disable_git=True,
        x_disable_meta=True,
        x_disable_stats=True,
        x_disable_machine_info=True,
        x_save_requirements=False,
    )
    try:
        run = wandb.init(
            project=log.wandb,
            name=name,
            config=settings,
            dir=store,
            mode="offline" if log.wandb_offline else None,
            reinit="create_new",
            settings=only_ours,
        )
    except wandb.Error as error:
        raise InputError(
            f"Weights & Biases did not start: {error} Check log.wandb and `wandb login`, or set log.wandb_offline=true."
        ) from None
    stack.push(lambda failure, *_: run.finish(exit_code=int(failure is not None)))
    # W&B's own step may only rise, and scores arrive after the steps that they belong to.
    run.define_metric("*", step_metric="step")
    return lambda step, values: run.log({"step": step, **values})
