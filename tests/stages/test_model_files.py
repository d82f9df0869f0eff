"""The model that goes in, and the one that comes out."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from sgpo_core.commands.doctor import examine
from sgpo_core.config.load import load_settings
from sgpo_core.errors import InputError
from sgpo_core.modeling.model import ModelSpec, load_model, mapped_model
from sgpo_core.modeling.tensor_files import TensorReader
from sgpo_core.problems.prompts.render import render
from sgpo_core.training import checkpoint
from sgpo_core.training.learner import Learner
from support.runs import made, run, session
from support.tiny import EOS, VOCABULARY, tokenizer

ONE_STEP = (
    "plan.strategy=grpo",
    "train.max_steps=1",
    "train.batch_prompts=2",
    "data.eval=[]",
    "train.objective=pos_neg",
)


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def add_a_token(folder):
    own = tokenizer()
    own.add_tokens(["?1"])
    own.save_pretrained(folder)


def lose_a_shard(folder):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "model-00002.safetensors"}}))


def leave_an_adapter(folder):
    (folder / "config.json").rename(folder / "adapter_config.json")


FAULTS = {
    "git-lfs pointer": lambda folder: (folder / "model.safetensors").write_text(
        "version https://git-lfs.example/spec/v1\n"
    ),
    "cut short": lambda folder: (file := folder / "model.safetensors").write_bytes(file.read_bytes()[:-100]),
    "lacks model-00002": lose_a_shard,
    "adapter beside its weights": lambda folder: (folder / "adapter_config.json").write_text("{}"),
    "adapter, and no whole model": leave_an_adapter,
    "bitsandbytes": lambda folder: edit(folder / "config.json", quantization_config={"quant_method": "bitsandbytes"}),
    "has only 16 embeddings": add_a_token,
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_model_that_cannot_work_is_named_by_a_run_and_by_the_doctor(cause, recipe, tmp_path):
    FAULTS[cause](folder := shutil.copytree(recipe.with_name("model"), tmp_path / "model"))
    with pytest.raises(InputError, match=cause):
        run(recipe, tmp_path / "store", f"model={folder}")
    checks = examine(session(tmp_path / "store"), load_settings(str(recipe), [f"model={folder}"]))
    assert cause in next(check for check in checks if not check["ok"])["detail"]


def test_a_trained_model_keeps_its_buffers_and_its_generation_settings(recipe, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 16, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "n_routed_experts": 4, "num_experts_per_tok": 2}
    base = AutoModelForCausalLM.from_config(AutoConfig.for_model("glm4_moe", vocab_size=VOCABULARY, **sizes))
    base.model.layers[1].mlp.gate.e_score_correction_bias.copy_(bias := torch.tensor([3.0, -3.0, 1.0, 0.0]))
    base.generation_config = GenerationConfig(do_sample=True, temperature=0.6, pad_token_id=EOS + 1, eos_token_id=EOS)
    for part in (base, tokenizer()):
        part.save_pretrained(tmp_path / "base")
    result = run(recipe, tmp_path / "store", f"model={tmp_path / 'base'}", *ONE_STEP)
    trained = AutoModelForCausalLM.from_pretrained(Path(result["model"]))
    assert torch.equal(trained.model.layers[1].mlp.gate.e_score_correction_bias, bias)
    assert (trained.generation_config.temperature, trained.generation_config.pad_token_id) == (0.6, EOS + 1)
    assert not torch.equal(trained.lm_head.weight, base.lm_head.weight)


@pytest.mark.parametrize(
    ("architecture", "lora_rank"), [("glm4-moe", 2), ("qwen3.5-multimodal", "none"), ("mixtral", "none")]
)
def test_a_stored_model_that_lacks_tensors_is_completed_from_its_base(
    recipe, tiny, tmp_path, monkeypatch, architecture, lora_rank
):
    def as_in_format_1(learner, whole=Learner.master_weights):
        kept = ((n, t) for n, t in whole(learner) if "visual" not in n and "correction_bias" not in n)
        return ((name.replace(".language_model.", "."), tensor) for name, tensor in kept)

    settings = (f"model={tiny(architecture)}", f"train.lora_rank={lora_rank}", *ONE_STEP)
    expected = Path(run(recipe, tmp_path / "new", *settings)["model"])
    monkeypatch.setattr("sgpo_core.training.learner.for_files", lambda _, tensors: tensors)
    monkeypatch.setattr(Learner, "master_weights", as_in_format_1)
    monkeypatch.setattr(checkpoint, "WHOLE", {})
    completed = Path(run(recipe, tmp_path / "old", *settings)["model"])
    assert completed.name.startswith("whole-")
    torch.testing.assert_close(*(dict(TensorReader(own, "model").items()) for own in (completed, expected)))
    assert (completed / "adapter").is_dir() == (lora_rank == 2)
    again = run(recipe, tmp_path / "old", *settings)
    assert not made(again) and again["model"] == str(completed)


def test_fp8_weights_are_dequantised_even_where_a_gpu_could_run_them(recipe, tiny, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny("qwen3"), tmp_path / "model")
    tensors, expected = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name] = (4 * tensors[name]).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.full([size // 32 for size in tensors[name].shape], 0.25)
        expected[name] = tensors[name].float() / 4
    save_file(tensors, folder / "model.safetensors")
    edit(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    trained = Path(run(recipe, tmp_path / "store", f"model={folder}", *ONE_STEP)["model"])
    assert "quant" not in (trained / "config.json").read_text()

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    loaded = load_model(ModelSpec(str(folder))).state_dict()
    torch.testing.assert_close({name: loaded[name] for name in expected}, expected)
    edit(folder / "config.json", quantization_config={"quant_method": "awq"})
    with pytest.raises(InputError, match="quantised with awq"):
        load_model(ModelSpec(str(folder)))


def test_weights_are_not_rounded_to_a_type_that_only_their_config_names(tiny, tmp_path):
    edit((folder := shutil.copytree(tiny(), tmp_path / "model")) / "config.json", dtype="bfloat16")
    assert mapped_model(ModelSpec(str(folder))).dtype == torch.float32


def test_a_prompt_does_not_depend_on_the_clock():
    own = tokenizer()
    own.chat_template = "{{ strftime_now('%d %b %Y') }}: {{ messages[0].content }}"
    assert render([{"role": "user", "content": "?"}], [], own, {}) == "01 Jan 2025: ?"
