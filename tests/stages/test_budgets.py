"""What ends training early, and how the learning rate follows it."""

import shutil
from dataclasses import replace

import pytest

from sgpo_core.engines.local import LocalEngines
from sgpo_core.errors import InputError
from sgpo_core.stages.held_out import has_stalled
from sgpo_core.stages.step_log import StepLog
from support.runs import Heard, all_steps, final_weights, made, run, stage_path

EVERY_PROBLEM = ("plan.strategy=grpo", "data.limit=32", "plan.epochs=2")


def test_the_rate_falls_evenly_through_all_phases_and_epochs(recipe, finished):
    steps = all_steps(run(recipe, finished, "plan.epochs=2", "train.lr_schedule=linear", "train.objective=pos_neg"))
    before = steps["prompts"].cum_sum() - steps["prompts"]
    assert steps["stage"].n_unique() == 6
    assert steps["lr"].to_list() == pytest.approx((3e-4 * (1 - before / steps["prompts"].sum())).to_list())


def test_the_rate_falls_towards_the_limit_that_comes_first(recipe, finished):
    steps = all_steps(run(recipe, finished, *EVERY_PROBLEM, "train.lr_schedule=linear", "train.max_steps=5"))
    assert steps["lr"].to_list() == pytest.approx([3e-4 * left / 5 for left in (5, 4, 3, 2, 1)])


def test_a_budget_of_flops_counts_the_profile_and_ends_with_the_step_that_spends_it(recipe, finished):
    whole = run(recipe, finished)
    profile, steps = whole["ledger"][0]["executed"] - whole["ledger"][0]["rejected"], all_steps(whole)
    last, counted = len(steps) - 2, steps["flops_executed"] - steps["flops_rejected"]
    budget, heard = f"train.max_flops={profile + counted[:last].sum() - 1}", Heard()
    cut = run(recipe, finished, budget, "plan.epochs=3", events=heard)
    assert f"train.max_flops ended training after step {last}." in heard.messages
    assert final_weights(cut) == final_weights(run(recipe, finished, f"train.max_steps={last}"))
    assert not made(run(recipe, finished, budget, "plan.epochs=3"))
    table = f"plan.table={stage_path(whole, 'profile-table') / 'difficulty.parquet'}"
    assert len(all_steps(run(recipe, finished, budget, table, "plan.epochs=3"))) > last, "a given table costs nothing"
    with pytest.raises(InputError, match=r"train\.max_flops leaves nothing for training.* 200% of it"):
        run(recipe, finished, f"train.max_flops={profile / 2}")


@pytest.mark.parametrize(
    ("schedule", "steps"),
    [((), 1), (("train.max_staleness=2",), 3), (("train.max_staleness=2", "train.continuous=true"), 3)],
)
def test_a_budget_of_hours_throws_away_nothing_that_was_sampled(recipe, finished, schedule, steps):
    result = run(recipe, finished, *EVERY_PROBLEM, *schedule, "resources.samplers=0", "train.max_hours=1e-9")
    assert all_steps(result)["prompts"].to_list() == [8] * steps


def test_a_timed_phase_that_runs_again_follows_its_record(recipe, finished, monkeypatch):
    def timed(seconds, add=StepLog.add):
        monkeypatch.setattr(StepLog, "add", lambda self, step, cost: add(self, replace(step, elapsed=seconds), cost))

    own = [*EVERY_PROBLEM, "train.lr_schedule=linear", f"train.max_hours={25 / 3600}", "eval.samples=2"]
    timed(10)
    first = final_weights(result := run(recipe, finished, *own))
    timed(99)
    for part in ("weights", "optimizer"):
        shutil.rmtree(finished / part)
    again = run(recipe, finished, *own)
    assert "train-epoch1-g8" in made(again) and len(all_steps(result)) == 3 and final_weights(again) == first


@pytest.mark.parametrize(
    ("so_far", "stalled"),
    [([], False), ([3, 2], False), ([3, 2, 3], True), ([1, 0, 2, 1, 3], False), ([3, 2, 1, 9], True)],
)
def test_patience_counts_evaluations_without_a_new_best(so_far, stalled):
    assert has_stalled(so_far, 2) == stalled


def test_training_stops_when_the_held_out_score_stalls_also_through_a_resume(recipe, finished, monkeypatch):
    # The rate is too low to change a sample, so the first score stays the best.
    own = [*EVERY_PROBLEM, "train.lr=1e-12", "eval.every=2", "eval.patience=2", "eval.samples=2"]
    update = LocalEngines.update
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            LocalEngines, "update", lambda self, groups, step, _: update(self, groups, step) if step < 6 else 1 / 0
        )
        run(recipe, finished, *own, "checkpoints.every_seconds=0")
    result = run(recipe, finished, *own)
    assert len(all_steps(result)) == 6 and [point["step"] for point in result["curve"]] == [2, 4, 6]
    assert "train-epoch1-g8" in made(run(recipe, finished, *own, "eval.seed=1"))
    patient = run(recipe, finished, *own, "eval.patience=3")
    assert len(all_steps(patient)) == 8 and patient["ledger"][0]["new"]["rollouts"] == 2 * 64
