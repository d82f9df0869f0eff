"""Models that cannot be packed."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from sgpo_core.modeling.head import LogitRule, logit_rule
from sgpo_core.training import logprobs
from sgpo_core.training.options import MemoryOptions
from sgpo_core.training.packing import FILLER, Example, micro_batches
from support.learners import assert_gradient, make_learner
from support.plain import awkward_groups, padded_dapo_loss, plain_model

VOCABULARY = 1001
SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": VOCABULARY}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.3}
FAMILIES = {
    "gemma2": ({"final_logit_softcapping": 2.0}, LogitRule(1, 2)),
    "cohere": ({"logit_scale": 0.5}, LogitRule(0.5)),
    "granite": ({"logits_scaling": 4.0}, LogitRule(0.25)),
    "phi": ({}, LogitRule()),  # Its head has a bias.
}


def save(folder, family):
    torch.manual_seed(0)
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPE, **ids, **FAMILIES[family][0]))
    if model.lm_head.bias is not None:
        torch.nn.init.normal_(model.lm_head.bias)
    model.save_pretrained(folder)
    return model.eval()


class LogitSizes(TorchDispatchMode):
    """The most rows of logits that any operation gave."""

    rows = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.shape[-1:] == (VOCABULARY,) and result.is_contiguous():
            self.rows = max(self.rows, result.numel() // VOCABULARY)
        return result


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_come_in_chunks_and_give_the_models_own_gradient(tmp_path, monkeypatch, family):
    assert logit_rule(save(tmp_path, family)) == FAMILIES[family][1]
    monkeypatch.setattr(logprobs, "CHUNK_LOGITS", 7 * VOCABULARY)
    learner, plain = make_learner(tmp_path, temperature=0.8), plain_model(tmp_path)
    with LogitSizes() as sizes:
        learner.update(awkward_groups(), 1)
    assert sizes.rows == 7
    assert_gradient(learner, plain, padded_dapo_loss(plain, awkward_groups(), 0.8))


@pytest.mark.parametrize("change", ["after the head", "before the head"])
def test_a_model_that_no_rule_fits_keeps_its_own_logits(tmp_path, monkeypatch, change):
    family = type(save(tmp_path, "granite"))
    own = family.forward

    def forward(self, *arguments, **options):
        with self.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0] * (1 + (change == "before the head"))):
            output = own(self, *arguments, **options)
        output.logits = output.logits.clamp(max=0.1) if change == "after the head" else output.logits
        return output

    monkeypatch.setattr(family, "forward", forward)
    learner, plain = make_learner(tmp_path), plain_model(tmp_path)
    assert logit_rule(plain) is None
    learner.update(awkward_groups(), 1)
    assert_gradient(learner, plain, padded_dapo_loss(plain, awkward_groups()))


def test_a_forward_pass_stays_within_the_budget_with_its_padding(tiny):
    learner, sizes = make_learner(tiny("gemma2"), MemoryOptions(40)), []
    embedding = learner._policy.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel()))
    learner.update(awkward_groups(), 1)
    assert 30 < max(sizes) <= 40


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=20), st.integers(1, 60), st.integers(1, 4))
def test_padded_micro_batches_hold_each_example_once_within_the_budget(lengths, budget, ranks):
    examples = [Example([0], [0] * length, [], number, 1, 1) for number, length in enumerate(lengths)]
    batches = micro_batches(examples, budget, ranks, padded=True)
    assert len(batches) % ranks == 0
    assert sorted(e.reward for batch in batches for e in batch if e is not FILLER) == list(range(len(lengths)))
    assert all(len(batch) * max(len(e.inputs) for e in batch) <= budget or len(batch) == 1 for batch in batches)
