"""The stage that writes an HTML report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sgpo_core.stages.stage import Outcome, Stage

REPORT = "report.html"


@dataclass(frozen=True, eq=False)
class ReportStage(Stage):
    """Cached exactly when the stages that it shows are. Its estimate is for the hardware of the run that made it."""

    kind, version = "report", 3

    shown: Callable[[], dict[str, str]]
    """The artifacts, by their stages' names."""
    labels: dict[str, Any]
    """Whatever else the page says."""
    page: Callable[[], str]
    earlier: Sequence[Outcome[Stage]] = ()

    @property
    def after(self) -> Sequence[Outcome[Stage]]:
        return self.earlier

    def settings(self) -> dict[str, Any]:
        return self.labels

    def inputs(self) -> dict[str, Any]:
        return self.shown()

    def build(self, folder: Path) -> dict[str, Any]:
        (folder / REPORT).write_text(self.page(), encoding="utf-8")
        return {}
