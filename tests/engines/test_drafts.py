"""Drafts save passes, and change nothing else."""

from dataclasses import replace
from functools import partial
from itertools import product
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sgpo_core.config.defaults import CPU_FULL_BATCH
from sgpo_core.cost.work import Work
from sgpo_core.estimate.drafting import DraftGains
from sgpo_core.modeling.model import ModelSpec, load_model
from sgpo_core.rl import earlier_answers
from sgpo_core.rl.earlier_answers import EarlierAnswers
from sgpo_core.rollout import batch, draft_trial, shared_prompts
from sgpo_core.rollout.drafts import draft, passes_to_draw, spelled, unspelled
from sgpo_core.rollout.sampler import Decoding, Request
from sgpo_core.rollout.stop_strings import StopStrings
from sgpo_core.rollout.torch_sampler import TorchSampler
from support.ranks import sample_on
from support.stops import check_stop_strings
from support.tiny import EOS

REQUESTS = [
    Request([1, 2, 3, 4, 5, 6, 7], range(4)),
    Request([1, 2, 3], range(10, 12)),
    Request([8], [30], max_tokens=9),
]
ANSWERS = st.lists(st.integers(0, 3), min_size=1, max_size=30)


def sampler_of(folder, draft_tokens=5, slots=256, device="cpu"):
    return TorchSampler(load_model(ModelSpec(str(folder), device)), slots, draft_tokens)


def in_order(rollouts):
    return sorted(rollouts, key=lambda own: (own.request, own.index))


def knowing(requests, rollouts):
    """Each request with the answers that it is about to draw, but for its first."""
    earlier = ("".join(spelled(own.tokens) for own in rollouts if own.request == n and own.index) for n in range(99))
    return [replace(request, earlier=own) for request, own in zip(requests, earlier, strict=False)]


def assert_alike(drafted, plain):
    assert any(own.drafted.accepted for own in drafted) and any(own.drafted.rejected.tokens for own in drafted)
    for own, other in zip(in_order(drafted), in_order(plain), strict=True):
        assert (own.tokens, own.finished, own.versions) == (other.tokens, other.finished, other.versions)
        assert own.logprobs == pytest.approx(other.logprobs, abs=5e-5)


def check_the_same_draws(folder, decoding, device="cpu"):
    samplers = [sampler_of(folder, most, device=device) for most in (0, 5)]
    plain = sample_on(samplers[0], REQUESTS, decoding)
    assert_alike(drafted := sample_on(samplers[1], knowing(REQUESTS, plain), decoding), plain)
    assert sum((own.work for own in drafted), Work()) == sum((own.work for own in plain), Work())
    assert samplers[1].passes < samplers[0].passes


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen2-window", "gemma3", "qwen3-moe"])
@pytest.mark.parametrize(("top_p", "shares_prompts"), list(product([1.0, 0.7], [False, True])))
def test_a_seed_draws_the_same_with_drafts(tiny, monkeypatch, architecture, top_p, shares_prompts):
    if shares_prompts:
        monkeypatch.setattr(shared_prompts, "_LEAST_TOKEN_BYTES", 0)
    check_the_same_draws(tiny(architecture), Decoding(40, (), 0.3, top_p))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_on_cuda(tiny):
    check_the_same_draws(tiny("qwen2-window"), Decoding(40, (), 0.3), "cuda")


def test_an_answer_ends_within_a_draft_that_goes_on(tiny):
    decoding = Decoding(40, (), 0.7)
    endless = sample_on(sampler_of(tiny(), 0), REQUESTS, decoding)
    for stops in ({"stop_ids": (EOS, 4)}, {"stop_strings": StopStrings(("4", "2 ", "9"), str(tiny()))}):
        plain = sample_on(sampler_of(tiny(), 0), REQUESTS, own := replace(decoding, **stops))
        assert any(rollout.finished and len(rollout.tokens) > 3 for rollout in plain)
        assert_alike(sample_on(sampler_of(tiny()), knowing(REQUESTS, endless), own), plain)
    check_stop_strings(partial(sample_on, sampler_of(tiny("qwen2"))), tiny("qwen2"))


def test_requests_join_and_weights_change_between_passes_with_drafts(tiny):
    decoding = Decoding(30, (), 0.3)
    plain, sampler, drafted = sample_on(sampler_of(tiny(), 0), REQUESTS, decoding), sampler_of(tiny(), slots=5), []
    weights = dict(load_model(ModelSpec(str(tiny()))).named_parameters())
    for number, request in enumerate(knowing(REQUESTS, plain)):
        sampler.add({number: request}, decoding)
        drafted += sampler.step() + sampler.step()
        sampler.load_weights(weights.items(), number + 1)
    while sampler.busy:
        drafted += sampler.step()
    first = in_order(drafted)[1]
    assert list(first.versions) == sorted(first.versions) and set(first.versions) == {0, 1, 2, 3}
    assert_alike([replace(own, versions=[0] * len(own.versions)) for own in drafted], plain)


