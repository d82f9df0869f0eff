from collections import Counter
from itertools import product
from math import exp, sqrt
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import DynamicCache

from sgpo_core.config.architectures import PACKED
from sgpo_core.errors import SgpoError
from sgpo_core.modeling import cpu
from sgpo_core.modeling.model import ModelSpec, is_packed, load_model
from sgpo_core.rollout import shared_prompts
from sgpo_core.rollout.draw import draw, uniforms
from sgpo_core.rollout.sampler import Decoding, Request, sample_seeds
from sgpo_core.rollout.torch_sampler import TorchSampler
from support.plain import plain_logprobs, plain_model, plain_table
from support.ranks import sample_on
from support.tiny import ARCHITECTURES, EOS, PADDED

REQUESTS = [
    Request([1, 2, 3, 4, 5, 6, 7], range(6)),
    Request([1, 2, 3, 4, 9], range(10, 13)),
    Request([1, 2, 3], range(20, 22)),
    Request([8], range(30, 39)),
    Request([1, 2, 3], range(40, 42)),
]


def sample(folder, requests, decoding, max_samples=256):
    rollouts = sample_on(TorchSampler(load_model(ModelSpec(str(folder))), max_samples), requests, decoding)
    return {(rollout.request, rollout.index): rollout for rollout in rollouts}


def test_every_packed_architecture_is_tested():
    assert set(PACKED) < {model_type for model_type, _ in ARCHITECTURES.values()}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(("max_samples", "shares_prompts"), list(product([5, 256], [False, True])))
def test_draws_what_a_plain_forward_pass_would(tiny, monkeypatch, architecture, max_samples, shares_prompts):
    if shares_prompts:
        monkeypatch.setattr(shared_prompts, "_LEAST_TOKEN_BYTES", 0)
    folder, decoding = tiny(architecture), Decoding(14, (EOS,), temperature=0.7)
    drawn, plain = sample(folder, REQUESTS, decoding, max_samples), plain_model(folder)
    assert is_packed(load_model(ModelSpec(str(folder)))) == (architecture not in PADDED)
    assert len(drawn) == 22
    for (place, index), rollout in drawn.items():
        table = plain_table(plain, REQUESTS[place].prompt, rollout.tokens, 0.7).detach()
        numbers = torch.from_numpy(uniforms(REQUESTS[place].seeds[index], 14))[: len(table), None]
        assert rollout.tokens == (table.exp().cumsum(-1) <= numbers).sum(-1).tolist()
        assert rollout.logprobs == pytest.approx(table[range(len(table)), rollout.tokens].tolist(), abs=2e-5)
        assert rollout.finished == (rollout.tokens[-1] == EOS)
        assert EOS not in rollout.tokens[:-1]
        assert rollout.finished or len(rollout.tokens) == 14


def test_the_cpu_layout_changes_nothing(tiny, monkeypatch):
    monkeypatch.setattr(cpu, "_SMALLEST_REORDERED", 1)
    model = load_model(ModelSpec(str(tiny("qwen2"))))
    for rollout in sample_on(TorchSampler(model), REQUESTS, Decoding(8, (EOS,))):
        expected = plain_logprobs(plain_model(tiny("qwen2")), REQUESTS[rollout.request].prompt, rollout.tokens)
        assert rollout.logprobs == pytest.approx(expected.tolist(), abs=2e-5)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_sample_does_not_depend_on_its_batch(tiny):
    together = sample(tiny(), REQUESTS, Decoding(10, (EOS,)))
    alone = sample(tiny(), [Request([8], [35])], Decoding(10, (EOS,)))
    assert alone[0, 0].tokens == together[3, 5].tokens


def test_requests_join_at_any_time_and_a_free_slot_is_taken_in_the_next_pass(tiny):
    sampler, decoding = TorchSampler(load_model(ModelSpec(str(tiny()))), 4), Decoding(12, (EOS, 4))
    requests, ended, widths = [Request([1, 2, 3] * (1 + n), [n]) for n in range(12)], [], []
    sampler.add(dict(enumerate(requests[:2])), decoding)
    ended += sampler.step()
    # Longer prompts make the cache grow under the running samples.
    sampler.add(dict(enumerate(requests[2:], 2)), decoding)
    while sampler.busy:
        left = len(requests) - len(ended)
        ended += (latest := sampler.step())
        widths.append((sum(len(batch._rows) for batch in sampler._batches.values()) + len(latest), min(4, left)))
    assert all(width == possible for width, possible in widths) and sampler.passes == 1 + len(widths)
    for rollout in ended:
        alone = sample(tiny(), [requests[rollout.request]], decoding)[0, 0]
        assert rollout.tokens == alone.tokens and rollout.logprobs == pytest.approx(alone.logprobs, abs=2e-5)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 6), st.booleans()), min_size=1, max_size=8), st.integers(1, 12)
)
def test_rows_keep_their_own_prompts_as_requests_come_and_go(tiny, arrivals, slots):
    folder, requests, ended = tiny("qwen2-window"), [], []
    sampler, plain = TorchSampler(load_model(ModelSpec(str(folder))), slots), plain_model(folder)
    for number, (length, samples, aborts) in enumerate(arrivals):
        requests.append(Request([number, *range(length)], range(10 * number, 10 * number + samples)))
        with patch.object(shared_prompts, "_LEAST_TOKEN_BYTES", 0):
            sampler.add({number: requests[-1]}, Decoding(7, (EOS, 4)))
        sampler.abort([number - 1] if aborts else [])
        ended += [rollout for _ in range(2) if sampler.busy for rollout in sampler.step()]
    while sampler.busy:
        ended += sampler.step()
    assert sum(rollout.request == number for rollout in ended) == samples
    for rollout in ended:
        expected = plain_logprobs(plain, requests[rollout.request].prompt, rollout.tokens)
        assert rollout.logprobs == pytest.approx(expected.tolist(), abs=2e-5)


