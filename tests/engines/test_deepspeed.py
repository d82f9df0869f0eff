"""Real DeepSpeed ranks, on the CPU: ZeRO, and sequence, tensor and expert parallelism."""

from dataclasses import replace

import pytest
import torch

from sgpo_core.rl.teaching import Teaching
from sgpo_core.training.checkpoint import Saver
from sgpo_core.training.options import MemoryOptions, UpdateOptions
from support.learners import make_learner, state
from support.plain import awkward_groups, group
from support.ranks import assert_same_state, on_ranks, stored
from support.tiny import VOCABULARY, save_model

OPTIONS = UpdateOptions(lr=1e-4, max_tokens=32, weight_decay=0.1, max_grad_norm=0.5, temperature=0.9)
LORA = replace(OPTIONS, lora_rank=2, objective="m2po", mini_batches=2)
PPO = replace(OPTIONS, objective="ppo", kl=0.1, entropy=0.01, updates_per_batch=2)
TAUGHT = replace(PPO, teacher_weight=0.5)
# The second step has three tokens, so some ranks get no micro-batch and some no token. The third has no signal.
STEPS = [awkward_groups(0), [group([1, 2, 3], [[4], [5]], [1, 0])], [group([1], [[2], [3]], [0, 0])], awkward_groups(1)]
CASES = {
    "zero": [
        ("llama", {"zero_stage": 1}, TAUGHT),
        ("llama", {"offload": True}, LORA),
        ("llama", {"offload": True}, PPO),
        ("llama", {"zero_stage": 3, "activation_checkpointing": True, "compile": True}, OPTIONS),
        ("llama", {"zero_stage": 3, "activation_checkpointing": True}, LORA),
    ],
    "sequences": [
        ("qwen2-window", {"sequence_parallel": 4, "zero_stage": 3}, TAUGHT),
        ("llama", {"sequence_parallel": 2, "zero_stage": 1}, replace(LORA, objective="gspo")),
        ("gemma3-multimodal", {"sequence_parallel": 2, "zero_stage": 3}, replace(OPTIONS, objective="m2po")),
        ("gemma2", {"zero_stage": 3}, replace(OPTIONS, teacher_weight=1, kl=0.1)),
    ],
    # DeepSpeed allows a process only one size of tensor parallelism.
    "tensors": [
        ("qwen2", {"tensor_parallel": 2, "zero_stage": 3}, replace(OPTIONS, teacher_weight=1)),
        ("qwen3", {"tensor_parallel": 2}, PPO),
        ("llama", {"tensor_parallel": 2, "zero_stage": 1}, OPTIONS),
        ("gemma3", {"tensor_parallel": 2, "offload": True}, OPTIONS),
    ],
    "experts": [
        ("qwen3-moe", {"expert_parallel": 2, "zero_stage": 3, "offload": True}, OPTIONS),
        ("qwen3-moe", {"expert_parallel": 2, "sequence_parallel": 2}, TAUGHT),
        ("mixtral", {"expert_parallel": 2, "zero_stage": 1}, OPTIONS),
    ],
}


def in_one_process(model, options, steps, folder=None):
    """The folder gets the state before the last step."""
    learner, updates = make_learner(model, **vars(options)), []
    for number, groups in enumerate(steps, 1):
        if folder and number == len(steps):
            Saver(learner).save(folder, folder, in_background=False)
        updates.append(learner.update(groups, number))
    return learner, updates


@pytest.mark.parametrize("divided", CASES)
def test_ranks_give_the_one_process_update_and_resume_its_state(tmp_path, divided):
    ranks, steps = (2, STEPS) if divided == "zero" else (4, [*STEPS[:2], STEPS[3]])
    cases, expected = [], []
    for number, (architecture, layout, options) in enumerate(CASES[divided]):
        folder = tmp_path / str(number)
        for part in ("half", "trained", "resumed"):
            (folder / part).mkdir(parents=True)
        model = save_model(folder / "model", architecture, num_attention_heads=4, num_key_value_heads=2)
        memory = replace(MemoryOptions(30, ranks == 4 and number % 2 == 0), **layout)
        own = steps
        if options.teacher_weight:
            options = replace(options, teacher=str(save_model(folder / "teacher", architecture, seed=1)))
            own = [[*map(Teaching(True, VOCABULARY).marked, groups)] for groups in steps]
        cases.append((model, memory, options, own, folder))
        expected.append(in_one_process(model, options, own, folder / "half"))
    results = on_ranks("train", ranks, cases, tmp_path)[0]
    for (*_, folder), (updates, synced), (plain, plain_updates) in zip(cases, results, expected, strict=True):
        assert [own.metrics for own in updates] == [pytest.approx(own.metrics, 1e-3, 1e-5) for own in plain_updates]
        assert [own.teacher_work.logits > 0 for own in updates] == [
            own.teacher_work.logits > 0 for own in plain_updates
        ]
        torch.testing.assert_close(synced, dict(plain.weights()), atol=1e-5, rtol=0)
        for part in ("trained", "resumed"):
            assert_same_state(stored(folder / part), state(plain))
            sizes = [file.stat().st_size for file in (folder / part).glob("model-*")]
            assert len(sizes) == ranks and max(sizes) < 1.6 * sum(sizes) / ranks, "each rank writes its share"


