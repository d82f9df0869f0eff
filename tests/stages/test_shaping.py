"""Rewards as a weighted sum."""

import polars as pl
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForSequenceClassification

from sgpo_core.config.reward import RewardSettings
from sgpo_core.errors import InputError
from sgpo_core.modeling.model import ModelSpec
from sgpo_core.modeling.reward_model import RewardModel
from sgpo_core.rewards.grade import Grade, Verdict
from sgpo_core.rl.trajectory import Problem, Trajectory
from sgpo_core.stages.shaping import rewards_of
from support.runs import all_steps, made, run, stage_path
from support.tiny import ARCHITECTURES, VOCABULARY, tokenizer


def save_classifier(folder, kind="llama", **changes):
    shape = ARCHITECTURES["llama" if kind == "llama" else "gpt2"][1] | {"intermediate_size": 96}
    config = AutoConfig.for_model(
        kind, **shape | {"vocab_size": VOCABULARY, "initializer_range": 0.2, "num_labels": 1} | changes
    )
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("settings", "right", "tokens", "expected"),
    [
        ({}, True, 100, 1),
        ({"overlong_tokens": 20}, True, 80, 1),
        ({"overlong_tokens": 20}, True, 85, 0.75),
        ({"overlong_tokens": 20, "overlong_weight": 0.5}, False, 100, -0.5),
        ({"length_weight": 0.5}, True, 40, 0.8),
        ({"length_weight": 0.5}, False, 40, 0),
        ({"length_weight": 0.5, "length_by_ease": True}, True, 40, 0.95),
        ({"model": "m", "model_weight": 0.1, "verifier_weight": 2}, True, 40, 2.3),
    ],
)
def test_the_parts_add_up(settings, right, tokens, expected):
    score = 3.0 * ("model" in settings)
    answer = Trajectory(Problem("a", []), mask=(True,) * tokens, grade=Grade(Verdict.of(right), None))
    parts = rewards_of(answer, RewardSettings(**settings), 100, pass_rate=0.25, model_score=score)
    assert sum(parts.values()) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("llama", {"pad_token_id": VOCABULARY - 1}), ("llama", {"pad_token_id": None}), ("bert", {"num_labels": 2})],
)
def test_a_batch_scores_as_its_rows_do_alone(tmp_path, kind, changes):
    folder = save_classifier(tmp_path, kind, **changes)
    plain = AutoModelForSequenceClassification.from_pretrained(folder, attn_implementation="eager")
    rows = [[1, 2, 3], [4] * 20, [5, 6, 7, 8, 9], [1, 2, 3]]
    judge = RewardModel(ModelSpec(str(folder)), 64)
    judge._model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        scores, flops = judge.scores([{"input_ids": row} for row in rows])
    logits = [plain(torch.tensor([row])).logits[0].tolist() for row in rows]
    assert scores == pytest.approx([own[-1] - sum(own[:-1]) for own in logits], abs=1e-4)
    assert flops == pytest.approx(counter.get_total_flops(), rel=0.05)


def test_shaping_changes_training_alone_and_is_counted(recipe, finished, tmp_path):
    judge = save_classifier(tmp_path / "judge")
    plain = run(recipe, finished)
    shaped = run(recipe, finished, f"reward.model={judge}", "reward.model_weight=0.1", "reward.length_weight=0.3")
    assert not any(name.startswith(("profile", "plan", "evaluate-base")) for name in made(shaped))
    before, after = all_steps(plain).row(0, named=True), all_steps(shaped).row(0, named=True)
    assert after["accuracy"] == before["accuracy"] == before["reward"] != after["reward"]
    grades = pl.read_parquet(stage_path(shaped, "evaluate-final-test") / "grades.parquet")
    assert shaped["scores"][-1]["avg"] == pytest.approx((grades["verdict"] == "right").mean())

    moved = judge.rename(tmp_path / "moved")
    again = run(recipe, finished, f"reward.model={moved}", "reward.model_weight=0.1", "reward.length_weight=0.3")
    assert made(again) == {"report"}, "which names the model"


def test_a_reward_model_alone_is_learned_from_on_two_ranks_as_on_one(recipe, finished, tmp_path, ray):
    judged = [f"reward.model={save_classifier(tmp_path / 'judge')}", "reward.verifier_weight=0", "plan.strategy=grpo"]
    one = all_steps(run(recipe, finished, *judged, "plan.epochs=2"))
    assert one["reward"][-4:].mean() > one["reward"][:4].mean() + 0.2
    two = all_steps(
        run(recipe, tmp_path / "two", *judged, "resources.cpu_ranks=2", "train.max_steps=2", "data.eval=[]")
    )
    assert two["reward"].to_list() == pytest.approx(one["reward"][:2].to_list(), abs=1e-5)


def test_the_ledger_counts_the_reward_model(recipe, finished, tmp_path):
    # With an entropy bonus every rollout is trained on, so both first steps do the same work but for the judge's.
    step = ["train.entropy=0.01", "train.max_steps=1", "data.eval=[]"]
    plain, judged = (
        run(recipe, finished, *step, *more) for more in ([], [f"reward.model={save_classifier(tmp_path / 'j')}"])
    )
    assert judged["flops"]["executed"] > plain["flops"]["executed"]
    assert judged["flops"]["paper"] == plain["flops"]["paper"]


def test_a_reward_model_that_cannot_judge_is_named(recipe, finished, tmp_path):
    with pytest.raises(InputError, match="is not a sequence classifier"):
        run(recipe, tmp_path / "new", f"reward.model={recipe.with_name('model')}")
    with pytest.raises(InputError, match="reads 3 tokens, which leaves no room"):
        run(recipe, tmp_path / "new", f"reward.model={save_classifier(tmp_path / 'least', max_position_embeddings=3)}")
    assert not (tmp_path / "new" / "shard").exists()
    with pytest.raises(InputError, match="reads 4 tokens, and a problem with its answer has"):
        run(recipe, finished, f"reward.model={save_classifier(tmp_path / 'short', max_position_embeddings=4)}")
