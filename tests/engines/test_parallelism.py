"""Sequence, tensor and expert parallelism, on four real DeepSpeed ranks."""

from dataclasses import replace

import pytest
import torch

from sgpo_core.config.load import load_settings
from sgpo_core.modeling.tensor_files import TensorReader
from sgpo_core.training import checkpoint
from sgpo_core.training.options import MemoryOptions, UpdateOptions
from support.learners import make_learner
from support.plain import awkward_groups, group
from support.ranks import assert_same_state, run_ranks
from support.runs import all_steps, run
from support.tiny import save_guesser, save_model

OPTIONS = UpdateOptions(lr=1e-4, max_tokens=32, weight_decay=0.1, max_grad_norm=0.5, temperature=0.9)
PPO = replace(OPTIONS, objective="ppo", kl=0.1, entropy=0.01, updates_per_batch=2)
# The second step has three tokens, so some ranks get no micro-batch and some no token.
STEPS = [awkward_groups(0), [group([1, 2, 3], [[4], [5]], [1, 0])], awkward_groups(1)]
CASES = {
    "sequences": [
        ("qwen2-window", {"sequence_parallel": 4, "zero_stage": 3}, PPO),
        (
            "llama",
            {"sequence_parallel": 2, "zero_stage": 1},
            replace(OPTIONS, objective="gspo", lora_rank=2, mini_batches=2),
        ),
        ("gemma3-multimodal", {"sequence_parallel": 2, "zero_stage": 3}, replace(OPTIONS, objective="m2po")),
        ("gemma2", {"zero_stage": 3}, OPTIONS),
    ],
    # DeepSpeed allows a process only one size of tensor parallelism.
    "tensors": [
        ("qwen2", {"tensor_parallel": 2, "zero_stage": 3}, OPTIONS),
        ("qwen3", {"tensor_parallel": 2}, PPO),
        ("llama", {"tensor_parallel": 2, "zero_stage": 1}, OPTIONS),
        ("gemma3", {"tensor_parallel": 2, "offload": True}, OPTIONS),
    ],
    "experts": [
        ("qwen3-moe", {"expert_parallel": 2, "zero_stage": 3, "offload": True}, OPTIONS),
        ("qwen3-moe", {"expert_parallel": 2, "sequence_parallel": 2}, PPO),
        ("mixtral", {"expert_parallel": 2, "zero_stage": 1}, OPTIONS),
    ],
}


def tensors(folder):
    return {name: tensor for stem in ("model", "optimizer") for name, tensor in TensorReader(folder, stem).items()}


def in_one_process(model, options, folder):
    learner, updates = make_learner(model, **vars(options)), []
    for number, groups in enumerate(STEPS, 1):
        updates.append(learner.update(groups, number))
        if part := {len(STEPS) - 1: "half", len(STEPS): "expected"}.get(number):
            checkpoint.save(learner, folder / part, folder / part, in_background=False)
    return updates, dict(learner.weights())


@pytest.mark.parametrize("divided", CASES)
def test_ranks_give_the_one_process_update_and_resume_its_state(tmp_path, divided):
    cases, expected = [], []
    for number, (architecture, layout, options) in enumerate(CASES[divided]):
        folder = tmp_path / str(number)
        for part in ("half", "expected", "trained", "resumed"):
            (folder / part).mkdir(parents=True)
        model = str(save_model(folder / "model", architecture, num_attention_heads=4, num_key_value_heads=2))
        cases.append((model, "float32", MemoryOptions(15, number % 2 == 0, **layout), options, STEPS, folder))
        expected.append(in_one_process(model, options, folder))
    results = run_ranks("engines/parallel_rank.py", 4, cases, tmp_path)
    for (*_, folder), (updates, synced), (plain_updates, weights) in zip(cases, results, expected, strict=True):
        assert [own.metrics for own in updates] == [pytest.approx(own.metrics, 1e-3, 1e-5) for own in plain_updates]
        torch.testing.assert_close(synced, weights, atol=1e-5, rtol=0)
        for part in ("trained", "resumed"):
            assert_same_state(tensors(folder / part), tensors(folder / "expected"))
            sizes = [file.stat().st_size for file in (folder / part).glob("model-*")]
            assert len(sizes) == 4 and max(sizes) < 0.4 * sum(sizes), "each rank writes its share"


@pytest.mark.parametrize(("name", "architecture"), [("long-32b", "qwen3"), ("moe-30b", "qwen3-moe")])
def test_a_large_recipe_trains_a_tiny_model_of_its_architecture(recipe, tmp_path, ray, name, architecture):
    large = load_settings(name)
    halved = [f"resources.{key}=2" for key, degree in large.resources.degrees._asdict().items() if degree > 1]
    own = ["resources.cpu_ranks=2", f"resources.zero_stage={large.resources.zero_stage}", *halved]
    own += [f"model={save_guesser(tmp_path / 'model', architecture=architecture)}"]
    own += [f"train.objective={large.train.objective}"]
    result = run(recipe, tmp_path / "store", *own, "plan.strategy=grpo", "train.max_steps=3", "data.eval=[]")
    steps = all_steps(result)
    assert halved and steps["trained_tokens"].min() > 0
    assert steps["logprob_gap"].max() < 1e-4, "the sampler has the learner's weights"
