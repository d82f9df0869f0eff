"""Which weights sample which batch, and what a resume draws again."""

import json
import threading
from collections import Counter
from functools import partial
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sgpo_core.errors import SgpoError
from sgpo_core.rl.loop import train
from sgpo_core.rl.schedule import Schedule
from sgpo_core.rl.strategies.dapo import DynamicSampling
from sgpo_core.rl.strategies.online import Online
from sgpo_core.rl.strategies.sources import FixedPlan
from support.scripted import Scripted

SOURCES = {"fixed": FixedPlan, "dapo": DynamicSampling, "online": partial(Online, alpha=0.1, cooling=1)}


def long_tailed(problem_id, seed):
    random = Random(seed)
    return [0] * min(200, int(random.lognormvariate(2.5, 0.9))) + [random.randrange(2)]


def rows_of(count, size=2):
    return [(str(number), size) for number in range(count)]


def run(schedule, rows, batch, answer=long_tailed, slots=256):
    sampler = Scripted(answer, slots)
    return sampler, list(train(sampler.steps(FixedPlan(rows, batch), range(1, 999)), sampler, schedule))


def problems_of(steps):
    return [group[0].problem.id for step in steps for group in step.sampled]


@settings(deadline=None, derandomize=True, max_examples=300)
@given(
    st.sampled_from(list(SOURCES)),
    st.integers(1, 40),
    st.integers(0, 5),
    st.booleans(),
    st.booleans(),
    st.integers(1, 40),
    st.sets(st.integers(1, 14)),
    st.integers(1, 14),
)
def test_a_resume_trains_on_every_problem_once_and_within_the_bound(
    kind, count, bound, continuous, overlap, slots, evaluated, stop
):
    rows, schedule = rows_of(count, 4), Schedule(bound, continuous and bound > 0, overlap, evaluated.__contains__)

    def steps_from(last, state):
        sampler, pending = Scripted(long_tailed, slots, last), state.pop("pending", ())
        source = SOURCES[kind](rows, 3, **state, **({"max_rounds": 3} if kind == "dapo" else {}))
        for step in train(sampler.steps(source, range(last + 1, 99), pending), sampler, schedule):
            assert step.number not in evaluated or sampler.version == step.number
            last = step.number
            yield step
        assert sampler.version == last, "the end of a phase leaves the sampler with the last weights"
        assert schedule.continuous or not sampler.syncs_while_busy

    steps = []
    for step in steps_from(0, {}):
        steps.append(step)
        if step.number >= stop and step.resumable:
            break
    steps += steps_from(step.number, json.loads(json.dumps(step.source_state)))
    assert [step.number for step in steps] == list(range(1, len(steps) + 1))
    assert len(visited := problems_of(steps)) == count
    if kind != "online":  # It chooses its own problems.
        assert Counter(visited) == Counter(dict.fromkeys(dict(rows), 1))
        assert schedule.continuous or visited == list(dict(rows))
    assert all(0 <= lag <= bound for step in steps for lag in step.staleness)
    if kind != "dapo":
        assert [len(step.sampled) for step in steps] == [min(3, count - first) for first in range(0, count, 3)]
    assert kind != "fixed" or all(len(step.batch) == len(step.sampled) for step in steps)
    if not schedule.continuous and not overlap:
        whole = [(step.sampled, step.batch) for step in steps_from(0, {})]
        assert [(step.sampled, step.batch) for step in steps] == whole, "a resume must change no rollout"


def test_shared_devices_sample_a_block_at_once_and_then_train_it():
    sampler, steps = run(Schedule(2), rows_of(16), 2)
    assert [len(asked) for asked in sampler.asked] == [6, 6, 4]
    assert [step.staleness for step in steps] == [{0}, {1}, {2}, {0}, {1}, {2}, {0}, {1}]
    assert [step.resumable for step in steps[:6]] == [False, False, True] * 2
    assert [bool(step.decode_passes) for step in steps[:6]] == [True, False, False] * 2


@pytest.mark.parametrize("schedule", [Schedule(8), Schedule(8, continuous=True)])
def test_the_same_rollouts_take_a_quarter_of_the_passes_and_the_steps_add_up_to_them(schedule):
    (plain, in_lock_step), (sampler, steps) = (run(each, rows_of(720), 16) for each in (Schedule(), schedule))

    def answers(steps):
        return Counter((each.problem.id, each.tokens) for step in steps for each in step.trajectories)

    assert answers(steps) == answers(in_lock_step)
    assert [step.decode_passes for step in in_lock_step] == [
        max(e.length for e in s.trajectories) for s in in_lock_step
    ]
    assert sum(step.decode_passes for step in steps) == sampler.passes <= plain.passes / 4


def test_a_continuous_update_does_not_wait_for_a_long_answer_until_the_bound_does():
    def one_long(problem_id, seed):
        return [0] * (500 if problem_id == "0" else 5)

    _, steps = run(Schedule(4, continuous=True), rows_of(20), 2, one_long, slots=6)
    [late] = [step for step in steps if "0" in problems_of([step])]
    assert late.number == 5 and sum(step.decode_passes for step in steps[:4]) < 50
    long = next(each for each in late.trajectories if each.problem.id == "0")
    assert long.length == 500 and list(long.versions) == sorted(long.versions) and set(long.versions) == set(range(5))


def test_a_finished_rollout_is_replaced_in_the_next_pass():
    def short(problem_id, seed):
        return [0] * Random(seed).randint(3, 9)

    sampler, _ = run(Schedule(8, continuous=True), rows_of(400), 8, short, slots=16)
    assert set(sampler.widths[:-9]) == {16}


def test_continuous_sampling_starts_each_rounds_longest_answers_first():
    sampler = Scripted(long_tailed, slots=2)
    list(
        train(sampler.steps(FixedPlan(rows_of(6), 3), range(1, 9), expected=int), sampler, Schedule(2, continuous=True))
    )
    assert [name for asked in sampler.asked for name, _ in asked] == list("210543")


def test_the_next_batch_is_sampled_during_the_update():
    both = threading.Barrier(2, timeout=60)

    def meeting_answer(problem_id, seed):
        if problem_id in "23":
            both.wait()
        return [0]

    sampler = Scripted(meeting_answer)
    update = sampler.update

    def meeting_update(groups, step, progress):
        if step in (2, 3):
            both.wait()
        return update(groups, step, progress)

    sampler.update = meeting_update
    steps = train(sampler.steps(FixedPlan(rows_of(4, 1), 1), range(1, 5)), sampler, Schedule(1, overlap=True))
    assert [step.staleness for step in steps] == [{0}, {1}, {1}, {1}]


@pytest.mark.parametrize("schedule", [Schedule(2), Schedule(2, overlap=True), Schedule(2, continuous=True)])
def test_a_rollout_past_the_bound_is_never_trained_on(schedule):
    sampler, trained = Scripted(long_tailed), []
    sampler.sync = lambda version: None
    with pytest.raises(SgpoError, match="step 4 was sampled by version 0"):
        trained.extend(train(sampler.steps(FixedPlan(rows_of(9), 1), range(1, 9)), sampler, schedule))
    assert len(trained) == 3


def test_a_loop_that_is_left_early_leaves_the_sampler_idle():
    sampler = Scripted(long_tailed)
    steps = train(sampler.steps(FixedPlan(rows_of(99), 2), range(1, 99)), sampler, Schedule(8, continuous=True))
    next(steps)
    assert sampler.busy
    steps.close()
    assert not sampler.busy
