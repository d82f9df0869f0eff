"""Relays the core's messages and progress to the terminal and the Prefect UI."""

import logging
from contextlib import suppress
from time import monotonic
from typing import Any, Self

import httpx
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.exceptions import MissingContextError
from prefect.logging import get_run_logger
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Column

from sgpo.tasks.labels import FLOW_NAMES
from sgpo_core.commands.terminal import plain_console
from sgpo_core.stages.log import TRAINING
from sgpo_core.text import markdown_text, printable

_STAGE = "current-stage"
_PRINTED = "sgpo_printed"
_SECONDS_BETWEEN_UPDATES = 3.0
_SECONDS_AFTER_A_FAULT = 120.0


class Relay:
    def __init__(self) -> None:
        self._console = plain_console(stderr=True)
        for handler in logging.root.handlers:
            handler.addFilter(_is_unprinted)
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=12),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[note]}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
            expand=True,
            console=self._console,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not self._console.is_terminal,
        )
        self._running: dict[str, TaskID] = {}
        self._artifacts: dict[str, Any] = {}
        self._descriptions: dict[str, str] = {}
        self._updated = self._unreachable_until = 0.0

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bars.stop()

    def say(self, message: str) -> None:
        self._console.print(printable(message), style="dim", soft_wrap=True)
        self._log(message)

    def progress(self, stage: str, done: int, total: int, note: str = "") -> None:
        if stage == TRAINING:
            self._publish(TRAINING, done, f"{done}%, {note}")
            return
        if stage not in self._running:
            self._running[stage] = self._bars.add_task(printable(stage), total=total, note="")
            self._publish(_STAGE, 0, f"0/{total} in {stage}")
        bar = self._running[stage]
        changed = done != self._bars.tasks[bar].completed
        self._bars.update(bar, completed=done, note=note, visible=done < total)
        if note or (changed and (done == total or monotonic() - self._updated > _SECONDS_BETWEEN_UPDATES)):
            self._updated = monotonic()
            line = f"{stage}: {done}/{total} {note}".rstrip()
            # A card shows only some 30 characters.
            self._publish(_STAGE, 100 * done // total, f"{done}/{total} in {stage}")
            if not self._console.is_terminal:
                self.say(line)
            elif note:
                self._log(line)

    def finish(self, result: dict[str, Any]) -> None:
        if model := result.get("model"):
            self._log(f"The trained model is in {model}")
        for card in list(self._artifacts):
            self._publish(card, 100, self._descriptions[card] if card == TRAINING else "All stages are done.")

    def _publish(self, card: str, percent: int, description: str) -> None:
        """Hours of training must not end because the UI is out of reach."""
        if monotonic() < self._unreachable_until:
            return
        try:
            self._descriptions[card], shown = description, markdown_text(description)
            if card in self._artifacts:
                update_progress_artifact(self._artifacts[card], percent, shown)
            else:
                self._artifacts[card] = create_progress_artifact(percent, card, shown)
        except httpx.HTTPError as error:
            self._unreachable_until = monotonic() + _SECONDS_AFTER_A_FAULT
            self.say(f"The Prefect UI missed this progress ({type(error).__name__}). The work goes on.")

    def _log(self, message: str) -> None:
        # The thread that publishes checkpoints belongs to no task.
        with suppress(MissingContextError):
            get_run_logger().log(logging.INFO, "%s", printable(message), extra={_PRINTED: True})


def _is_unprinted(record: logging.LogRecord) -> bool:
    """For Prefect's console, which would repeat our messages and the end of each stage. The UI still gets them."""
    is_of_a_stage = record.name == "prefect.task_runs" and getattr(record, "flow_name", None) in FLOW_NAMES
    return not (getattr(record, _PRINTED, False) or (is_of_a_stage and record.levelno <= logging.INFO))
