"""Ranks as Ray actors that both sample and learn."""

import os
import signal

import pytest

from sgpo_core.config.load import load_settings
from sgpo_core.errors import SgpoError
from sgpo_core.rollout.sampler import Decoding, Request
from sgpo_core.training.options import MemoryOptions, UpdateOptions
from support.network import LOOPBACKS
from support.plain import awkward_groups, plain_logprobs, plain_model
from support.ranks import assert_same_state, engines_for, process_of, sample_on, saved
from support.runs import alive, all_steps, run, wait_until
from support.tiny import save_guesser

OPTIONS = UpdateOptions(lr=1e-4, max_tokens=32, weight_decay=0.1, max_grad_norm=0.5, temperature=0.9)


def test_two_ranks_share_the_work_outlive_a_death_while_they_sample_and_fail_once_they_learn(tiny, tmp_path, ray):
    """One story, since a rank takes seconds to start."""
    layout = {"ranks": 2, "learner": "deepspeed", "memory": MemoryOptions(30, zero_stage=3)}
    with engines_for(tiny(), tmp_path, **layout) as two, engines_for(tiny(), tmp_path) as one:
        assert_shares_are_equal_and_survive_a_death(two, one, tmp_path)
        assert_states_pass_between(two, one, tiny(), tmp_path)
        ranks = [process_of(tmp_path / f"rank-{rank}.log") for rank in (0, 1)]
        resident = max(rank.memory_info().rss for rank in ranks)
        assert 0.95 * resident < two.peak_memory() < 1.5 * resident
        listening = [c.laddr.ip for rank in ranks for c in rank.net_connections() if c.status == "LISTEN"]
        assert set(listening) <= LOOPBACKS
        os.kill(ranks[1].pid, signal.SIGSEGV)
        with pytest.raises(SgpoError, match=r"(?s)Rank 1 died.*Segmentation fault"):
            two.update(awkward_groups(), 3)
    assert "deprecated" not in (tmp_path / "rank-1.log").read_text()
    wait_until(lambda: not alive(ranks), "both ranks to end", 10)


def assert_shares_are_equal_and_survive_a_death(two, one, logs):
    requests = [Request([1, 2], [seed], tokens) for seed, tokens in enumerate([10, 10, 10, 30, 20, 20])]
    with two.recovery.lock:
        groups = two.queue.submit(requests, Decoding(40, ()))
        shares = [[each.request.expected_tokens for each in own.open.values()] for own in two.queue._replicas]
        process_of(logs / "rank-1.log").kill()
    assert shares == [[30, 10, 10], [20, 20, 10]]
    expected = sample_on(one, requests, Decoding(40, ()))
    assert [future.result().tokens for [future] in groups] == [rollout.tokens for rollout in expected]


def assert_states_pass_between(two, one, model, folder):
    """Both go on from the ranks' first step, and the ranks then sample from their second."""
    two.start_training(OPTIONS, None, 0)
    two.update(awkward_groups(0), 1)
    saved(two, half := folder / "half")
    for engines in (one, two):
        engines.start_training(OPTIONS, (half, half), 1)
        engines.update(awkward_groups(1), 2)
    assert_same_state(saved(two, folder / "two"), expected := saved(one, folder / "one"))
    two.sync(2)
    plain = plain_model(model)
    plain.load_state_dict(expected, strict=False)
    rollouts = sample_on(two, [Request([1, 2], [0]), Request([1, 2], [1])], Decoding(6, ()))
    assert {(rollout.request, *set(rollout.versions)) for rollout in rollouts} == {(0, 2), (1, 2)}
    for rollout in rollouts:
        assert rollout.logprobs == pytest.approx(plain_logprobs(plain, [1, 2], rollout.tokens).tolist(), abs=1e-4)


def test_running_out_of_memory_names_the_settings(tiny, tmp_path, ray):
    with engines_for(tiny(), tmp_path, learner="deepspeed") as rank, pytest.raises(SgpoError, match="max_samples"):
        sample_on(rank, [Request([1], [0])], Decoding(10**12, ()))


def test_a_large_recipe_trains_a_tiny_model_of_its_architecture(recipe, tmp_path, ray):
    large = load_settings("moe-30b")
    halved = [f"resources.{key}=2" for key, degree in large.resources.degrees._asdict().items() if degree > 1]
    own = ["resources.cpu_ranks=2", f"resources.zero_stage={large.resources.zero_stage}", *halved]
    own += [f"model={save_guesser(tmp_path / 'model', architecture='qwen3-moe')}"]
    own += [f"train.objective={large.train.objective}"]
    result = run(recipe, tmp_path / "store", *own, "plan.strategy=grpo", "train.max_steps=3", "data.eval=[]")
    steps = all_steps(result)
    assert halved and steps["trained_tokens"].min() > 0
    assert steps["logprob_gap"].max() < 1e-4, "the sampler has the learner's weights"
