"""The parts of a training reward, by name and with their weights."""

from sgpo_core.config.reward import RewardSettings


def rewards_of(
    settings: RewardSettings, max_tokens: int, *, right: bool, tokens: int, pass_rate: float, model_score: float
) -> dict[str, float]:
    rewards = {"verifier": settings.verifier_weight * right}
    if settings.length_weight:
        strength = settings.length_weight * (pass_rate if settings.length_by_ease else 1)
        rewards["length"] = -strength * tokens / max_tokens if right else 0.0
    if settings.model:
        rewards["model"] = settings.model_weight * model_score
    if span := settings.overlong_tokens:
        # DAPO's: nothing until `span` tokens before the limit, then rising evenly to 1.
        rewards["overlong"] = -settings.overlong_weight * (max(0, tokens - (max_tokens - span)) / span)
    return rewards
