"""Real vLLM on the CPU beside a real learner, as Ray ranks."""

import pytest
import torch

from sgpo_core.rollout.sampler import Decoding, Request
from sgpo_core.training.options import MemoryOptions, UpdateOptions
from support.plain import LONG_PROMPT, awkward_groups, logprob_gap, plain_logprobs, plain_model
from support.ranks import engines_for, sample_on, saved
from support.runs import wait_until
from support.tiny import EOS, save_model

DECODING = Decoding(8, (EOS, 4), temperature=0.7)
LAYOUTS = {
    "shared": ("llama", {"ranks": 2, "learner": "deepspeed", "memory": MemoryOptions(zero_stage=3)}),
    "separate": ("qwen3", {"ranks": 3, "samplers": 2}),
}


@pytest.fixture(scope="module", params=LAYOUTS)
def _started(request, ray, tmp_path_factory):
    """One replica on two ranks, which both hold the one key head."""
    (architecture, layout), scratch = LAYOUTS[request.param], tmp_path_factory.mktemp(request.param)
    folder = save_model(scratch / "model", architecture, intermediate_size=128)
    with engines_for(folder, scratch, 3, sampler="vllm", tensor_parallel=2, **layout) as engines:
        engines.rehearse_sync()
        yield engines, folder


@pytest.fixture
def group(_started):
    engines, folder = _started
    engines.use_weights(str(folder))
    return engines, folder


def sample(engines):
    return sample_on(engines, [Request(LONG_PROMPT, range(3))], DECODING)


def test_only_equal_seeds_give_equal_samples_and_only_our_ids_stop_them(group):
    (engines, folder), requests = group, [Request(LONG_PROMPT, range(4)), Request(LONG_PROMPT, range(3, 6))]
    rollouts = sample_on(engines, requests, DECODING)
    assert [rollout.index for rollout in rollouts] == [0, 1, 2, 3, 0, 1, 2]
    assert logprob_gap(rollouts, plain_model(folder)) < 1e-4
    assert rollouts[3].tokens == rollouts[4].tokens
    assert len({tuple(rollout.tokens) for rollout in sample_on(engines, requests, Decoding(24, ()))}) == 6
    assert all(rollout.finished == (rollout.tokens[-1] in (EOS, 4)) for rollout in rollouts)
    assert not any({EOS, 4} & set(rollout.tokens[:-1]) for rollout in rollouts)


def test_a_temperature_of_zero_gives_the_likeliest_tokens(group):
    engines, folder = group
    [rollout] = sample_on(engines, [Request(LONG_PROMPT, [0])], Decoding(8, (), temperature=0))
    logits = plain_model(folder)(torch.tensor([[*LONG_PROMPT, *rollout.tokens]])).logits[0]
    assert logits[len(LONG_PROMPT) - 1 : -1].argmax(-1).tolist() == rollout.tokens


@pytest.mark.parametrize("lora_rank", [None, 3])
def test_log_probs_agree_after_a_sync_and_not_without_one(group, tmp_path, lora_rank):
    engines, folder = group
    model = plain_model(folder)
    engines.start_training(UpdateOptions(lr=1e-2, max_tokens=8, lora_rank=lora_rank), None, 0)
    assert logprob_gap(sample(engines), model) < 1e-4
    for step in (1, 2):
        engines.update(awkward_groups(), step)
        model.load_state_dict(saved(engines, state := tmp_path / f"state-{step}"), strict=False)
        assert logprob_gap(stale := sample(engines), model) > 0.05
        assert all(rollout.work.tokens < 100 for rollout in stale), "the prompt should come from the cache"
        engines.sync(step)
        assert logprob_gap(fresh := sample(engines), model) < 1e-4
        assert {version for rollout in fresh for version in rollout.versions} == {step}

    engines.use_weights(str(folder))
    assert logprob_gap(sample(engines), plain_model(folder)) < 1e-4
    if lora_rank:
        engines.use_weights(str(folder), str(state / "adapter"))
        assert logprob_gap(sample(engines), model) < 1e-4


@pytest.mark.parametrize("lora_rank", [None, 3])
def test_unfinished_answers_go_on_under_new_weights_and_each_token_names_its_own(group, tmp_path, lora_rank):
    (engines, folder), length = group, 100
    engines.start_training(UpdateOptions(lr=1e-2, max_tokens=8, lora_rank=lora_rank), None, 0)
    engines.update(awkward_groups(), 1)
    base, trained = plain_model(folder), plain_model(folder)
    trained.load_state_dict(saved(engines, tmp_path / "state"), strict=False)
    before = engines.queue.usage.passes
    [futures] = engines.queue.submit([Request(LONG_PROMPT, range(3))], Decoding(length, (), temperature=0.7))
    wait_until(lambda: engines.queue.usage.passes > before, "the first pass", pause=0.001)
    engines.sync(1)
    assert logprob_gap(sample(engines), trained) < 1e-4, "a new prompt must miss the keys that the running answers hold"
    for rollout in (future.result() for future in futures):
        old = rollout.versions.count(0)
        assert 0 < old < length and list(rollout.versions) == [0] * old + [1] * (length - old)
        gaps = (plain_logprobs(base, LONG_PROMPT, rollout.tokens, 0.7) - torch.tensor(rollout.logprobs)).abs()
        assert gaps[:old].max() < 1e-4 < 1e-3 < gaps[old]
