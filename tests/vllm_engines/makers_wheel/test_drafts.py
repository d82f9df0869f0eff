"""Drafts in vLLM's engine.

This worker accepts a draft where its own draw agrees, so the tests can foresee an answer. On a GPU, vLLM's rejection
sampler keeps the distribution but gives a seed other tokens.
"""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from vllm_engines.in_process import worker_of

from sgpo_core.rollout import draft_trial
from sgpo_core.rollout.drafts import spelled
from sgpo_core.rollout.sampler import Decoding, Request
from sgpo_core.rollout.stop_strings import StopStrings
from support.plain import plain_logprobs, plain_model
from support.ranks import sample_on
from support.tiny import tokenizer

DECODING, PROMPT = Decoding(24, ()), [1, 2, 3]


@pytest.fixture(scope="module")
def models(tiny):
    return [plain_model(tiny("qwen2", seed)) for seed in (0, 1)]


@pytest.fixture(scope="module")
def _started(start, tiny):
    from sgpo_core.rollout import vllm_drafts

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vllm_drafts, "GPU_FULL_BATCH", 16)
        return start(tiny("qwen2"), draft_tokens=5, max_num_seqs=16, max_model_len=64)


@pytest.fixture
def sampler(_started, models):
    _started.load_weights(models[0].named_parameters(), 0)
    return _started


def foreseen(model, seed):
    """A request with the answer that it will draw, which vLLM has never seen, and that answer."""
    from vllm_engines.makers_wheel.worker import Sequence

    own = Sequence(list(PROMPT), [], SimpleNamespace(seed=seed, temperature=1), None, 0)
    with torch.no_grad():
        for _ in range(DECODING.max_tokens):
            own.go_on(model(torch.tensor([own.tokens])).logits[0, -1:])
    answer = own.tokens[len(PROMPT) :]
    return Request(PROMPT, [seed], earlier=spelled([7, 7]) + spelled(answer)), answer


def gaps(model, rollout):
    return (plain_logprobs(model, PROMPT, rollout.tokens) - torch.tensor(rollout.logprobs)).abs()


def test_earlier_answers_save_passes_and_keep_the_log_probs(sampler, models):
    (request, answer), passes, fed = foreseen(models[0], 1), sampler.passes, worker_of(sampler).fed
    [known] = sample_on(sampler, [request], DECODING)
    assert known.tokens == answer and gaps(models[0], known).max() < 1e-4
    assert known.drafted.accepted >= 16 and sampler.passes - passes < 12
    # Those of a pass that was launched ahead of the answer's end are beyond vLLM's count.
    assert 0 <= worker_of(sampler).fed - fed - known.work.tokens - known.drafted.rejected.tokens <= 11
    [unknown] = sample_on(sampler, [Request(PROMPT, [2])], DECODING)
    assert unknown.drafted.accepted < 8 < 40 < unknown.drafted.rejected.tokens
    assert gaps(models[0], unknown).max() < 1e-4


def test_the_same_earlier_answers_enter_the_corpus_once(sampler):
    speculator, request = worker_of(sampler).drafter._speculator, Request(PROMPT, [0], earlier=spelled([5, 6]) * 3)
    sample_on(sampler, [request], Decoding(1, ()))
    before = speculator.num_docs
    sample_on(sampler, [request], Decoding(1, ()))
    assert speculator.num_docs - before == 1, "the request that it finished"


def test_a_problems_answers_are_not_crowded_out_by_those_of_others(sampler, models):
    request, answer = foreseen(models[0], 6)
    decoy = [token for first in range(12) for token in (*answer[first : first + 4], 15)]
    other = Request(PROMPT, [0], max_tokens=1, earlier=spelled(decoy) * 8)
    [rollout, _] = sample_on(sampler, [request, other], DECODING)
    assert rollout.tokens == answer and rollout.drafted.accepted >= 16


def test_a_full_batch_has_no_drafts(sampler):
    rollouts = sample_on(sampler, [Request(PROMPT, range(9))], Decoding(4, ()))
    assert {(own.drafted.accepted, own.drafted.rejected.tokens) for own in rollouts} == {(0, 0)}


def test_a_stop_string_ends_an_answer_within_a_draft(sampler, models, tiny):
    request, answer = foreseen(models[0], 3)
    stops = StopStrings((tokenizer().decode(answer[12:15]),), str(tiny("qwen2")))
    [rollout] = sample_on(sampler, [request], replace(DECODING, stop_strings=stops))
    assert rollout.finished and rollout.tokens == answer[:15] and list(rollout.versions) == [0] * 15
    assert gaps(models[0], rollout).max() < 1e-4 and 6 < rollout.drafted.accepted < 14


def test_each_token_names_the_weights_that_checked_it(sampler, models):
    sampler.add({0: foreseen(models[0], 4)[0]}, DECODING)
    assert not [rollout for _ in range(4) for rollout in sampler.step()] and sampler._launched()
    sampler.load_weights(models[1].named_parameters(), 1)
    [rollout] = [rollout for _ in range(30) if sampler.busy for rollout in sampler.step()]
    old = rollout.versions.count(0)
    assert 4 < old < 24 and list(rollout.versions) == [0] * old + [1] * (24 - old)
    assert gaps(models[0], rollout)[:old].max() < 1e-4 < 1e-3 < gaps(models[0], rollout)[old]


def test_drafts_keep_no_weights_through_a_sleep_and_go_on_after_it(sampler, models):
    sampler.sleep()
    assert worker_of(sampler).sleep_level == 2
    sampler.load_weights(models[1].named_parameters(), 1)
    [rollout] = sample_on(sampler, [foreseen(models[1], 5)[0]], DECODING)
    assert rollout.drafted.accepted > 12 and gaps(models[1], rollout).max() < 1e-4 and set(rollout.versions) == {1}


def test_the_trial_gets_as_far_as_its_timing(sampler, monkeypatch):
    for name, value in {"_ANSWERS": 1, "_ANSWER_TOKENS": 12, "_LEAST_GAIN": 0}.items():
        monkeypatch.setattr(draft_trial, name, value)
    assert "times as long" in draft_trial.fault_of_drafts(sampler)
