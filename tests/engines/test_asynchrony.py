"""Sampling ahead of the learner, and samplers in processes of their own."""

import threading
import time

import polars as pl
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sgpo_core.cluster.remote import RemoteEngines
from sgpo_core.errors import SgpoError
from sgpo_core.rl.loop import train
from sgpo_core.rl.schedule import Schedule
from sgpo_core.rl.step import sampled_steps
from sgpo_core.rl.strategies.sources import FixedPlan
from sgpo_core.rl.trajectory import Problem, Trajectory
from sgpo_core.rollout.sampler import Rollout
from sgpo_core.training.groups import Update
from support.runs import STEADY_GAIN, Heard, alive, all_steps, final_weights, made, run, scores


class Recorder:
    """A sampler and a learner that only note what they are asked."""

    def __init__(self, version=0):
        self.version, self.sampling, self.trained = version, False, []

    def collect(self, draws, step):
        self.sampling = True
        time.sleep(1e-4)
        # The token tells the learner which version wrote it.
        turn = Rollout(0, 0, [self.version], [0.0], True, self.version)
        self.sampling = False
        return [[Trajectory(Problem(draw.problem_id, [0])).with_turn(turn, "")] for draw in draws]

    def update(self, groups, step):
        self.trained += [(group.problem_id, step - 1 - group.rollouts[0].tokens[0]) for group in groups]
        return Update({})

    def sync(self, version):
        assert not self.sampling
        self.version = version


@settings(deadline=None, derandomize=True)
@given(st.integers(1, 12), st.integers(0, 4), st.booleans(), st.sets(st.integers(1, 12)), st.data())
def test_a_resume_trains_on_every_problem_once_and_within_the_bound(steps, bound, overlap, evaluated, data):
    rows, stop = [(str(n), 1) for n in range(2 * steps - 1)], data.draw(st.integers(1, steps))
    schedule, first = Schedule(bound, overlap, evaluated.__contains__), Recorder()
    for step in train(sampled_steps(FixedPlan(rows, 2), first.collect, range(1, 99)), first, schedule):
        assert step.number not in evaluated or first.version == step.number
        if step.number == stop:
            break
    second = Recorder(stop)
    list(
        train(
            sampled_steps(FixedPlan(rows, 2, **step.source_state), second.collect, range(stop + 1, 99)),
            second,
            schedule,
        )
    )
    problems, staleness = zip(*first.trained, *second.trained, strict=True)
    assert list(problems) == [problem for problem, _ in rows]
    assert 0 <= min(staleness) <= max(staleness) <= bound
    assert second.version == steps, "the end of a phase leaves the sampler with the last weights"

    plain = Recorder()
    list(train(sampled_steps(FixedPlan(rows, 2), plain.collect, range(1, stop + 1)), plain, Schedule(bound)))
    assert plain.trained == first.trained, "neither overlap nor evaluations may change which policy samples a batch"


def test_the_next_batch_is_sampled_during_the_update():
    both, recorder = threading.Barrier(2, timeout=60), Recorder()
    collect, update = recorder.collect, recorder.update

    def meeting_collect(draws, step):
        if step.number > 1:
            both.wait()
        return collect(draws, step)

    def meeting_update(groups, step):
        if step < 4:
            both.wait()
        return update(groups, step)

    recorder.update = meeting_update
    list(
        train(
            sampled_steps(FixedPlan([("a", 1)] * 4, 1), meeting_collect, range(1, 5)),
            recorder,
            Schedule(1, overlap=True),
        )
    )
    assert [staleness for _, staleness in recorder.trained] == [0, 1, 1, 1]


def test_a_rollout_past_the_bound_is_never_trained_on():
    recorder = Recorder()
    recorder.sync = lambda version: None
    with pytest.raises(SgpoError, match="step 4 was sampled by version 0"):
        list(
            train(
                sampled_steps(FixedPlan([("a", 1)] * 9, 1), recorder.collect, range(1, 9)),
                recorder,
                Schedule(2, overlap=True),
            )
        )
    assert len(recorder.trained) == 3


def test_a_sampler_of_its_own_gives_the_weights_of_taking_turns(recipe, finished, tmp_path):
    stale, heard = ["train.max_staleness=2", *STEADY_GAIN, "eval.every=5"], Heard()
    apart = run(recipe, finished, *stale, events=heard)
    assert any("of which 1 only sample" in message for message in heard.messages)
    assert scores(apart)["final"] > scores(apart)["base"] + 0.1
    steps = all_steps(apart)
    assert set(steps["staleness"]) == {0, 1, 2}
    assert steps.group_by("stage").first()["staleness"].max() == 0, "each phase starts with an empty queue"
    fresh, lagging = steps.filter(staleness=0), steps.filter(pl.col("staleness") > 0)
    assert fresh["logprob_gap"].max() < 1e-5 < lagging["logprob_gap"].max()
    assert 0.5 < lagging["effective_sample_size"].min() < 1
    assert steps["seconds_learner_idle"].min() >= 0 and steps["seconds_sampler_idle"].min() >= 0
    assert not list((finished / "scratch").rglob("*.safetensors"))

    in_turns = run(recipe, tmp_path / "turns", *stale, "resources.samplers=0", events=heard)
    assert any("take turns" in message for message in heard.messages)
    assert final_weights(in_turns) == final_weights(apart)
    assert made(run(recipe, finished, "train.max_staleness=1", "resources.samplers=0")) >= {"train-epoch1-g2"}


def test_a_lost_sampler_ends_the_learner_too_and_the_same_command_resumes(recipe, finished, monkeypatch):
    stale = ["train.max_staleness=1", "plan.strategy=grpo", "checkpoints.every_seconds=0"]
    update, ranks = RemoteEngines.update, []

    def update_and_lose_the_sampler(self, groups, step):
        if step == 5:
            ranks.extend(c for c in psutil.Process().children() if "sgpo_core.cluster.rank" in c.cmdline())
            next(r for r in ranks if any(f.path.endswith("rank-1.log") for f in r.open_files())).kill()
        return update(self, groups, step)

    with monkeypatch.context() as patch, pytest.raises(SgpoError, match="Rank 1 was killed by SIGKILL"):
        patch.setattr(RemoteEngines, "update", update_and_lose_the_sampler)
        run(recipe, finished, *stale)
    assert len(ranks) == 2 and not alive(ranks)
    heard = Heard()
    steps = all_steps(run(recipe, finished, *stale, "resources.samplers=0", events=heard))
    assert any("going on from step" in message for message in heard.messages)
    assert steps["step"].to_list() == list(range(1, 12)) and steps["prompts"].sum() == 82
