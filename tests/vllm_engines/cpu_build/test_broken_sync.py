"""Breaks vLLM's weight sync in several ways, each of which the checksums must catch."""

from unittest.mock import patch

import pytest
from vllm_engines.in_process import start_sampler, worker_of

from sgpo_core.errors import SgpoError
from sgpo_core.modeling.model import ModelSpec, load_model
from sgpo_core.training.lora import write_trial_adapter


@pytest.fixture(scope="module")
def _started(tiny):
    # Later vLLMs choose this backend themselves.
    return start_sampler(ModelSpec(str(tiny())), 2, model_impl="transformers", kv_cache_memory_bytes=2**26)


@pytest.fixture
def sampler(_started, tiny):
    sync(_started, tiny())
    return _started


def sync(sampler, folder):
    sampler.load_weights(load_model(ModelSpec(str(folder))).named_parameters(), 1)


def reloading(sampler, change):
    """Alters the tensors on their way into vLLM."""
    runner = worker_of(sampler).model_runner
    reload = runner.reload_weights
    return patch.object(runner, "reload_weights", lambda weights_iterator, **_: reload(change(dict(weights_iterator))))


def rows_swapped(weights):
    return ((name, tensor.flip(0) if "o_proj" in name else tensor) for name, tensor in weights.items())


def tensors_swapped(weights):
    return ((n.replace("gate_", "up_") if "gate_" in n else n.replace("up_", "gate_"), t) for n, t in weights.items())


def test_weights_that_are_ignored(sampler, tiny):
    with reloading(sampler, lambda _: iter(())):
        with pytest.raises(SgpoError, match=r"The weight sync failed.*layer 0"):
            sync(sampler, tiny(seed=1))
        with pytest.raises(SgpoError, match=r'resources.sampler="torch".*The weight sync failed'):
            sampler.rehearse_sync()


@pytest.mark.parametrize(("change", "named"), [(rows_swapped, "o_proj"), (tensors_swapped, "mlp")])
def test_values_in_the_wrong_place(sampler, change, named):
    sampler.rehearse_sync()
    with reloading(sampler, change), pytest.raises(SgpoError, match=f"The weight sync failed.*{named}"):
        sampler.rehearse_sync()


def test_a_stale_head(sampler, tiny):
    with (
        patch("sgpo_core.rollout.vllm_weights._repack"),
        pytest.raises(SgpoError, match=r"differ from the learner's in the embeddings, head or last norm\.$"),
    ):
        sync(sampler, tiny(seed=1))
    sync(sampler, tiny(seed=1))


def test_half_an_adapter(sampler, tiny, tmp_path):
    write_trial_adapter(tmp_path, ModelSpec(str(tiny())), 2)
    with (
        patch("vllm.lora.layers.RowParallelLinearWithLoRA.set_lora"),
        pytest.raises(SgpoError, match="The weight sync failed"),
    ):
        sampler.load_adapter(tmp_path, 1)
    sampler.load_adapter(tmp_path, 1)