def test_the_longest_answers_start_first_where_some_must_wait(tiny):
    sampler = TorchSampler(load_model(ModelSpec(str(tiny()))), 2)
    sampler.add({n: Request([1, n], [0], expected) for n, expected in enumerate([5, 9, 1, 7])}, Decoding(1, ()))
    assert [[rollout.request for rollout in sampler.step()] for _ in range(2)] == [[1, 3], [0, 2]]


def test_an_answer_goes_on_under_new_weights_from_the_keys_and_values_that_it_has(tiny):
    sampler, models = TorchSampler(load_model(ModelSpec(str(tiny())))), [plain_model(tiny(seed=n)) for n in (0, 1)]
    sampler.add({0: Request([1, 2], [0])}, Decoding(7, ()))
    assert not [rollout for _ in range(3) for rollout in sampler.step()]
    sampler.load_weights(models[1].named_parameters(), 1)
    [rollout] = [rollout for _ in range(4) for rollout in sampler.step()]
    assert rollout.versions == [0] * 3 + [1] * 4
    tokens, cache = torch.tensor([[1, 2, *rollout.tokens[:-1]]]), DynamicCache()
    logits = [model(part, past_key_values=cache).logits for model, part in zip(models, tokens.split(4, 1), strict=True)]
    expected = torch.cat(logits, 1)[0, 1:].log_softmax(-1)[range(7), rollout.tokens]
    assert rollout.logprobs == pytest.approx(expected.tolist(), abs=2e-5)


def test_every_stop_id_ends_a_sample(tiny):
    drawn = sample(tiny(), REQUESTS, Decoding(30, (EOS, 4))).values()
    assert {rollout.tokens[-1] for rollout in drawn if rollout.finished} == {EOS, 4}
    assert not any({EOS, 4} & set(rollout.tokens[:-1]) for rollout in drawn)


def test_shared_prefixes_are_computed_once(tiny):
    drawn = sample(tiny(), [Request([1, 2, 3, 4], [7] * 8), Request([1, 2, 3, 5], [7] * 8)], Decoding(6, ()))
    assert sum(rollout.work.tokens for rollout in drawn.values()) == 5 + 2 * 5


@pytest.mark.parametrize("top_p", [1.0, 0.7])
def test_frequencies_follow_the_distribution(tiny, top_p):
    count = 4000
    seeds = sample_seeds(0, "test", 0, "problem", range(count))
    drawn = sample(tiny(), [Request([1, 2], seeds)], Decoding(1, (EOS,), 0.8, top_p)).values()
    probs, order = plain_table(plain_model(tiny()), [1, 2], [0], 0.8)[0].detach().exp().sort(descending=True)
    probs = probs * (probs.cumsum(0) - probs < top_p)
    expected = dict(zip(order.tolist(), (probs / probs.sum()).tolist(), strict=True))
    counts = Counter(rollout.tokens[0] for rollout in drawn)
    for token, p in expected.items():
        assert abs(counts[token] / count - p) <= 4 * sqrt(p * (1 - p) / count)
    assert all(exp(r.logprobs[0]) == pytest.approx(expected[r.tokens[0]], abs=1e-5) for r in drawn)


def test_a_nucleus_wider_than_the_likely_tokens():
    logits = torch.stack([-torch.arange(1000) / 1e4, -torch.arange(1000.0)])
    tokens, _ = draw(logits.clone(), torch.tensor([[1 - 2**-24]] * 2), Decoding(1, (), top_p=0.5))
    assert tokens[:, 0].tolist() == [int((logits[0].softmax(0).cumsum(0) < 0.5).sum()), 0]


def test_draws_across_a_large_vocabulary_invert_the_distribution():
    logits = 3 * torch.randn(5, 5003, generator=torch.Generator().manual_seed(0))
    numbers = torch.from_numpy(uniforms(0, 200)).view(5, 40)
    tokens, logprobs = draw(logits.clone(), numbers, Decoding(1, ()))
    probs = logits.double().softmax(-1)
    upper = probs.cumsum(-1).gather(1, tokens)
    assert ((upper - probs.gather(1, tokens) - 1e-6 <= numbers) & (numbers <= upper + 1e-6)).all()
    torch.testing.assert_close(logprobs, logits.log_softmax(-1).gather(1, tokens))


def test_logits_that_are_not_finite_are_an_error():
    with pytest.raises(SgpoError, match="not finite"):
        draw(torch.tensor([[0.0, torch.nan]]), torch.zeros(1, 1), Decoding(1, ()))


def test_a_sync_that_leaves_out_a_tensor_is_caught(tiny):
    sampler = TorchSampler(load_model(ModelSpec(str(tiny()))))
    weights = list(plain_model(tiny(seed=1)).named_parameters())
    with pytest.raises(SgpoError, match=f"sync failed.*{weights[1][0]}"):
        sampler.load_weights(weights[:1] + weights[2:], 1)
    sampler.load_weights(weights, 2)
    [rollout] = sample_on(sampler, [Request([1], [0])], Decoding(4, ()))
    assert rollout.versions == [2] * 4
    assert rollout.logprobs == pytest.approx(
        plain_logprobs(plain_model(tiny(seed=1)), [1], rollout.tokens).tolist(), abs=1e-5
    )
