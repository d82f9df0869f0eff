"""Tells whether training had anything to learn from, and if not, why."""

import polars as pl

from sgpo_core.config.reward import RewardSettings
from sgpo_core.config.train import BASELINE_FREE, TrainSettings


def why_no_signal(steps: pl.DataFrame, train: TrainSettings, reward: RewardSettings) -> str | None:
    """None if any group of these steps had a signal."""
    return None if len(steps) and _had_signal(steps, train, reward) else _cause(steps)


def _had_signal(steps: pl.DataFrame, train: TrainSettings, reward: RewardSettings) -> bool:
    """A gradient alone does not tell: KL, entropy and some objectives give one whatever the rewards are."""
    mixed, gradient, accuracy = steps.select(
        pl.col("mixed_groups", "grad_norm", "accuracy").cast(pl.Float64).sum()
    ).row(0)
    shaped = reward.model or reward.length_weight or reward.overlong_tokens
    needs_no_contrast = train.objective in BASELINE_FREE and (accuracy or reward.functions)
    taught = "taught_tokens" in steps.columns and steps["taught_tokens"].sum()
    return bool(mixed or taught or (gradient and (shaped or needs_no_contrast)))


def _cause(steps: pl.DataFrame) -> str:
    if steps.is_empty():
        return "the strategy sampled no problem."
    cut_offs, accuracy = steps.select(pl.col("cut_offs", "accuracy").cast(pl.Float64).mean()).row(0)
    if cut_offs >= 0.5:
        return f"{cut_offs:.0%} of the answers were cut off. Raise sampling.max_tokens, or set sampling.stop."
    if accuracy is None:
        return "the verifier scored no answer. It returned None for them, or failed."
    if accuracy == 0:
        return "every answer was wrong. Try the verifier with `sgpo grade`, or use easier problems or partial credit."
    if accuracy == 1:
        return "every answer was right. Check that the verifier can say no, or use harder problems."
    return (
        f"within each group all answers earned the same reward, at a mean accuracy of {accuracy:.2f}. Check that the "
        "rewards depend on the answer, or raise sampling.temperature or the group size."
    )
