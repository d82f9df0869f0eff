"""The stage that writes an HTML report."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from sgpo_core.stages.keys import KeyedBy, Unkeyed
from sgpo_core.stages.log import Log
from sgpo_core.stages.made import Made
from sgpo_core.stages.stage import Facts, Stage
from sgpo_core.stages.workers import Workers
from sgpo_core.store.digests import digest

REPORT = "report.html"


def _artifacts_of(shown: tuple[Made, ...]) -> str:
    return digest({own.role.name: own.artifact.name for own in shown})


@dataclass(frozen=True, eq=False)
class ReportStage(Stage):
    """Cached exactly when the stages that it shows are. Its estimate is for the hardware of the run that made it."""

    kind, version = "report", 6

    shown: Annotated[tuple[Made, ...], KeyedBy(_artifacts_of)]
    labels: dict[str, Any]
    """Whatever else the page says."""
    page: Unkeyed[Callable[[], str]]

    def build(self, folder: Path, workers: Workers, log: Log) -> Facts:
        (folder / REPORT).write_text(self.page(), encoding="utf-8")
        return {}
