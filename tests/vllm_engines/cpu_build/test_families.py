import pytest
import torch
from vllm_engines.in_process import start_sampler

from sgpo_core.errors import SgpoError
from sgpo_core.modeling.model import ModelSpec
from sgpo_core.modeling.tensor_files import write_model
from sgpo_core.rollout.sampler import Decoding, Request
from sgpo_core.stages.model_source import find_model
from support.learners import make_learner
from support.plain import LONG_PROMPT, awkward_groups, logprob_gap, plain_model
from support.ranks import sample_on
from support.tiny import EOS

NEWER_KERNELS = pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="vLLM needs a newer processor")
DENSE = ["llama", "qwen2", "qwen3", "olmo3", "smollm3", "phi3", "gemma3", "gemma3-multimodal", "gemma4"]
DENSE += ["gemma4-multimodal"]


def sampler_of(folder, precision):
    spec = ModelSpec(str(folder), precision=precision)
    return start_sampler(spec, kv_cache_memory_bytes=2**26, enable_prefix_caching=False)


def gap(sampler, model):
    return logprob_gap(sample_on(sampler, [Request(LONG_PROMPT, range(2))], Decoding(4, (), temperature=0.7)), model)


@pytest.mark.parametrize(
    ("name", "precision", "tolerance"),
    [
        *((name, "float32", 1e-4) for name in DENSE),
        *(pytest.param(name, "float32", 1e-4, marks=NEWER_KERNELS) for name in ("qwen3-moe", "mixtral", "glm4-moe")),
        # Their kernels take nothing but bfloat16, which has 8 bits of precision.
        *(pytest.param(name, "bfloat16", 0.1, marks=NEWER_KERNELS) for name in ("qwen3.5", "qwen3.5-multimodal")),
    ],
)
def test_it_samples_as_it_was_trained_after_a_sync_and_from_its_export(tiny, tmp_path, name, precision, tolerance):
    learner = make_learner(tiny(name), lr=1e-2)
    learner.update(awkward_groups(), 1)
    write_model(tmp_path, learner.master_weights())
    find_model(str(tiny(name))).describe_into(tmp_path, (EOS,))
    trained, sampler = plain_model(tmp_path), sampler_of(tiny(name), precision)
    sampler.rehearse_sync()
    assert gap(sampler, trained) > 5 * tolerance
    sampler.load_weights(learner.weights(), 1)
    assert gap(sampler, trained) < tolerance
    assert gap(sampler_of(tmp_path, precision), trained) < tolerance


@NEWER_KERNELS
def test_a_model_that_it_cannot_reload_is_refused(tiny):
    """This version never reloads the attention sinks. The one for GPUs does."""
    with pytest.raises(SgpoError, match=r"vLLM cannot take new weights.*The weight sync failed"):
        sampler_of(tiny("gpt-oss"), "bfloat16").rehearse_sync()
