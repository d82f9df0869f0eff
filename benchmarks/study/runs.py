"""One run of the study, through the real pipeline. Its scores are kept, so a study that was stopped goes on."""

import json
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from shutil import rmtree
from unittest.mock import patch

from catalogue import TASKS

from sgpo_core.commands.session import Session
from sgpo_core.config.load import load_settings
from sgpo_core.pipeline.run import run
from sgpo_core.results.summary import summary_of
from sgpo_core.stages.log import Silent
from sgpo_core.store.digests import digest
from sgpo_core.store.migrations import open_store


def newly_solved(moves):
    """Of the problems that the base model never got right: how many now have a right answer, and how many there are."""
    unsolved = moves[0]
    return unsolved["problems"] - unsolved["now"]["unsolved"], unsolved["problems"]


@dataclass(frozen=True)
class Run:
    task: str
    folder: Path
    split: str
    overrides: tuple
    seed: int
    patched: tuple = ()
    """A dotted name and its new value, for an ablation that no setting offers."""

    def scores(self, budgets):
        """At the end of each budget. A larger one goes on from where the last stopped."""
        # A patch is in no key, so such a run has a store to itself.
        store = self.folder / (
            f"store-{digest([self.overrides, self.seed, self.patched[0]])}" if self.patched else "store"
        )
        found = [self._score(store, budget) for budget in sorted(budgets)]
        if self.patched and store.exists():
            rmtree(store)
        return dict(zip(sorted(budgets), found, strict=True))

    def _score(self, store, budget):
        named = [self.split, self.overrides, self.seed, self.patched[:1], budget]
        file = self.folder / "scores" / f"{digest(named)}.json"
        if not file.exists():
            file.parent.mkdir(exist_ok=True)
            (draft := file.with_suffix(".draft")).write_text(json.dumps(self._train(store, budget)))
            draft.rename(file)
        return json.loads(file.read_text())

    def _train(self, store, budget):
        own = f"seed={self.seed}", f"profile.seed={self.seed}", f"train.max_flops={budget}", "plan.epochs=500"
        overrides = [each.replace("TEACHER", str(self.folder / "teacher")) for each in self.overrides]
        settings = load_settings("demo", [*TASKS[self.task].settings(self.folder, self.split), *overrides, *own])
        session = Session(open_store(store), Silent())
        with patch(*self.patched) if self.patched else nullcontext(), session.opened(settings, "run") as (setup, cache):
            run(setup, cache)
            result = summary_of(results := session.results(setup, cache))
        base, final = ({"avg": own["avg"], "pass": own["pass_at"][str(own["k"])]} for own in result["scores"])
        profile = sum(part["executed"] for part in result["ledger"] if part["part"] == "profile")
        spent = {
            "flops": result["flops"]["executed"],
            "profile": profile,
            "passes": results.steps["decode_passes"].sum(),
        }
        return (
            final
            | spent
            | {"steps": len(results.steps), "base": base, "solved": newly_solved(*result["moves"].values())}
        )