def test_bfloat16_ranks_keep_float32_master_weights(tiny, tmp_path):
    options, broken = replace(OPTIONS, lr=1e-6, weight_decay=0), group([1], [[2], [3]], [1, 0], [[torch.nan], [-1.0]])
    cases = []
    for stage in (1, 2, 3):
        (folder := tmp_path / str(stage)).mkdir()
        cases.append((tiny(), MemoryOptions(30, zero_stage=stage), options, STEPS[0], [broken], folder))
    [exact] = in_one_process(tiny(), options, STEPS[:1])[1]
    for metrics, first, again, refusal in on_ranks("train_in_bfloat16", 2, cases, tmp_path)[0]:
        assert metrics["grad_norm"] == pytest.approx(exact.metrics["grad_norm"], rel=0.05)
        assert (first["model.norm.weight"] - 1).abs().mean() == pytest.approx(1e-6, rel=0.1)
        torch.testing.assert_close(again, first, atol=0, rtol=0)
        assert "not finite" in refusal


def test_zero_3_releases_parameters_between_uses_and_its_shards_at_the_end(tiny, tmp_path):
    lora, ppo = replace(OPTIONS, lora_rank=2), replace(OPTIONS, objective="ppo", kl=0.1)
    keeping, recomputing = (MemoryOptions(30, checkpointing, zero_stage=3) for checkpointing in (False, True))
    variants = [("llama", OPTIONS), ("llama", lora), ("qwen2", ppo), ("gemma2", OPTIONS)]
    cases = [(tiny(name), "float32", recomputing, options, STEPS[:2]) for name, options in variants]
    cases += [(tiny(name), "float32", keeping, options, STEPS[:2]) for name, options in variants[:2]]
    halved = [(tiny(), "bfloat16", memory, OPTIONS, STEPS[:1]) for memory in (recomputing, keeping)]
    results = on_ranks("train_as_if_large", 2, cases + halved, tmp_path)[0]
    assert [(result["whole"], result["kept"], result["shards_alive"]) for result in results] == [([], 0, 0)] * 8
    for result, (model, _, _, options, steps) in zip(results, cases, strict=False):
        assert_same_state(result["state"], state(in_one_process(model, options, steps)[0]))


def test_ranks_divide_the_reference_and_the_teacher_even_where_the_policy_is_whole(tiny, tmp_path):
    options = replace(OPTIONS, kl=0.1, teacher=str(tiny("qwen2", 1)), teacher_weight=1)
    groups = [*map(Teaching(True, VOCABULARY).marked, STEPS[0])]
    [exact] = in_one_process(tiny(), options, [groups])[1]
    for [(shares, metrics)] in on_ranks("frozen_shares", 2, [(tiny(), MemoryOptions(30), options, groups)], tmp_path):
        assert shares == pytest.approx([0.5, 0.5], abs=0.01)
        assert metrics["teacher_kl"] == pytest.approx(exact.metrics["teacher_kl"], rel=0.05)


def test_zero_3_ranks_keep_as_many_layers_as_the_fullest_has_room_for(tmp_path):
    model, steps = save_model(tmp_path / "model", num_hidden_layers=4), [STEPS[0]] * 3
    memory, spare = MemoryOptions(100, True, zero_stage=3, spend_spare_memory=True), (10**9, 700_000)
    case = model, "float32", memory, OPTIONS, steps, spare
    [roomy], [full] = on_ranks("train_as_if_large", 2, [case], tmp_path)
    assert roomy["recomputed"] == full["recomputed"] and full["recomputed"][:2] == [1, 1]
    assert 0 < full["recomputed"][2] < 1 and full["filled"] <= 0.85 and not full["kept"]
    assert_same_state(full["state"], state(in_one_process(model, OPTIONS, steps)[0]))
