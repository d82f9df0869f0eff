"""Counts from a config.json, against transformers, torch's FLOP counter and the survey's formulas."""

import json
from dataclasses import asdict, replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from sgpo_core.cost.shape import read_shape
from sgpo_core.errors import InputError
from sgpo_core.estimate.architecture import read_architecture
from sgpo_core.estimate.configs import find_architecture
from sgpo_core.estimate.layout import Parallelism
from sgpo_core.estimate.memory import activations, model_state
from sgpo_core.estimate.published import MODELS
from sgpo_core.estimate.roofline import training_flops
from sgpo_core.estimate.workload import Models

PLAIN = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 200}
GATED = PLAIN | {"intermediate_size": 160, "num_key_value_heads": 2}
ROUTED = GATED | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
FAMILIES = {
    "llama": GATED | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "mistral": GATED,
    "qwen2": GATED,
    "qwen3": GATED | {"head_dim": 32},
    "gpt2": PLAIN | {"bos_token_id": 0, "eos_token_id": 0},
    "mixtral": GATED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": ROUTED | {"shared_expert_intermediate_size": 80, "decoder_sparse_step": 2},
    "qwen3_moe": ROUTED | {"mlp_only_layers": [0]},
    # Not counted by formula.
    "gemma2": GATED | {"head_dim": 16},
}


def saved(folder, family):
    config = AutoConfig.for_model(family, **FAMILIES[family])
    config.save_pretrained(folder)
    return config, find_architecture(str(folder), False, [])


@pytest.mark.parametrize("family", FAMILIES)
def test_counts_equal_those_of_the_built_model(tmp_path, family):
    assert asdict(saved(tmp_path, family)[1]).items() >= asdict(read_shape(str(tmp_path))).items()


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gpt2", "mixtral", "qwen2_moe"])
def test_flops_match_torchs_counter(tmp_path, family):
    config, architecture = saved(tmp_path, family)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager")
    tokens = torch.randint(200, (3, 40))
    with FlopCounterMode(display=False) as counter:
        logits = model(tokens).logits
        forward = counter.get_total_flops()
        logits.sum().backward()
    # Eager attention computes the masked half too.
    counts = 120, 3 * 40 * 40, 120
    assert architecture.forward(*counts) == pytest.approx(forward, rel=0.01)
    assert training_flops(architecture, counts, False, False) == pytest.approx(counter.get_total_flops(), rel=0.01)


def test_adapters_are_counted_as_peft_makes_them(tmp_path):
    peft = pytest.importorskip("peft")
    config, architecture = saved(tmp_path, "qwen3")
    adapters = peft.LoraConfig(r=4, target_modules="all-linear")
    model = peft.inject_adapter_in_model(adapters, AutoModelForCausalLM.from_config(config))
    assert architecture.adapter_parameters(4) == sum(p.numel() for p in model.parameters() if p.requires_grad)


def test_published_sizes_give_the_published_parameter_counts():
    billions = [round(read_architecture(config).parameters / 1e9, 3) for config in MODELS.values()]
    assert billions == [7.616, 1.544, 1.544, 4.022, 32.762, 30.532, 0.135, 0.362]


def test_a_plain_transformer_has_the_surveys_formulas():
    layers, d, f, vocabulary, m, ranks = 12, 512, 2048, 1000, 256, 8
    sizes = {"n_layer": layers, "n_embd": d, "n_inner": f, "n_head": 8, "vocab_size": vocabulary}
    model = read_architecture({"model_type": "gpt2", **sizes})
    forward = 2 * layers * (4 * d * d + 2 * d * f + m * d) + 2 * vocabulary * d
    # A causal token sees half of the sequence, on average.
    assert model.forward(1, m / 2, 1) == forward
    assert training_flops(model, (1, m / 2, 1), frozen=False, checkpointing=False) == 3 * forward
    assert model.depth(m) == layers * (9 + 8)
    assert model.kv_elements * m == 2 * m * layers * d

    p, layout = model.parameters, Parallelism(learners=ranks, element_bytes=4)
    elements = [sum(model_state(Models(model), replace(layout, zero=stage))) / 4 for stage in range(4)]
    assert elements == pytest.approx([4 * p, 2 * p + 2 * p / ranks, p + 3 * p / ranks, 4 * p / ranks])

    split = replace(layout, checkpointing=True, tensor=2, sequence=True, context=2)
    one_more_layer = activations(Models(replace(model, layers=layers + 1)), split, m)
    assert (one_more_layer - activations(Models(model), split, m)) / 4 == m * d / (2 * 2)


def test_few_rows_read_few_experts(tmp_path):
    model = saved(tmp_path, "mixtral")[1]
    assert model.weights_read(1000) - model.weights_read(1) == pytest.approx(4 * 2 * 3 * 64 * 160)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "has no config.json"),
        ("{", "as a JSON object"),
        (json.dumps({"model_type": "llama"}), "no num_hidden_layers"),
        (json.dumps(GATED | {"model_type": "llama", "hidden_size": "wide"}), "hidden_size = 'wide'"),
        (json.dumps(GATED | {"model_type": "unheard_of"}), "unheard_of"),
    ],
)
def test_a_bad_config_is_explained(tmp_path, text, cause):
    if text:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        find_architecture(str(tmp_path), False, [])
