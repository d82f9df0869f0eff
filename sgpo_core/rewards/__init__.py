"""Rewards: find a completion's final answer and judge it against the gold."""

from sgpo_core.rewards.grade import Attempt, Grade, Verdict
from sgpo_core.rewards.grader import Grader
from sgpo_core.rewards.identity import verifier_identity

__all__ = ["Attempt", "Grade", "Grader", "Verdict", "verifier_identity"]
