"""Guesses how an answer goes on, from earlier answers to its problem. One forward pass then checks all the guesses.

Tokens are spelled as one character each, so that searching among them is searching in a string.
"""

from collections.abc import Sequence

import numpy as np

MOST_ANSWERS = 8
"""To one problem. More of them add little."""
_START = "\0"
# Every code point from here on is a character, which is not so among the surrogates below it.
_FIRST_CHARACTER = 0xE000
_MATCH_LENGTHS, _MOST_VOTES = (8, 5, 3, 2, 1), 16


def spelled(tokens: Sequence[int]) -> str:
    """With a mark at its start, so that answers can be joined."""
    return _START + str((np.asarray(tokens, "<u4") + _FIRST_CHARACTER).tobytes(), "utf-32-le")


def character(token: int) -> str:
    return chr(token + _FIRST_CHARACTER)


def unspelled(answers: str) -> list[list[int]]:
    codes = (np.frombuffer(answer.encode("utf-32-le"), "<u4") for answer in answers.split(_START) if answer)
    return [(own - _FIRST_CHARACTER).tolist() for own in codes]


def newest(answers: str) -> str:
    return "".join(_START + answer for answer in answers.split(_START)[-MOST_ANSWERS:] if answer)


def split_newest(answers: str) -> tuple[str, str]:
    """The last answer, and the others."""
    others, _, answer = answers.rpartition(_START)
    return _START + answer, others


def draft(answer: str, corpus: str, most: int, least_chance: float = 0) -> list[int]:
    """The answer's next tokens, for as long as all of them together are likely enough to be right."""
    tokens, chance, context = list[int](), 1.0, answer[-max(_MATCH_LENGTHS) :]
    while len(tokens) < most:
        guess, own_chance = _guess(context, corpus)
        if (chance := chance * own_chance) <= least_chance:
            break
        tokens.append(ord(guess) - _FIRST_CHARACTER)
        context += guess
    return tokens


def passes_to_draw(answer: str, corpus: str, lengths: Sequence[int]) -> list[int]:
    """Replays a finished answer with drafts of each of these lengths. Its first token takes a pass of its own."""
    guessed = [_guess(answer[:end], corpus + answer[:end])[0] == answer[end] for end in range(2, len(answer) - 1)]
    runs = [len(run) for run in bytes(guessed).split(b"\0")]
    return [1 + sum(run // (length + 1) + 1 for run in runs) * (len(answer) > 2) for length in lengths]


def _guess(context: str, corpus: str) -> tuple[str, float]:
    """What most often follows the longest end of the context that the corpus has, and its chance to be right."""
    for length in _MATCH_LENGTHS:
        if votes := _followers(context[-length:], corpus):
            winner = max(votes, key=votes.count)
            # Fitted to a 1.5B model's answers, where one match of two tokens is right half of the time.
            return winner, votes.count(winner) / (len(votes) + 2 / length)
    return "", 0.0


def _followers(match: str, corpus: str) -> list[str]:
    """The newest first."""
    found, end = list[str](), len(corpus) - 1
    while len(found) < _MOST_VOTES and (start := corpus.rfind(match, 0, end)) >= 0:
        end = start + len(match) - 1
        if corpus[end + 1] != _START:
            found.append(corpus[end + 1])
    return found
