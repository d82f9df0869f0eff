"""One run of the study, through the real pipeline. Its record is kept, so a study that was stopped goes on."""

import json
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from sgpo_core.commands.merge import run_merge
from sgpo_core.commands.report import record_of
from sgpo_core.config.load import load_settings
from sgpo_core.rl.strategies.frugal import LikeliestRight
from sgpo_core.stages.dag import Pipeline
from sgpo_core.store.digests import digest
from sgpo_core.store.store import Store


class Quiet:
    def say(self, message):
        pass

    def progress(self, stage, done, total, note=""):
        pass


def first_right(self, group):
    return LIKELIEST(self, group.only([group.successes.index(True)]))


def every_solved(self, groups):
    return [self.to_train_on(group) for group in groups if any(group.successes)]


LIKELIEST = LikeliestRight.to_train_on
PATCHES = {"any right answer": ("to_train_on", first_right), "all-right groups too": ("observe", every_solved)}


def merged(folder, settings):
    """The search, and the scores of the base model, of its tuning on the training golds, and of their merge."""

    def pipeline(*more):
        return Pipeline(load_settings("demo", [*settings, *more]), Store(folder / "store"), Quiet())

    tuning = pipeline(f"sft.before={folder / 'train.jsonl'}", "sft.lr=1e-4", "sft.batch_pairs=16")
    with tuning.workspace.opened("train"):
        tuned = tuning.start().folder()
    result = run_merge(pipeline(f"merge.tuned={tuned}", r"merge.trace='^\d+\|'"))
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
        pipeline = Pipeline(settings, Store(self.folder / (self.patched or "store")), Quiet())
        if self.scored_steps is not None:
            pipeline._is_evaluated = self.scored_steps.__contains__
        ablation = patch.object(LikeliestRight, *PATCHES[self.patched]) if self.patched else nullcontext()
        with ablation, pipeline.workspace.opened("run"):
            pipeline.everything()
            record = record_of(pipeline.results())
        passes = [0, *record.steps["decode_passes"].cum_sum()]
        return [
            {"step": point["step"], "flops": point["flops"]["executed"], "passes": passes[point["step"]]}
            | {"avg": point["avg"], "pass_at_k": score["pass_at"][str(score["k"])], "tokens": score["mean_tokens"]}
            for point in record.curve
            for score in point["scores"].values()
        ]
