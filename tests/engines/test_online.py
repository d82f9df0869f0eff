"""Which problems `online` visits, and which answers it trains on."""

import json
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sgpo_core.rl.loop import train
from sgpo_core.rl.strategies.online import IMITATION_STEPS, Online
from sgpo_core.training.options import UpdateOptions
from sgpo_core.training.packing import examples_with_signal
from support.plain import group
from support.scripted import Scripted

VERDICTS = {"even": [1, 1, 0, 0], "hard": [1, 0, 0, 0], "unsolved": [0] * 4, "solved": [1] * 4}


def online(names=("problem",), batch=1, **own):
    return Online([(name, 4) for name in names], batch, **{"alpha": 0.1, "cooling": 0.7} | own)


def visit(source, verdicts):
    drawn = [draw.problem_id for draw in source.next()]
    source.observe([replace(group([0], [[1], [2], [3], [4]], verdicts(name)), problem_id=name) for name in drawn])
    return drawn


def visits(epochs, verdicts=lambda name: VERDICTS[name.rstrip("0123456789")], **own):
    """By kind of problem. The state passes from one epoch to the next as it does in a run."""
    names, state, counts = [f"{kind}{number}" for number in range(50) for kind in VERDICTS], {}, Counter()
    for _ in range(epochs):
        source = online(names, 2, **own, **state)
        while drawn := visit(source, verdicts):
            counts.update(name.rstrip("0123456789") for name in drawn)
        state = json.loads(json.dumps(source.state)) | {"position": 0}
    return counts


@pytest.mark.parametrize("alpha", [0.05, 0.3])
def test_visits_follow_the_chance_of_a_signal_and_alpha(alpha):
    counts = visits(100, alpha=alpha)
    assert counts.total() == 100 * 200
    shares = [counts[kind] / counts["even"] for kind in ("hard", "unsolved", "solved")]
    assert shares == pytest.approx([0.75, alpha, 0.1], rel=0.15)


def test_a_problem_that_becomes_solvable_is_found_and_then_visited_most():
    source = online([f"{name}" for name in "abcdefgh"] * 20, profiled=dict.fromkeys("abcdefg", 0.5) | {"h": 0.0})
    drawn = [name for _ in range(160) for name in visit(source, lambda name: [1, 1, 0, 0])]
    assert 0 < drawn[:80].count("h") <= 3 and drawn[120:].count("h") >= 4


def test_a_source_with_more_rows_gets_more_visits():
    source = online(["a", "b", "b", "b", *"cdefghijklmn"] * 30)
    counts = Counter(name for _ in range(480) for name in visit(source, lambda name: [1, 1, 0, 0]))
    assert counts["b"] == pytest.approx(3 * counts["a"], rel=0.2)


@settings(deadline=None, derandomize=True)
@given(st.lists(st.sampled_from("abcde"), min_size=1, max_size=20), st.integers(1, 6), st.integers(0, 5), st.randoms())
def test_it_goes_on_from_its_state_as_if_it_had_not_stopped(names, batch, steps, random):
    verdicts = {name: random.choices([0, 1], k=4) for name in names}.get
    whole = online(names, batch, profiled={"a": 0.25})
    before = [visit(whole, verdicts) for _ in range(steps)]
    resumed = online(names, batch, profiled={"a": 0.25}, **json.loads(json.dumps(whole.state)))
    after, again = ([visit(source, verdicts) for _ in names] for source in (whole, resumed))
    assert after == again and sum(map(len, before + after)) == len(names)


def trained_on(rewards, steps=0, objective="dapo", unjudged=(), **own):
    """Each answer's token and advantage. The later an answer is in its group, the likelier it is."""
    answers = range(len(rewards))
    drawn = group([0], [[token] for token in answers], rewards, [[token - 9.0] for token in answers])
    batch = online(steps=steps, **own).observe([replace(drawn, unjudged=frozenset(unjudged))])
    return examples_with_signal(batch, UpdateOptions(1, 1, objective=objective))


def advantages(*arguments, **own):
    return {example.completion[0]: example.advantage for example in trained_on(*arguments, **own)}


def test_it_imitates_the_likeliest_right_answer_and_later_also_pushes_down_the_likeliest_wrong_one():
    assert advantages([1, 0, 1, 0], IMITATION_STEPS - 1) == {2: 1}
    assert advantages([1, 0, 1, 0], IMITATION_STEPS) == {2: 1, 3: -1}
    assert advantages([1, 0, 1, 0], IMITATION_STEPS, "rft") == {2: 1}
    assert advantages([1, 0, 1, 0], IMITATION_STEPS, unjudged=[3]) == {2: 1, 1: -1}
    assert advantages([1, 1, 1, 1]) == advantages([0, 0, 0, 0]) == advantages([1, 0], unjudged=[0, 1]) == {}


def test_a_wrong_answer_is_never_imitated_for_its_lower_penalty():
    assert advantages([-0.25, -0.75, -0.5], objective="dr_grpo") == {0: 0.25, 1: -0.25}


def test_groups_grow_while_their_answers_repeat_and_shrink_again():
    source, sizes = online(["problem"] * 9), []
    for answers in (4, 1, 1, 1, 3, 4, 4, 4):
        sizes.append(size := source.next()[0].size)
        source.observe([group([0], [[index % answers] for index in range(size)], [0] * size)])
    assert sizes == [4, 4, 8, 16, 16, 16, 8, 4]


@pytest.mark.parametrize("cooling", [0.7, 1])
def test_only_uncooled_samples_get_importance_weights(cooling):
    sampler = Scripted(lambda name, seed: [seed % 2])
    [step] = train(sampler.steps(online("abcdefgh", 8, cooling=cooling), range(1, 2)), sampler)
    assert {bool(group.rollouts[0].logprobs) for group in step.batch} == {cooling == 1}


def test_a_critic_sees_every_rollout():
    assert len(trained_on([1, 0, 0, 0], objective="ppo", has_critic=True, cooling=1)) == 4
