"""The multiple-choice verifier."""

from sgpo_core.rewards.extract import final_answer


def chosen_letters(completion: str, mode: str) -> str | None:
    return final_answer(completion, mode)


def gold_letters(gold: str) -> str | None:
    return gold
