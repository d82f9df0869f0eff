"""A training reward as the weighted sum of its parts."""

from sgpo_core.config.reward import RewardSettings


def overlong_penalty(tokens: int, max_tokens: int, span: int) -> float:
    """DAPO's: nothing until `span` tokens before the limit, then rising evenly to 1."""
    return max(0, tokens - (max_tokens - span)) / span


def reward_of(
    settings: RewardSettings, max_tokens: int, *, right: bool, tokens: int, pass_rate: float, model_score: float
) -> float:
    reward = settings.model_weight * model_score
    if right:
        strength = settings.length_weight * (pass_rate if settings.length_by_ease else 1)
        reward += settings.verifier_weight - strength * tokens / max_tokens
    if settings.overlong_tokens:
        reward -= settings.overlong_weight * overlong_penalty(tokens, max_tokens, settings.overlong_tokens)
    return reward
