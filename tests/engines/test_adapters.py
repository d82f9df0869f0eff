"""LoRA adapters on their way to the torch sampler, to a checkpoint and back."""

import json

import pytest
import torch
from peft import PeftModel

from sgpo_core.errors import InputError
from sgpo_core.rollout.sampler import Decoding, Request
from sgpo_core.training.options import UpdateOptions
from support.adapters import RANK, share_of_an_update
from support.plain import awkward_groups, plain_logprobs, plain_model
from support.ranks import engines_for, sample_on, saved

OPTIONS = UpdateOptions(lr=5e-2, max_tokens=8, lora_rank=3, lora_alpha=5)
PROMPT = [1, 2, 3]


def sample(engines):
    rollouts = sorted(
        sample_on(engines, [Request(PROMPT, range(4))], Decoding(6, ())), key=lambda rollout: rollout.index
    )
    return [(rollout.tokens, rollout.logprobs) for rollout in rollouts]


def gap(samples, model):
    return max((plain_logprobs(model, PROMPT, tokens) - torch.tensor(own)).abs().max() for tokens, own in samples)


def train(engines, options=OPTIONS):
    engines.start_training(options, None, 0)
    engines.update(awkward_groups(), 1)
    engines.sync(1)


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2"])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.1)])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_a_saved_adapter_is_the_policy_for_peft_and_for_the_sampler(tiny, tmp_path, architecture, precision, tolerance):
    base, adapter = tiny(architecture), tmp_path / "state/adapter"
    with engines_for(base, tmp_path, lora_rank=3, precision=precision) as engines:
        untrained = sample(engines)
        train(engines)
        trained, merged = sample(engines), plain_model(base)
        merged.load_state_dict(saved(engines, tmp_path / "state"), strict=False)
        assert gap(trained, PeftModel.from_pretrained(plain_model(base), adapter)) < tolerance
        assert gap(trained, merged) < tolerance and gap(trained, plain_model(base)) > 0.3
        engines.use_weights(str(base))
        assert sample(engines) == untrained
        engines.use_weights(str(base), str(adapter))
        assert sample(engines) == trained


def test_bfloat16_follows_an_early_update_that_merging_rounds_away(tiny, tmp_path):
    def share(lora_rank):
        with engines_for(tiny("qwen2"), tmp_path, lora_rank, precision="bfloat16") as engines:
            return share_of_an_update(engines, tiny("qwen2"), tmp_path / str(lora_rank), lr=1e-4)

    assert share(RANK) == pytest.approx(1, abs=0.15)
    assert share(None) < 0.5


def test_float32_samples_exactly_as_from_merged_weights(tiny, tmp_path):
    with engines_for(tiny(), tmp_path, lora_rank=3) as told, engines_for(tiny(), tmp_path) as merging:
        train(told)
        train(merging)
        assert sample(told) == sample(merging)


@pytest.mark.parametrize("with_weights", [False, True])
def test_a_checkpoint_needs_no_merged_weights(tiny, tmp_path, with_weights):
    options = UpdateOptions(lr=1e-2, max_tokens=8, lora_rank=3, start=str(tiny(seed=1)))
    weights, optimizer = tmp_path / "weights" if with_weights else None, tmp_path / "optimizer"
    for folder in filter(None, (weights, optimizer)):
        folder.mkdir()
    with engines_for(tiny(), tmp_path, lora_rank=3, precision="bfloat16") as engines:
        train(engines, options)
        engines.save(weights, optimizer, True).result()
        assert bool(list(tmp_path.rglob("model*"))) == with_weights
        first = sample(engines)
        assert (
            gap(first, PeftModel.from_pretrained(plain_model(tiny(seed=1)), (weights or optimizer) / "adapter")) < 0.1
        )
        engines.update(awkward_groups(1), 2)
        expected = saved(engines, tmp_path / "expected")
        engines.start_training(options, (weights, optimizer), 1)
        assert sample(engines) == first
        engines.update(awkward_groups(1), 2)
        torch.testing.assert_close(saved(engines, tmp_path / "resumed"), expected, atol=0, rtol=0)


def test_an_adapter_that_is_missing_or_not_plain_lora_is_refused(tiny, tmp_path):
    with engines_for(tiny(), tmp_path, lora_rank=3, precision="bfloat16") as engines:
        train(engines)
        engines.save(None, tmp_path, False).result()
        config = tmp_path / "adapter/adapter_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"use_rslora": True}))
        for folder, cause in ((tmp_path, "sees no adapter"), (config.parent, "not plain LoRA")):
            with pytest.raises(InputError, match=cause):
                engines.use_weights(str(tiny()), str(folder))
