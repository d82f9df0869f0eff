import json
from itertools import product
from math import prod

import pytest

from sgpo_core.rl.loop import train
from sgpo_core.rl.strategies.adaptive import AdaptiveSampling
from sgpo_core.training.groups import Group
from sgpo_core.training.objectives import OBJECTIVES
from support.plain import group
from support.runs import all_steps, made, run, scores, stage_path
from support.scripted import Scripted


def visit(source, answers):
    """One step, in which sample i of a problem gives answers[problem][i], and 1 is right."""
    left = {problem_id: iter(own) for problem_id, own in answers.items()}
    sampler = Scripted(lambda problem_id, seed: [next(left[problem_id])])
    return next(train(sampler.steps(source, range(1, 2)), sampler)), sampler.asked


def test_only_groups_that_are_all_wrong_are_topped_up_and_the_next_visit_remembers():
    answers = {"easy": [1] * 8, "even": [0, 1] * 4, "hard": [0] * 7 + [1], "hopeless": [0] * 8}
    rows = [(name, 8) for name in answers]
    step, asked = visit(AdaptiveSampling(rows, 4), answers)
    assert asked == [[(name, 2) for name in answers], [("hard", 2), ("hopeless", 2)], [("hard", 4), ("hopeless", 4)]]
    assert [len(each) for each in step.sampled] == [2, 2, 8, 8]
    assert [each.rewards for each in step.batch[:3]] == [[1, 1], [1, 0], [1, 0]]

    seen = json.loads(json.dumps(step.source_state))["seen"]
    step, asked = visit(AdaptiveSampling(rows, 4, seen=seen), answers)
    assert asked == [[("easy", 2), ("even", 2), ("hard", 8), ("hopeless", 2)]]
    _, asked = visit(AdaptiveSampling(rows, 4, seen=step.source_state["seen"]), answers)
    assert asked[1:] == [[("hopeless", 2)], [("hopeless", 4)]]


@pytest.mark.parametrize("chances", [(0.5, 0.1, 0.4), (0.05, 0.7, 0.25)])
def test_the_expected_update_points_along_the_true_gradient_whenever_sampling_stopped(chances):
    """Over every outcome of a policy with three answers, by its logits."""
    expected = [0.0] * 3
    for answers in product(range(3), repeat=5):
        [kept] = visit(AdaptiveSampling([("p", 5)], 1), {"p": answers})[0].batch
        for rollout, advantage in zip(kept.rollouts, OBJECTIVES["dapo"].advantage(kept), strict=True):
            assert abs(advantage) == kept.mixed
            for token in range(3):
                score = (rollout.tokens[0] == token) - chances[token]
                expected[token] += prod(chances[answer] for answer in answers) * advantage * score
    true = [chances[1] * ((token == 1) - chances[token]) for token in range(3)]
    assert expected[1] > 0
    assert [part / expected[1] for part in expected] == pytest.approx([part / true[1] for part in true])


def test_a_rollout_that_was_not_judged_is_no_partner_for_a_right_one():
    base = group([0], [[1], [2], [3]], [1, 0, 0])
    failed = Group("p", [0], base.rollouts, base.rewards, base.successes, frozenset({1}))
    assert [rollout.tokens for rollout in AdaptiveSampling([], 1).to_train_on(failed).rollouts] == [[1], [3]]


def test_it_learns_with_no_profile_and_fewer_rollouts_than_uniform_groups(recipe, finished):
    run(recipe, finished, "plan.strategy=grpo")
    result = run(recipe, finished, "plan.strategy=adaptive", "plan.group_size=8", "plan.epochs=4")
    assert "train-epoch1-g8" in made(result), "uniform groups have the same rows, and must not be taken for these"
    assert not any(stage["name"].startswith("profile") for stage in result["stages"])
    assert scores(result)["final"] > scores(result)["base"] + 0.2
    steps = all_steps(result)
    assert steps["prompts"].sum() == 4 * 82 and 2 * 4 * 82 < steps["rollouts"].sum() < 5 * 4 * 82
    assert len(json.loads((stage_path(result, "train-epoch2-g8") / "state.json").read_text())["source"]["seen"]) == 82


def test_a_critic_sees_every_rollout():
    step, _ = visit(AdaptiveSampling([("hard", 8)], 1, has_critic=True), {"hard": [0] * 7 + [1]})
    assert step.batch[0].rewards == [0] * 7 + [1]
