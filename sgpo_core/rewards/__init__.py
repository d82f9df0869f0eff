"""Rewards: find a completion's final answer and judge it against the gold."""
