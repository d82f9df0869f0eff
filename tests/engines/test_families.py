"""Each family of models, from its files to those of its trained model."""

import pytest
import torch
from peft import PeftModel

from sgpo_core.cost.shape import read_shape
from sgpo_core.modeling.blend import Blend
from sgpo_core.modeling.model import ModelSpec, load_model
from sgpo_core.rollout.sampler import Decoding, Request
from sgpo_core.rollout.torch_sampler import TorchSampler
from sgpo_core.stages.model_source import find_model
from sgpo_core.training.options import UpdateOptions
from support.learners import gradients, make_learner
from support.plain import awkward_groups, group, plain_logprobs, plain_model, plain_table
from support.ranks import engines_for, sample_on, saved
from support.tiny import ARCHITECTURES, EOS

PROMPT = [1, 2, 3, 4, 5, 6, 7]


def gap(rollouts, model):
    return max((plain_logprobs(model, PROMPT, r.tokens) - torch.tensor(r.logprobs)).abs().max() for r in rollouts)


@pytest.mark.parametrize("lora_rank", [None, 2])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_saved_model_is_the_trained_one(tiny, tmp_path, architecture, lora_rank):
    base, folder = tiny(architecture), tmp_path / "trained"
    with engines_for(base, tmp_path, lora_rank) as engines:
        engines.start_training(UpdateOptions(lr=1e-2, max_tokens=8, weight_decay=0.1, lora_rank=lora_rank), None, 0)
        engines.update(awkward_groups(), 1)
        engines.sync(1)
        rollouts = sample_on(engines, [Request(PROMPT, range(2))], Decoding(6, ()))
        saved(engines, folder)
    find_model(str(base)).describe_into(folder, (EOS,))
    trained, untrained = plain_model(folder), plain_model(base)
    assert gap(rollouts, trained) < 1e-4 and gap(rollouts, untrained) > 1e-2
    if "multimodal" in architecture:
        encoders = {n: t for n, t in untrained.state_dict().items() if "language_model" not in n and "lm_head" not in n}
        assert encoders and all(torch.equal(trained.state_dict()[name], own) for name, own in encoders.items())
    if lora_rank:
        assert gap(rollouts, PeftModel.from_pretrained(untrained, folder / "adapter")) < 1e-4


@pytest.mark.parametrize("architecture", ["glm4-moe", "qwen3.5-multimodal"])
def test_a_merge_holds_every_tensor(tiny, tmp_path, architecture):
    ends = tiny(architecture), tiny(architecture, seed=1)
    Blend(*(ModelSpec(str(end)) for end in ends)).write(tmp_path, 0.25)
    find_model(str(ends[0])).describe_into(tmp_path, (EOS,))
    first, second = (plain_model(end).state_dict() for end in ends)
    expected = {name: 0.75 * first[name] + 0.25 * second[name] for name in first}
    torch.testing.assert_close(plain_model(tmp_path).state_dict(), expected)


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3.5"])
def test_encoders_cost_no_flops(tiny, family):
    assert read_shape(str(tiny(f"{family}-multimodal"))).per_token == read_shape(str(tiny(family))).per_token


@pytest.mark.parametrize("architecture", ["qwen3-moe", "mixtral"])
def test_importance_weights_undo_a_sampler_that_picks_other_experts(tiny, architecture):
    plain, astray = plain_model(tiny(architecture)), load_model(ModelSpec(str(tiny(architecture))))
    for layer in astray.model.layers:
        layer.mlp.gate.weight.data.neg_()
    drawn = sample_on(TorchSampler(astray, 20_000), [Request(PROMPT, range(20_000))], Decoding(1, ()))
    (-plain_table(plain, PROMPT, [0])[0, ::2].exp().sum()).backward()
    exact = torch.cat([parameter.grad.flatten() for parameter in plain.parameters()])

    def error(logprobs):
        learner = make_learner(tiny(architecture), objective="rft", importance_cap=100)
        learner.update([group(PROMPT, [r.tokens for r in drawn], [1 - r.tokens[0] % 2 for r in drawn], logprobs)], 1)
        found = torch.cat([gradients(learner)[name].flatten() for name, _ in plain.named_parameters()])
        return (found - exact).norm() / exact.norm()

    assert error([rollout.logprobs for rollout in drawn]) < 0.1
    assert error([[]] * len(drawn)) > 0.2
