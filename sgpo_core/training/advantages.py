"""How much better than expected each rollout, or each token, did."""

from statistics import fmean, pstdev

from sgpo_core.training.groups import Group


def centred(group: Group) -> list[float]:
    # Tested exactly, since the mean of equal floats can be off by a rounding error.
    if min(group.rewards) == max(group.rewards):
        return [0.0] * len(group.rewards)
    mean = fmean(group.rewards)
    return [reward - mean for reward in group.rewards]


def standardised(group: Group) -> list[float]:
    """By the population's deviation: one success among G gets sqrt(G - 1)."""
    deviation = pstdev(group.rewards)
    return [advantage and advantage / deviation for advantage in centred(group)]


def leave_one_out(group: Group) -> list[float]:
    size = len(group.rewards)
    return [advantage and advantage * size / (size - 1) for advantage in centred(group)]


def successes_only(group: Group) -> list[float]:
    return [float(success) for success in group.successes]


def standardised_successes(group: Group) -> list[float]:
    return [advantage * success for advantage, success in zip(standardised(group), group.successes, strict=True)]


def signs(group: Group) -> list[float]:
    return [1.0 if success else -1.0 for success in group.successes]


def generalised(values: list[float], reward: float, decay: float) -> list[float]:
    """GAE for one rollout that is rewarded at its end, with no discount."""
    advantages, running, following = [], 0.0, reward
    for value in reversed(values):
        running = following - value + decay * running
        advantages.append(running)
        following = value
    return advantages[::-1]
