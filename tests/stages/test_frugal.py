"""`frugal` through the pipeline, and the strategies that remember rewards through a resume."""

import polars as pl
import pytest

from sgpo_core.config.load import load_settings
from sgpo_core.engines.local import LocalEngines
from sgpo_core.errors import InputError
from sgpo_core.rollout.torch_sampler import TorchSampler
from sgpo_core.stages.shards import SAMPLES
from support.runs import all_steps, dry, final_weights, made, run, scores, stage_path

FRUGAL = "plan.strategy=frugal"


def new_rollouts(result):
    return {part["part"]: part["new"]["rollouts"] for part in result["ledger"]}


def test_it_learns_and_writes_a_table_of_every_problem(recipe, tmp_path):
    assert not any(stage["cached"] for stage in dry(recipe, tmp_path, FRUGAL)["stages"])
    result = run(recipe, tmp_path, FRUGAL, "plan.epochs=4")
    assert scores(result)["final"] > scores(result)["base"] + 0.2
    table = pl.read_parquet(stage_path(result, "profile-table") / "difficulty.parquet")
    assert sorted(table["samples"].value_counts().rows()) == [(4, 50), (8, 32)]
    first = all_steps(result).filter(pl.col("stage").str.contains("epoch1"))
    assert table["successes"].sum() == round((first["accuracy"] * first["rollouts"]).sum())
    assert table["step"].max() == len(first) and new_rollouts(result)["profile"] == 32 * 8
    assert all(stage["cached"] for stage in dry(recipe, tmp_path, FRUGAL, "plan.epochs=4")["stages"])


def test_its_first_steps_train_on_a_cached_profile_and_the_later_ones_sample_cooler(recipe, finished, monkeypatch):
    drawn, trained, add, update = [], [], TorchSampler.add, LocalEngines.update
    monkeypatch.setattr(TorchSampler, "add", lambda self, *own: (drawn.append(own), add(self, *own)))
    monkeypatch.setattr(LocalEngines, "update", lambda self, *own: (trained.append(own[0]), update(self, *own))[1])
    run(recipe, finished, FRUGAL, command="plan")
    result = run(recipe, finished, FRUGAL, command="train")
    assert new_rollouts(result)["profile"] == 0 and sum(len(requests) for requests, _ in drawn) == 50
    assert {decoding.temperature for _, decoding in drawn} == {0.7}
    assert all_steps(result)["staleness"].to_list()[:5] == [0, 1, 2, 3, 0]
    stored = pl.read_parquet(list(finished.glob(f"shard/*/{SAMPLES}")))
    for group in trained[0] + trained[3]:
        own = stored.filter(problem_id=group.problem_id, text=str(group.prompt[-1]))
        assert [list(group.rollouts[0].tokens)] == own["token_ids"].unique().to_list()


@pytest.mark.parametrize(("profiled", "phases"), [(0, ["g4"]), (999, ["g8"])])
def test_it_may_profile_none_or_all_of_the_problems(recipe, finished, profiled, phases):
    result = run(recipe, finished, FRUGAL, f"plan.profiled={profiled}")
    assert all_steps(result)["stage"].unique().to_list() == [f"train-epoch1-{name}" for name in phases]
    assert sum(row["problems"] for row in result["histogram"]) == 82


@pytest.mark.parametrize(("strategy", "failing"), [("frugal", 3), ("frugal", 7), ("knapsack", 8), ("greso", 5)])
def test_a_resume_gives_the_same_weights(recipe, finished, tmp_path, monkeypatch, strategy, failing):
    own = [f"plan.strategy={strategy}", "plan.epochs=2", "data.limit=48", "data.eval=[]", "checkpoints.every_seconds=0"]
    update = LocalEngines.update
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(LocalEngines, "update", lambda self, *own: update(self, *own) if own[1] < failing else 1 / 0)
        run(recipe, finished, *own)
    resumed, whole = run(recipe, finished, *own), run(recipe, tmp_path / "whole", *own)
    assert final_weights(resumed) == final_weights(whole)
    assert resumed.get("histogram") == whole.get("histogram") and not made(run(recipe, finished, *own))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([FRUGAL, "train.objective=dapo"], 'needs train.objective="rft"'),
        ([FRUGAL, "plan.table=t.parquet"], "plan.table only applies"),
        (["plan.strategy=frugl"], "neither file.py:name nor one of 'sgpo', 'grpo'"),
        (["eval.patience=2"], "needs eval.every"),
        (["train.mini_batches=9"], "cannot be more than train.batch_prompts"),
        (["train.min_lr_ratio=0.1"], "needs train.lr_schedule"),
    ],
)
def test_settings_that_cannot_work_together_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        load_settings("demo", overrides)
