"""One run of the study, through the real pipeline. Its record is kept, so a study that was stopped goes on."""

import json
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from sgpo_core.commands.merge import merge
from sgpo_core.commands.session import Session
from sgpo_core.config.load import load_settings
from sgpo_core.pipeline.reading import read_inputs
from sgpo_core.pipeline.run import run
from sgpo_core.pipeline.training import fine_tune
from sgpo_core.results.report import record_of
from sgpo_core.rl.strategies.frugal import LikeliestRight
from sgpo_core.stages.log import Silent
from sgpo_core.store.digests import digest
from sgpo_core.store.migrations import open_store


def first_right(self, group):
    return LIKELIEST(self, group.only([group.successes.index(True)]))


def every_solved(self, groups):
    return [self.to_train_on(group) for group in groups if any(group.successes)]


LIKELIEST = LikeliestRight.to_train_on
PATCHES = {"any right answer": ("to_train_on", first_right), "all-right groups too": ("observe", every_solved)}


def merged(folder, settings):
    """The search, and the scores of the base model, of its tuning on the training golds, and of their merge."""

    session = Session(open_store(folder / "store"), Silent())
    tuning = f"sft.before={folder / 'train.jsonl'}", "sft.lr=1e-4", "sft.batch_pairs=16"
    with session.opened(load_settings("demo", [*settings, *tuning]), "train") as (setup, cache):
        tuned = fine_tune(setup, cache, read_inputs(setup, cache).pairs_before, setup.base).folder(cache.shelf)
    result = merge(session, load_settings("demo", [*settings, f"merge.tuned={tuned}", r"merge.trace='^\d+\|'"]))
    return result["merge"], {own["policy"]: (own["avg"], own["mean_tokens"]) for own in result["scores"]}


@dataclass(frozen=True)
class Run:
    folder: Path
    recipe: str
    settings: tuple
    seed: int
    patched: str | bool = False
    """An ablation that no setting offers. It gets a store of its own, since no key can tell it apart."""
    scored_steps: tuple | None = None
    """In place of `eval.every`."""

    def record(self):
        named = [self.recipe, self.settings, self.seed, self.patched, *(self.scored_steps or ())]
        file = self.folder / "records" / f"{digest(named)}.json"
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            (draft := file.with_suffix(".draft")).write_text(json.dumps(self._train()))
            draft.rename(file)
        return json.loads(file.read_text())

    def _train(self):
        settings = load_settings(self.recipe, [*self.settings, f"seed={self.seed}", f"profile.seed={self.seed}"])
        session = Session(open_store(self.folder / (self.patched or "store")), Silent())
        looks = None if self.scored_steps is None else lambda planned: self.scored_steps.__contains__
        ablation = patch.object(LikeliestRight, *PATCHES[self.patched]) if self.patched else nullcontext()
        with ablation, session.opened(settings, "run", trains=True) as (setup, cache):
            run(setup, cache, looks)
            record = record_of(session.results(setup, cache))
        passes = [0, *record.steps["decode_passes"].cum_sum()]
        return [
            {"step": point["step"], "flops": point["flops"]["executed"], "passes": passes[point["step"]]}
            | {"avg": point["avg"], "pass_at_k": score["pass_at"][str(score["k"])], "tokens": score["mean_tokens"]}
            for point in record.curve
            for score in point["scores"].values()
        ]
