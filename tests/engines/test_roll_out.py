"""roll_out on the real sampler, with an environment of several turns."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from time import sleep

import pytest
import torch
from transformers import AutoModelForCausalLM

from sgpo_core.modeling.model import ModelSpec, load_model
from sgpo_core.rewards.grade import Grade, Verdict
from sgpo_core.rl.roll_out import Job, as_room_allows, roll_out
from sgpo_core.rl.trajectory import Problem, group_of
from sgpo_core.rollout.sample_queue import LocalQueue
from sgpo_core.rollout.sampler import Decoding
from sgpo_core.rollout.torch_sampler import TorchSampler
from support.tiny import tokenizer

PROBLEMS, SEEDS, OBSERVATION = [Problem("a", [1, 2]), Problem("b", [3])], [[0, 1, 2], [3, 4]], (7, 8, 9)


class Retry:
    """Sample i gets i further turns."""

    tokenizer = tokenizer()

    def reply(self, trajectory):
        return (
            Grade(Verdict.of(trajectory.index == 1), None) if trajectory.length > 2 * trajectory.index else OBSERVATION
        )

    def step(self, trajectory):
        future = Future()
        future.set_result(self.reply(trajectory))
        return future


@pytest.fixture
def model(tiny):
    return load_model(ModelSpec(str(tiny()), "cpu", "float32"))


def scored(model, environment):
    jobs = list(map(Job, PROBLEMS, SEEDS))
    found = roll_out(as_room_allows(jobs), environment, LocalQueue(TorchSampler(model, 8)), Decoding(2, stop_ids=()))
    return sorted(((jobs.index(job), each) for job, each in found), key=lambda placed: (placed[0], placed[1].index))


def test_a_trajectory_holds_every_turn_and_marks_what_the_policy_wrote(model, tiny):
    unpacked = AutoModelForCausalLM.from_pretrained(tiny())
    trajectories = scored(model, Retry())
    assert sorted((place, each.index) for place, each in trajectories) == [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1)]
    for place, each in trajectories:
        assert each.problem is PROBLEMS[place]
        assert each.mask == (True, True, *(False, False, False, True, True) * each.index)
        assert [token for token, own in zip(each.tokens, each.mask, strict=True) if not own] == [
            *OBSERVATION
        ] * each.index
        assert each.rewards == {"verifier": each.index == 1}
        tokens = torch.tensor([*each.problem.prompt, *each.tokens])
        logprobs = unpacked(tokens[None]).logits[0, :-1].log_softmax(-1)
        plain = logprobs.gather(1, tokens[1:, None])[-len(each.tokens) :, 0]
        assert each.logprobs == pytest.approx((plain * torch.tensor(each.mask)).tolist(), abs=1e-4)
    group = group_of([each for place, each in trajectories if place == 0])
    assert [rollout.mask and sum(rollout.mask) for rollout in group.rollouts] == [None, 4, 6]


def test_the_result_does_not_depend_on_how_long_the_environment_takes(model):
    class Slow(Retry):
        def step(self, trajectory):
            return threads.submit(lambda: sleep(0.02 * (2 - trajectory.index)) or self.reply(trajectory))

    with ThreadPoolExecutor(8) as threads:
        slow, quick = scored(model, Slow()), scored(model, Retry())
    # A turn starts as soon as it can, so its neighbours in the batch, and with them its rounding, may differ.
    for (_, one), (_, other) in zip(slow, quick, strict=True):
        assert replace(one, logprobs=(), work=None) == replace(other, logprobs=(), work=None)
        assert one.logprobs == pytest.approx(other.logprobs, abs=1e-5)


def test_a_slow_reply_holds_up_no_other_episode(model):
    held = Future()

    class Stuck(Retry):
        def step(self, trajectory):
            return held if trajectory.problem.id == "b" else super().step(trajectory)

    feed, queue = as_room_allows(map(Job, PROBLEMS, SEEDS)), LocalQueue(TorchSampler(model, 8))
    found = roll_out(feed, Stuck(), queue, Decoding(2, stop_ids=()))
    assert [next(found)[1].length for _ in range(3)] == [2, 4, 6]
    held.set_result(Grade(Verdict.RIGHT, None))
    assert [each.problem.id for _, each in found] == ["b", "b"]


def test_an_error_of_the_environment_is_raised_and_not_scored(model):
    class Broken(Retry):
        def step(self, trajectory):
            future = Future()
            future.set_exception(KeyError("no such tool"))
            return future

    with pytest.raises(KeyError, match="no such tool"):
        scored(model, Broken())
