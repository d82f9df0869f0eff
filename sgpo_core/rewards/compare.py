"""Compares an answer with the gold."""


def normal_form(answer: str) -> str:
    return answer.strip()


def decide(gold: str, answer: str) -> bool | None:
    return gold.strip() == answer.strip()
