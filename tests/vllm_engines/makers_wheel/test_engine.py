"""vLLM's engine under `VllmSampler`, held to transformers' log-probs. It runs on one rank and on two."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from vllm_engines.in_process import first_ranks, worker_of

from sgpo_core.errors import SgpoError
from sgpo_core.modeling.adapter_files import write_adapter
from sgpo_core.rollout.sampler import Decoding, Request
from sgpo_core.rollout.stop_strings import StopStrings
from support.learners import make_learner
from support.plain import LONG_PROMPT, awkward_groups, logprob_gap, plain_logprobs, plain_model
from support.ranks import sample_on
from support.stops import check_stop_strings
from support.tiny import EOS, save_model

ENDLESS = Decoding(8, (), temperature=0.7)
SLOTS = 8
# Few slots, a prompt that takes several passes, and a cache too small for all the slots' answers.
CRAMPED = {"max_num_seqs": SLOTS, "max_num_batched_tokens": 128, "num_gpu_blocks_override": 32, "max_model_len": 384}


@pytest.fixture(scope="module")
def models(tiny):
    """Two sets of weights. Two ranks share the one key head."""
    return [plain_model(tiny("qwen2", seed)) for seed in (0, 1)]


@pytest.fixture(scope="module")
def _started(start, tiny):
    return start(tiny("qwen2"), **CRAMPED)


@pytest.fixture
def sampler(_started, models):
    _started.load_weights(models[0].named_parameters(), 0)
    return _started


def sample(sampler):
    return sample_on(sampler, [Request(LONG_PROMPT, range(3))], ENDLESS)


def finish(sampler):
    return [rollout for _ in range(1000) if sampler.busy for rollout in sampler.step()]


def gaps(model, rollout):
    return (plain_logprobs(model, LONG_PROMPT, rollout.tokens, 0.7) - torch.tensor(rollout.logprobs)).abs()


def test_a_sample_is_the_same_in_a_crowd_as_alone(sampler, models):
    decoding, before = replace(ENDLESS, max_tokens=40), worker_of(sampler).preemptions
    crowd = sample_on(sampler, [Request(LONG_PROMPT, range(10)), Request(LONG_PROMPT, [9], max_tokens=30)], decoding)
    assert sampler.slots == SLOTS < len(crowd) and worker_of(sampler).preemptions > before
    assert logprob_gap(crowd, models[0]) < 1e-4
    assert [len(rollout.tokens) for rollout in crowd] == [40] * 10 + [30]
    assert len({tuple(rollout.tokens) for rollout in crowd}) == 11 and crowd[10].tokens == crowd[9].tokens[:30]
    [alone] = sample_on(sampler, [Request(LONG_PROMPT, [7])], decoding)
    assert alone.tokens == crowd[7].tokens and alone.work.tokens < 100, "its prompt should come from the cache"
    everyones = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(everyones, crowd)
    assert all(rollouts == crowd for rollouts in everyones)


def test_only_our_stop_ids_end_an_answer(sampler):
    rollouts = sample_on(sampler, [Request([1, 2, 3], range(16))], Decoding(12, (4,)))
    assert {rollout.finished for rollout in rollouts} == {True, False}
    assert any(EOS in rollout.tokens[:-1] for rollout in rollouts)
    for rollout in rollouts:
        assert 4 not in rollout.tokens[:-1] and rollout.finished == (rollout.tokens[-1] == 4)
        assert len(rollout.logprobs) == len(rollout.versions) == len(rollout.tokens)


def test_stop_strings_end_an_answer_where_they_do_on_the_torch_sampler(sampler, tiny):
    check_stop_strings(partial(sample_on, sampler), tiny("qwen2"))


def test_an_aborted_request_gives_nothing_and_the_others_go_on(sampler, models):
    sampler.add({number: Request(LONG_PROMPT, range(2)) for number in (0, 1)}, ENDLESS)
    assert not [rollout for _ in range(6) for rollout in sampler.step()]
    sampler.abort([0])
    rollouts = finish(sampler)
    assert [rollout.request for rollout in rollouts] == [1, 1] and logprob_gap(rollouts, models[0]) < 1e-4
    assert not sampler._engine.has_unfinished_requests()


def test_a_sync_replaces_the_weights_and_the_cached_prompts(sampler, models):
    assert logprob_gap(sample(sampler), models[1]) > 0.05
    sampler.load_weights(models[1].named_parameters(), 5)
    assert logprob_gap(fresh := sample(sampler), models[1]) < 1e-4
    assert {version for rollout in fresh for version in rollout.versions} == {5}


def test_a_sync_that_one_rank_misses_fails_on_all(sampler, models, monkeypatch):
    if torch.distributed.get_rank() == torch.distributed.get_world_size() - 1:
        monkeypatch.setattr(worker_of(sampler), "reload_weights", lambda weights_iterator: list(weights_iterator))
    with pytest.raises(SgpoError, match="The weight sync failed"):
        sampler.load_weights(models[1].named_parameters(), 1)


def test_a_sleep_discards_everything_and_a_sync_wakes_it(sampler, models):
    sample(sampler)
    sampler.add({0: Request(LONG_PROMPT, range(2))}, ENDLESS)
    sampler.step()
    sampler.abort([0])
    assert sampler._launched(), "a pass should be in flight"
    sampler.sleep()
    assert worker_of(sampler).sleep_level == 2
    with pytest.raises(SgpoError, match="asleep"):
        sample(sampler)

    def weights():
        assert worker_of(sampler).asleep == {"kv_cache"}, "the sync needs the cache's memory"
        yield from models[1].named_parameters()

    sampler.load_weights(weights(), 1)
    assert logprob_gap(fresh := sample(sampler), models[1]) < 1e-4
    assert {version for rollout in fresh for version in rollout.versions} == {1}


@pytest.mark.parametrize("watched", [False, True])
def test_each_token_names_the_weights_that_drew_it_even_in_a_pass_launched_ahead(sampler, models, tiny, watched):
    stops = StopStrings(("never",), str(tiny("qwen2"))) if watched else None
    sampler.add({0: Request(LONG_PROMPT, range(3))}, replace(ENDLESS, max_tokens=16, stop_strings=stops))
    for _ in range(8):
        sampler.step()
    assert sampler._launched(), "a pass should be in flight"
    sampler.load_weights(models[1].named_parameters(), 1)
    sampler.add({1: Request(LONG_PROMPT, [0])}, ENDLESS)
    *older, newer = sorted(finish(sampler), key=lambda rollout: rollout.request)
    assert len(older) == 3 and set(newer.versions) == {1}
    assert gaps(models[1], newer).max() < 1e-4, "a new prompt must miss the keys that the running answers hold"
    for rollout in older:
        old = rollout.versions.count(0)
        assert 0 < old < 16 and list(rollout.versions) == [0] * old + [1] * (16 - old)
        assert gaps(models[0], rollout)[:old].max() < 1e-4 < 1e-3 < gaps(models[0], rollout)[old]


def test_each_adapter_replaces_the_last_and_the_base_outlives_a_sleep(start, tmp_path):
    """This model's head is its embeddings, and two ranks have a key head each."""
    folder = first_ranks(save_model(tmp_path / "model", "llama", num_key_value_heads=2))
    sampler, base, trained = start(folder, lora_rank=3), plain_model(folder), plain_model(folder)
    learner = make_learner(folder, lr=1e-2, lora_rank=3)
    sampler.rehearse_sync()
    for step in (1, 2):
        learner.update(awkward_groups(), step)
        trained.load_state_dict(dict(learner.weights()), strict=False)
        assert logprob_gap(sample(sampler), trained) > 0.05
        sampler.sleep()
        (adapter := tmp_path / f"adapter-{step}").mkdir()
        write_adapter(adapter, learner.adapters(), learner.options.lora_alpha)
        sampler.load_adapter(adapter, step)
        assert logprob_gap(fresh := sample(sampler), trained) < 1e-4
        assert {version for rollout in fresh for version in rollout.versions} == {step}
    sampler.load_adapter(None, 0)
    assert logprob_gap(sample(sampler), base) < 1e-4
