"""Real DeepSpeed ranks, on the CPU."""

import os
import signal
from dataclasses import replace

import pytest
import torch

from sgpo_core.errors import SgpoError
from sgpo_core.rollout.sampler import Decoding, Request
from sgpo_core.training.options import MemoryOptions, UpdateOptions
from support.network import LOOPBACKS
from support.plain import awkward_groups, group, plain_logprobs, plain_model
from support.ranks import assert_same_state, engines_for, process_of, run_ranks, sample_on, saved
from support.runs import alive, wait_until

OPTIONS = UpdateOptions(lr=1e-4, max_tokens=32, weight_decay=0.1, max_grad_norm=0.5, temperature=0.9)
NO_SIGNAL = [group([1], [[2], [3]], [0, 0])]
# The second step's rollouts share all their inputs, so one rank gets nothing.
STEPS = [awkward_groups(0), [group([1, 2, 3], [[4], [5]], [1, 0])], NO_SIGNAL, awkward_groups(1)]


def train(engines, options, steps, state=None, first=1):
    engines.start_training(options, state and (state, state), first - 1)
    return [engines.update(groups, number).metrics for number, groups in enumerate(steps, first)]


@pytest.mark.parametrize(("stage", "offload"), [(1, False), (2, True), (3, False)])
def test_two_ranks_give_the_one_process_update(tiny, tmp_path, ray, stage, offload):
    memory = MemoryOptions(
        30, activation_checkpointing=stage == 3, zero_stage=stage, offload=offload, compile=stage == 3
    )
    variants = {
        "full": OPTIONS,
        "lora": replace(OPTIONS, lora_rank=2, objective="m2po", mini_batches=2),
        "ppo": replace(OPTIONS, objective="ppo", kl=0.1, updates_per_batch=2),
    }
    with (
        engines_for(tiny(), tmp_path, ranks=2, learner="deepspeed", memory=memory) as two,
        engines_for(tiny(), tmp_path) as one,
    ):
        for name, options in variants.items():
            expected_metrics = train(one, options, STEPS)
            expected = saved(one, tmp_path / f"{name}-one")
            metrics = train(two, options, STEPS[:2])
            halfway = saved(two, half := tmp_path / f"{name}-half")
            metrics.append(two.update(NO_SIGNAL, 3).metrics)
            if name != "ppo":
                torch.testing.assert_close(saved(two, tmp_path / f"{name}-idle"), halfway, atol=0, rtol=0)
            metrics.append(two.update(STEPS[3], 4).metrics)
            assert_same_state(saved(two, tmp_path / f"{name}-two"), expected)
            assert metrics == [pytest.approx(row, rel=1e-3, abs=1e-5) for row in expected_metrics]

            for label, resumed in {"onto-one": one, "onto-two": two}.items():
                train(resumed, options, STEPS[2:], half, first=3)
                assert_same_state(saved(resumed, tmp_path / f"{name}-{label}"), expected)

            two.sync(4)
            plain = plain_model(tiny())
            plain.load_state_dict(expected, strict=False)
            rollouts = sample_on(two, [Request([1, 2], [0]), Request([1, 2], [1])], Decoding(6, ()))
            assert {(rollout.request, *set(rollout.versions)) for rollout in rollouts} == {(0, 4), (1, 4)}
            for rollout in rollouts:
                assert rollout.logprobs == pytest.approx(
                    plain_logprobs(plain, [1, 2], rollout.tokens).tolist(), abs=1e-4
                )


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_bfloat16_ranks_keep_float32_master_weights(tiny, tmp_path, ray, stage):
    layout = {
        "ranks": 2,
        "learner": "deepspeed",
        "precision": "bfloat16",
        "memory": MemoryOptions(30, zero_stage=stage),
    }
    options = replace(OPTIONS, lr=1e-6, weight_decay=0)
    with engines_for(tiny(), tmp_path, **layout) as two, engines_for(tiny(), tmp_path) as one:
        [metrics], [exact] = train(two, options, STEPS[:1]), train(one, options, STEPS[:1])
        assert metrics["grad_norm"] == pytest.approx(exact["grad_norm"], rel=0.05)
        first = saved(two, tmp_path / "first")
        assert (first["model.norm.weight"] - 1).abs().mean() == pytest.approx(1e-6, rel=0.1)
        train(two, options, [], tmp_path / "first", first=2)
        torch.testing.assert_close(saved(two, tmp_path / "again"), first, atol=0, rtol=0)
        with pytest.raises(SgpoError, match="not finite"):
            two.update([group([1], [[2], [3]], [1, 0], [[torch.nan], [-1.0]])], 2)


def test_zero_3_releases_parameters_between_uses_and_its_shards_at_the_end(tiny, tmp_path):
    lora, ppo = replace(OPTIONS, lora_rank=2), replace(OPTIONS, objective="ppo", kl=0.1)
    variants = [("llama", OPTIONS), ("llama", lora), ("qwen2", ppo), ("gemma2", OPTIONS)]
    cases = [(str(tiny(architecture)), "float32", options, STEPS) for architecture, options in variants]
    cases = [(*case, True) for case in cases] + [(*case, False) for case in cases[:2]]
    halved = [(str(tiny()), "bfloat16", OPTIONS, STEPS[:1], checkpointing) for checkpointing in (True, False)]
    results = run_ranks("engines/zero3_rank.py", 2, cases + halved, tmp_path)
    assert [(result["whole"], result["kept"], result["shards_alive"]) for result in results] == [([], 0, 0)] * 8
    for number, (folder, _, options, steps, _) in enumerate(cases):
        with engines_for(folder, tmp_path) as one:
            train(one, options, steps)
            assert_same_state(results[number]["state"], saved(one, tmp_path / f"one-{number}"))


def test_a_dead_rank_fails_the_call_with_its_own_error_and_leaves_no_process(tiny, tmp_path, ray):
    with engines_for(tiny(), tmp_path, ranks=2, learner="deepspeed") as two:
        two.start_training(OPTIONS, None, 0)
        ranks = [process_of(tmp_path / f"rank-{rank}.log") for rank in (0, 1)]
        listening = [c.laddr.ip for rank in ranks for c in rank.net_connections() if c.status == "LISTEN"]
        assert set(listening) <= LOOPBACKS
        os.kill(ranks[1].pid, signal.SIGSEGV)
        with pytest.raises(SgpoError, match=r"(?s)Rank 1 died.*Segmentation fault"):
            two.update(awkward_groups(), 1)
    assert "deprecated" not in (tmp_path / "rank-1.log").read_text()
    wait_until(lambda: not alive(ranks), "both ranks to end", 10)


def test_running_out_of_memory_names_the_settings(tiny, tmp_path, ray):
    with engines_for(tiny(), tmp_path, learner="deepspeed") as rank, pytest.raises(SgpoError, match="max_samples"):
        sample_on(rank, [Request([1], [0])], Decoding(10**12, ()))
