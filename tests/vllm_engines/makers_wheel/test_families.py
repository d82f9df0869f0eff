"""Each family's model, as this version builds it."""

import pytest
import torch

from sgpo_core.modeling.model import ModelSpec, load_model, text_parameters
from sgpo_core.rollout.sampler import Decoding, Request
from support.plain import LONG_PROMPT, logprob_gap, plain_model
from support.ranks import sample_on
from support.tiny import ARCHITECTURES

FAMILIES = [name for name in ARCHITECTURES if name not in ("gpt2", "gemma2", "qwen2-window", "mistral-window")]
# Experts and linear attention need kernels that the worker does not make up.
UNSAMPLED = ("qwen3-moe", "mixtral", "glm4-moe", "gpt-oss", "qwen3.5", "qwen3.5-multimodal")


def hooks_run(model):
    """ZeRO-3 gathers weights in forward hooks."""
    calls = []
    model.base_model.set_attn_implementation("eager")
    model.base_model.register_forward_pre_hook(lambda *_: calls.append(1))
    model.base_model(torch.tensor([[1, 2]]))
    return bool(calls)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_sync_brings_back_all_that_a_sleep_discarded(start, tiny, name, caplog):
    sampler = start(tiny(name), "bfloat16" if name in UNSAMPLED else "float32")
    caplog.clear()
    sampler.sleep()
    sampler.load_weights(text_parameters(learners := load_model(ModelSpec(str(tiny(name))))), 1)
    sampler.rehearse_sync()
    assert [record.message for record in caplog.records if record.levelname != "INFO"] == []
    assert hooks_run(learners)
    if name not in UNSAMPLED:
        rollouts = sample_on(sampler, [Request(LONG_PROMPT, range(2))], Decoding(4, (), temperature=0.7))
        assert logprob_gap(rollouts, plain_model(tiny(name))) < 1e-4
