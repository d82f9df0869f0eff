"""What a dry run lists for training while there is no plan."""

from pathlib import Path
from typing import NoReturn

from sgpo_core.pipeline.samples import Policy
from sgpo_core.pipeline.stage import NotMadeYet, Outcome, Stage


class UnplannedTraining(Stage):
    kind = "phase"

    def settings(self) -> NoReturn:
        raise NotMadeYet

    def inputs(self) -> NoReturn:
        raise NotMadeYet

    def build(self, folder: Path) -> NoReturn:
        raise NotMadeYet

    def policy(self, outcome: Outcome) -> Policy:
        return Policy(self.inputs, self.inputs, self.inputs, (outcome,))
