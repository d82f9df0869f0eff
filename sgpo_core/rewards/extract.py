"""Finds a completion's final answer."""

import re


def final_answer(completion: str, mode: str) -> str | None:
    found = re.findall(r"\\boxed\{(.+)\}", completion) or re.findall(r"-?\d+", completion)
    return found[-1] if found else None
