"""`frugal` through the pipeline, and the strategies that remember rewards through a resume."""

import polars as pl
import pytest

from sgpo_core.config.load import load_settings
from sgpo_core.engines.local import LocalEngines
from sgpo_core.errors import InputError
from support.runs import all_steps, dry, final_weights, made, run, scores, stage_path

FRUGAL = "plan.strategy=frugal"


def new_rollouts(result):
    return {part["part"]: part["new"]["rollouts"] for part in result["ledger"]}


def test_it_learns_and_writes_a_table_of_every_problem(recipe, tmp_path):
    assert not any(stage["cached"] for stage in dry(recipe, tmp_path, FRUGAL)["stages"])
    result = run(recipe, tmp_path, FRUGAL, "plan.epochs=4")
    assert scores(result)["final"] > scores(result)["base"] + 0.2
    table = pl.read_parquet(stage_path(result, "table-after-training") / "difficulty.parquet")
    last = all_steps(result).filter(pl.col("stage").str.contains("epoch4"))
    assert table["samples"].to_list() == [4] * 82 and "profile" not in new_rollouts(result)
    assert table["successes"].sum() == round((last["accuracy"] * last["rollouts"]).sum())
    assert all(stage["cached"] for stage in dry(recipe, tmp_path, FRUGAL, "plan.epochs=4")["stages"])


@pytest.mark.parametrize(
    ("strategy", "failing"), [("online", 3), ("online", 9), ("frugal", 7), ("knapsack", 8), ("greso", 5)]
)
def test_a_resume_gives_the_same_weights(recipe, finished, tmp_path, monkeypatch, strategy, failing):
    own = [f"plan.strategy={strategy}", "plan.epochs=2", "data.limit=48", "data.eval=[]", "checkpoints.every_seconds=0"]
    update = LocalEngines.update
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(LocalEngines, "update", lambda self, *own: update(self, *own) if own[1] < failing else 1 / 0)
        run(recipe, finished, *own)
    resumed, whole = run(recipe, finished, *own), run(recipe, tmp_path / "whole", *own)
    assert final_weights(resumed) == final_weights(whole)
    assert resumed.get("training_moves") == whole.get("training_moves") and not made(run(recipe, finished, *own))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([FRUGAL, "train.objective=dapo"], 'needs train.objective="rft"'),
        ([FRUGAL, "plan.table=t.parquet"], "plan.table only applies"),
        (["plan.strategy=frugl"], "neither file.py:name nor one of 'online', .*'greso'.$"),
        (["eval.patience=2"], "needs eval.every"),
        (["train.mini_batches=9"], "cannot be more than train.batch_prompts"),
        (["train.min_lr_ratio=0.1"], "needs train.lr_schedule"),
    ],
)
def test_settings_that_cannot_work_together_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        load_settings("demo", overrides)
