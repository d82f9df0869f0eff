"""The estimate against what was measured: others' times on H100s, and the tensors of sgpo's own learner."""

from pathlib import Path
from runpy import run_path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from sgpo_core.estimate.architecture import read_architecture
from sgpo_core.estimate.cluster import COMPUTE_SHARE
from sgpo_core.estimate.estimate import ERRORS
from sgpo_core.training.groups import Completion, Group
from support.learners import make_learner

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
TIMES = run_path(str(BENCHMARKS / "estimate.py"))


@pytest.mark.parametrize("row", TIMES["DENSE"], ids=lambda row: row.name)
def test_a_dense_models_step_is_within_a_quarter_of_its_measured_time(row):
    assert row.estimated() == pytest.approx(row.seconds, rel=0.25)


def test_the_share_of_peak_is_the_one_that_fits_the_measurements():
    assert TIMES["fitted_share"](TIMES["DENSE"]) == COMPUTE_SHARE


@pytest.mark.parametrize("row", TIMES["ROWS"], ids=lambda row: row.name)
def test_the_range_holds_every_measured_time(row):
    least, most = ERRORS[row.kind]
    assert least <= row.seconds / row.estimated() <= most


@pytest.mark.parametrize("case", [(None, True, 4), (32, False, 4)])
def test_an_updates_memory_is_near_that_of_fake_tensors(case):
    memory = run_path(str(BENCHMARKS / "estimate_memory.py"))
    config = memory["SEVEN_B"] | {"num_hidden_layers": 2}
    assert memory["estimated"](config, *case) == pytest.approx(memory["tracked"](config, *case), rel=0.15)


@pytest.mark.parametrize("family", ["gemma3_text", "gpt2", "llama", "olmo3", "phi3", "qwen2", "qwen3", "smollm3"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_estimated_activations_are_those_that_autograd_keeps(tmp_path, family, precision):
    def config(layers):
        widths = {"hidden_size": 64, "intermediate_size": 256, "head_dim": 16, "vocab_size": 20}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 4 if family == "gpt2" else 2}
        ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        return AutoConfig.for_model(family, num_hidden_layers=layers, **widths, **heads, **ids)

    def kept_per_token(layers):
        AutoModelForCausalLM.from_config(config(layers)).save_pretrained(folder := tmp_path / str(layers))
        learner = make_learner(folder, precision=precision)
        return (kept(learner, 32) - kept(learner, 16)) / (2 * 16)

    def kept(learner, length):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        answers = [Completion([token] * length, []) for token in (4, 5)]
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            learner.update([Group("problem", [3], answers, [0.0, 1.0], [False, True])], 1)
        return sum(storages.values())

    real = kept_per_token(2) - kept_per_token(1)
    architecture = read_architecture(config(1).to_dict(), str(tmp_path / "1"))
    estimated = sum(architecture.layer_activations(getattr(torch, precision).itemsize))
    assert real == pytest.approx(estimated, rel=0.2)
