"""What a GPU's spare memory is spent on, and the count of activations that this relies on."""

import json
import os
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from sgpo_core.commands.estimate import brief_estimate, full_estimate
from sgpo_core.config.load import load_settings
from sgpo_core.engines import group, hardware
from sgpo_core.engines.layout import Layout, Sizing
from sgpo_core.estimate.architecture import read_architecture
from sgpo_core.stages.dag import Pipeline
from sgpo_core.store.store import Store
from sgpo_core.training.groups import Completion, Group
from sgpo_core.training.options import MemoryOptions
from sgpo_core.training.packing import examples_with_signal
from support.learners import gradients, make_learner
from support.runs import Heard, run

SMALL = "model=Qwen/Qwen2.5-1.5B-Instruct"
UNSPENT = True, 16384, 0.5


def sizes(folder, *overrides, recipe="paper-7b"):
    layout = brief_estimate(load_settings(recipe, overrides), Store(folder))["layout"]
    return layout["checkpointing"], layout["micro_batch_tokens"], layout["sampler_share"]


def test_spare_memory_goes_to_activations_and_to_the_kv_cache(tmp_path):
    assert sizes(tmp_path, SMALL) == (False, 16384, 0.7)
    assert sizes(tmp_path, recipe="one-gpu") == (False, 4096, 0.55)
    # Its activations fit only in micro-batches so small that gathering the weights for each costs more.
    assert sizes(tmp_path) == (True, 16384, 0.55)


def test_what_the_user_set_stays(tmp_path):
    assert sizes(tmp_path, SMALL, "resources.activation_checkpointing=true") == (True, 16384, 0.7)
    assert sizes(tmp_path, SMALL, "resources.vllm.gpu_memory_utilization=0.3") == (False, 16384, 0.3)
    assert sizes(tmp_path, "resources.micro_batch_tokens=16384", recipe="one-gpu") == (True, 16384, 0.55)


@pytest.mark.parametrize(
    "setting",
    [
        "resources.check_memory=false",
        "resources.gpus=16",
        "resources.cluster=auto",
        "reward.model=some/judge",
        "sft.after=pairs.jsonl",
        'environment.tools=["calculator"]',
        "resources.vllm.enable_sleep_mode=false",
        "reward.verifier=mine.py:check",
        'reward.functions=["mine.py:style"]',
    ],
)
def test_nothing_is_spent_where_the_estimate_does_not_count_everything(tmp_path, setting):
    assert sizes(tmp_path, SMALL, setting) == UNSPENT


def test_one_long_prompt_keeps_checkpointing_on(tmp_path):
    def with_longest(characters):
        problems = [f"What is {number} + 1?" for number in range(500)] + ["Add. " * (characters // 5)]
        file = tmp_path / f"{characters}.jsonl"
        file.write_text("\n".join(json.dumps({"problem": problem, "answer": "1"}) for problem in problems))
        settings = SMALL, f"data.train={file}", "data.max_prompt_tokens=none"
        return sizes(tmp_path / "store", *settings)[0]

    assert (with_longest(100), with_longest(100_000)) == (False, True)


@pytest.mark.parametrize("overrides", [(), (SMALL,), ("train.lora_rank=32",), (SMALL, "resources.zero_stage=1")])
def test_the_recommended_settings_give_the_recommended_layout(tmp_path, overrides):
    best = full_estimate(load_settings("paper-7b", overrides), Store(tmp_path), "h100")["best"]
    followed = brief_estimate(load_settings("paper-7b", [*overrides, *best["settings"]]), Store(tmp_path))
    assert followed["layout"] == best["layout"]


@pytest.mark.parametrize(("free_mebibytes", "checkpoints"), [("81000", False), ("48000", True), ("[N/A]", True)])
def test_a_run_spends_it_only_on_gpus_that_nothing_else_uses(
    recipe, tmp_path, monkeypatch, free_mebibytes, checkpoints
):
    driver = tmp_path / "nvidia-smi"
    driver.write_text(f'#!/bin/sh\ncase "$1" in *free) echo "H100, {free_mebibytes}";; *) echo "H100, 81559";; esac\n')
    driver.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("SGPO_GPU_LOCKS", str(tmp_path / "locks"))
    monkeypatch.setattr(group, "accelerators", lambda: (1, False))
    monkeypatch.setattr(hardware, "require_driver", lambda: None)
    started, start = [], group.start_engines

    def on_the_cpu(layout, *others):
        started.append(layout)
        return start(replace(Layout(), memory=layout.memory), *others)

    monkeypatch.setattr(group, "start_engines", on_the_cpu)
    run(recipe, tmp_path / "store", "resources.gpus=1", "resources.sampler=torch", "train.max_steps=1")
    [memory] = [layout.memory for layout in started]
    assert (memory.activation_checkpointing, memory.branch_ratio) == (checkpoints, None if checkpoints else 2)


def test_engines_that_runs_share_are_not_sized_for_one_of_them(recipe, tmp_path):
    settings, sizing = load_settings(str(recipe), []), Sizing(1e9, 4096, False, 0.7)
    shared = group.WorkerGroup(settings.resources, print, hardware.LOCK_STEP)
    for workers, expected in ((None, sizing), (shared, None)):
        workspace = Pipeline(settings, Store(tmp_path), Heard(), workers=workers).workspace
        workspace.will_train(lambda: sizing)
        assert workspace._base.sizing == expected


def test_copies_of_a_shared_prompt_are_bounded(tiny):
    answers = [Completion([token, token], []) for token in range(3, 15)]
    successes = [index % 2 == 0 for index in range(12)]
    groups = [Group("problem", list(range(3, 13)) * 2, answers, list(map(float, successes)), successes)]
    free, bounded = (make_learner(tiny(), MemoryOptions(44, branch_ratio=ratio)) for ratio in (None, 2))
    examples = examples_with_signal(groups, free.options)
    assert [len(batch) for batch in free._own_share(examples)] == [12]
    assert [len(batch) for batch in bounded._own_share(examples)] == [4, 4, 4]
    for learner in (free, bounded):
        learner.update(groups, 1)
    torch.testing.assert_close(gradients(bounded), gradients(free), atol=1e-6, rtol=1e-4)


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
    # A fifth of the GPU is left for such errors.
    assert real == pytest.approx(estimated, rel=0.2)
