"""A limit says where a run stops, and not what its steps are. So a longer one goes on from a shorter."""

import shutil

import pytest

from support.runs import Heard, all_steps, dry, final_weights, made, run, taken_steps

GRPO = ("plan.strategy=grpo", "plan.group_size=4", "eval.limit=4", "eval.samples=2")
BLOCKS = ("train.max_staleness=2", "resources.samplers=0")


@pytest.mark.parametrize(
    ("own", "taken"),
    [
        (GRPO, [5]),
        ((*GRPO, "plan.strategy=dapo", "train.batch_prompts=4"), [5]),
        ((*GRPO, "plan.strategy=greso", "train.batch_prompts=4"), [5]),
        ((*GRPO, "train.lora_rank=2"), [5]),
        (("plan.strategy=frugal", "data.eval=[]"), [5]),
        # The fourth step begins a block, which the fifth must be sampled with.
        ((*GRPO, *BLOCKS), [4, 5]),
        ((*GRPO, "train.lr_schedule=linear"), [1, 2, 3, 4, 5]),
    ],
)
def test_one_more_step_is_all_that_is_taken(recipe, finished, tmp_path, own, taken):
    fresh = shutil.copytree(finished, tmp_path / "fresh")
    shorter = run(recipe, finished, *own, "train.max_steps=4", command="run")
    with taken_steps() as steps:
        longer = run(recipe, finished, *own, "train.max_steps=5")
    assert steps == taken and all_steps(longer)["step"].to_list() == [1, 2, 3, 4, 5]
    assert final_weights(longer) == final_weights(run(recipe, fresh, *own, "train.max_steps=5"))
    again = run(recipe, finished, *own, "train.max_steps=4")
    assert not made(again) and again["model"] == shorter["model"] != longer["model"]


def test_a_limit_that_is_lifted_goes_on_through_the_later_phases(recipe, finished):
    own, whole = ("seed=1", "data.eval=[]"), finished.with_name("whole")
    run(recipe, finished, *own, "train.max_steps=2")
    with taken_steps() as steps:
        lifted = run(recipe, finished, *own)
    assert steps == list(range(3, len(all_steps(lifted)) + 1))
    assert final_weights(lifted) == final_weights(run(recipe, whole, *own))


@pytest.mark.parametrize("budget", ["train.max_hours", "train.max_flops"])
def test_a_larger_budget_goes_on_and_a_smaller_one_stops_where_it_would_have(recipe, finished, budget):
    first = run(recipe, finished, *GRPO, f"{budget}=1e-9")
    with taken_steps() as steps:
        longer = run(recipe, finished, *GRPO, f"{budget}=1e18")
    assert len(all_steps(first)) == 1 and steps == list(range(2, 12))
    column, unit = ("seconds", 3600) if budget.endswith("hours") else ("flops_executed", 1)
    halfway = all_steps(longer)[column].cum_sum()[2:4].mean() / unit
    assert len(all_steps(run(recipe, finished, *GRPO, f"{budget}={halfway}"))) == 4


def test_how_often_to_score_takes_no_step_again(recipe, finished):
    run(recipe, finished, *GRPO, "train.max_steps=4", "eval.every=2")
    own, heard = (*GRPO, "train.max_steps=7", "eval.every=3"), Heard()
    with taken_steps() as steps:
        result = run(recipe, finished, *own, events=heard)
    due = [point["step"] for point in result["curve"] if point["step"] % 3 == 0]
    assert (steps, due) == ([5, 6, 7], [6]) and any("--redo train" in message for message in heard.messages)
    assert not made(run(recipe, finished, *own)) and not made(dry(recipe, finished, *own))
    assert [point["step"] for point in run(recipe, finished, *own, redo="train")["curve"]] == [3, 6]


def test_scoring_along_the_way_leaves_the_weights_as_they_were(recipe, finished, tmp_path):
    before, result = run(recipe, finished), run(recipe, tmp_path / "fresh", "eval.every=3")
    assert final_weights(result) == final_weights(before)
    assert [point["step"] for point in result["curve"]] == list(range(3, result["scores"][-1]["step"] + 1, 3))
    assert made(run(recipe, tmp_path / "fresh", "eval.every=3")) == set()


def test_a_new_profile_that_uses_up_the_budget_ends_the_training(recipe, finished):
    spent = run(recipe, finished)["flops"]["executed"]
    with taken_steps() as steps:
        ended = run(recipe, finished, "plan.reprofile=true", "plan.epochs=2", f"train.max_flops={spent * 1.02}")
    assert not steps and "profile-epoch2-table" in made(ended) and ended["model"] == run(recipe, finished)["model"]