def test_every_token_that_is_fed_is_counted(tiny):
    with patch.object(batch, "run_layers", wraps=batch.run_layers) as passes:
        rollouts = sample_on(sampler := sampler_of(tiny()), REQUESTS, Decoding(40, (), 0.3))
    fed = sum(len(call.args[1]) for call in passes.call_args_list)
    assert fed == sum(own.work.tokens + own.drafted.rejected.tokens for own in rollouts) > 0
    assert max(len(own.tokens) - own.drafted.accepted for own in rollouts) == sampler.passes < 40


def test_drafts_grow_as_the_batch_empties_and_a_full_one_has_none(tiny):
    def accepted(rows):
        requests, decoding = [Request([1, n % 10, n // 10], [n]) for n in range(rows)], Decoding(24, ())
        plain = in_order(sample_on(sampler_of(tiny(), 0), requests, decoding))
        known = [replace(own, earlier=spelled(answer.tokens)) for own, answer in zip(requests, plain, strict=True)]
        return in_order(sample_on(sampler_of(tiny()), known, decoding))[0].drafted.accepted

    assert accepted(1) > accepted(CPU_FULL_BATCH * 2 // 3) > accepted(CPU_FULL_BATCH) == 0


def test_a_sample_drafts_from_a_sibling_that_has_ended(tiny):
    first, second = sample_on(sampler_of(tiny(), slots=1), [Request([1], [7, 7])], Decoding(24, ()))
    assert first.tokens == second.tokens and first.drafted.accepted < 8 < 16 < second.drafted.accepted


def test_the_longest_match_decides_and_then_the_vote():
    corpus = "".join(map(spelled, ([9, 1, 2, 3, 4], [2, 5, 6], [2, 5, 7], [8, 2, 5, 7])))
    assert draft(spelled([0, 1, 2]), corpus, 5) == [3, 4]
    assert draft(spelled([0, 2]), corpus, 5) == [5, 7]
    assert draft(spelled([0, 2]), corpus, 1) == draft(spelled([0, 2]), corpus, 5, least_chance=0.4) == [5]
    assert draft(spelled([0]), corpus, 5) == []


@settings(deadline=None, derandomize=True)
@given(ANSWERS, ANSWERS, st.integers(0, 6))
def test_a_replay_counts_the_passes_that_drafts_take(answer, earlier, most):
    corpus, drawn, passes = spelled(earlier), 1, 1
    while drawn < len(answer):
        for _ in range(min(most, len(answer) - drawn - 1)):
            so_far = spelled(answer[:drawn])
            if draft(so_far, corpus + so_far, 1) != [answer[drawn]]:
                break
            drawn += 1
        drawn, passes = drawn + 1, passes + 1
    assert passes_to_draw(spelled(answer), corpus, [most]) == [passes]


def test_the_estimates_gains_are_those_of_the_slowest_answers():
    quick, slow = spelled(range(13)), spelled([*range(7), *range(20, 26)])
    gains = DraftGains.replayed([(quick, quick)] * 3 + [(slow, quick)])
    assert set(gains.alone) == {1} and gains.known[:3] == (1, 13 / 10, 13 / 9) and gains.known[6] == 13 / 7
    assert gains.among(0.5)[6] == pytest.approx(13 / 10)


@given(st.lists(st.lists(st.integers(0, 2**19), min_size=1), max_size=4))
def test_any_vocabulary_is_spelled_as_text_that_can_be_stored(answers):
    assert unspelled("".join(map(spelled, answers)).encode().decode()) == answers


def test_each_problem_keeps_its_newest_answers_within_its_share(monkeypatch):
    monkeypatch.setattr(earlier_answers, "_MOST_TOKENS", 100)
    answers = EarlierAnswers.shared_by(2)
    for number in range(20):
        answers.add("short", [number])
        answers.add("long", [number] * 30)
    assert unspelled(answers.of("short")) == [[number] for number in range(12, 20)]
    assert unspelled(answers.of("long")) == [[18] * 19, [19] * 30] and answers.of("new") == ""


def test_the_trial_finds_drafts_that_are_slow_useless_or_wrong(tiny, monkeypatch):
    sampler = sampler_of(tiny())
    with patch.object(draft_trial, "_LEAST_GAIN", 0):
        assert "times as long" in draft_trial.fault_of_drafts(sampler)
    monkeypatch.setattr(draft_trial, "_LEAST_GAIN", float("inf"))
    assert draft_trial.fault_of_drafts(sampler) is None
    with patch.object(batch, "draft", lambda *_: []):
        assert draft_trial.fault_of_drafts(sampler) == "no draft was accepted"
    step = sampler.step
    for spoil in (lambda own: [0.0] * len(own), lambda own: own[-1:] + own[:-1], lambda own: [torch.nan] * len(own)):

        def spoiling(spoil=spoil):
            return [replace(own, logprobs=spoil(own.logprobs)) if len(own.tokens) > 1 else own for own in step()]

        with patch.object(sampler, "step", spoiling):
            assert "changed the log-probs" in draft_trial.fault_of_drafts(sampler)
