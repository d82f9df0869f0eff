"""Our gradients against TRL's loss on the same batch, on the second update so that clipping acts."""

import pytest
import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

from sgpo_core.training.objectives import OBJECTIVES
from support.learners import assert_gradient, make_learner
from support.plain import on_policy, plain_model

# TRL is given our advantages: its own divide by the sample deviation, where the paper has the population's.
TRL_OPTIONS = {
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "grpo": {"loss_type": "grpo"},
    "dr_grpo": {"loss_type": "dr_grpo"},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
    "rloo": {},
}


def as_trl_batch(groups, objective):
    rows = [(group.prompt, rollout) for group in groups for rollout in group.rollouts]

    def padded(lists, side="right"):
        return pad_sequence([torch.tensor(values) for values in lists], batch_first=True, padding_side=side)

    old = padded(rollout.logprobs for _, rollout in rows)
    return {
        "prompt_ids": padded((prompt for prompt, _ in rows), "left"),
        "prompt_mask": padded(([1] * len(prompt) for prompt, _ in rows), "left"),
        "completion_ids": padded(rollout.tokens for _, rollout in rows),
        "completion_mask": padded([1] * len(rollout.tokens) for _, rollout in rows),
        "advantages": torch.tensor([each for group in groups for each in OBJECTIVES[objective].advantage(group)]),
        "num_items_in_batch": torch.tensor(float(sum(len(rollout.tokens) for _, rollout in rows))),
        "old_per_token_logps": old,
        "ref_per_token_logps": old,
        "old_logps": old.sum(1),
    }


@pytest.mark.parametrize(("objective", "kl"), [*((name, 0.0) for name in TRL_OPTIONS), ("grpo", 0.3)])
def test_the_gradient_is_that_of_trls_loss(tiny, tmp_path, objective, kl):
    folder = tiny("qwen2")
    model, tokenizer = plain_model(folder), AutoTokenizer.from_pretrained(folder)
    groups = on_policy(model)
    once, twice = (make_learner(folder, objective=objective, lr=2e-3, kl=kl, updates_per_batch=n) for n in (1, 2))
    once.update(groups, 1)
    twice.update(groups, 1)
    model.load_state_dict(dict(once.weights()))

    config, trainer = (RLOOConfig, RLOOTrainer) if objective == "rloo" else (GRPOConfig, GRPOTrainer)
    options = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False, "beta": kl}
    options |= {"use_bias_correction_kl": False} if kl else {}
    arguments = config(str(tmp_path), max_completion_length=32, **options, **TRL_OPTIONS[objective])
    rows = Dataset.from_dict({"prompt": ["1"] * 8})
    peer = trainer(model, lambda **_: [], arguments, rows, processing_class=tokenizer)
    model.eval()
    assert_gradient(twice, model, peer._compute_loss(model, as_trl_batch(groups, objective)))
