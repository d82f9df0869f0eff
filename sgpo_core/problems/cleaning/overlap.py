"""Finding benchmark problems in a training set.

Texts are compared as runs of whole sentences, so "What is 3 + 4?" is not found in "What is 3 + 4 * 5?".
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

import polars as pl

from sgpo_core.problems.prompts.instructions import unwrapped

_BREAK = re.compile(
    r"""[?\n。"“”`]|\.(?!\d)|:(?!\s?\d)|(?<=[a-z]):|(?<=[a-z]{2})!|</?[a-z_]{2,}>|<\|\w+\|>|\*\*(?!\s?\d)"""
)
_LAYOUT = re.compile(r"\\(?:left|right|displaystyle|q?quad)\b|\\[()\[\],;! ]|[$,~'’]")
_SPELLINGS = {"\\dfrac": "\\frac", "\\tfrac": "\\frac", "−": "-", "×": "*", "\\times": "*", "\\cdot": "*"}
_DOTS = re.compile(r"\\[cl]?dots[bc]?")
_LONE_GROUP = re.compile(r"\{\s*(\w+)\s*\}")
_TOKEN = re.compile(r"\\?[a-z]+|\d*\.\d+|\d+|\S")
_MATHEMATICS = re.compile(r"[\d=+^\\]")
_ABOUT_THE_TASK = re.compile(r"\b(?:answer|response|steps?|problem|question|words|boxed)\b")

# A text of this many tokens is a problem by itself, whatever stands around it. "Find x." is not.
_DISTINCTIVE_TOKENS = 16
_PREFIX = 2 * _DISTINCTIVE_TOKENS  # characters; a token and its space take two or more

Sentences = list[str]


def find_overlap(train: pl.DataFrame, benchmark_texts: Sequence[str]) -> list[str]:
    """The ids of the training problems that are, or hold, a benchmark problem. Either side may be wrapped."""
    if not benchmark_texts:
        return []
    problems = [_sentences(text) for text in train["problem"]]
    benchmarks = [_sentences(text) for text in benchmark_texts]
    problem_index, benchmark_index = _Index(problems), _Index(benchmarks)
    in_benchmarks = {text for each in benchmarks for text, rest in problem_index.inside(each) if _is_wrapper(rest)}
    return [
        problem_id
        for problem_id, problem in zip(train["problem_id"], problems, strict=True)
        if "".join(problem) in in_benchmarks
        or benchmark_index.has_distinctive(problem)
        or any(_is_wrapper(rest) for _, rest in benchmark_index.inside(problem))
    ]


def _sentences(text: str) -> Sentences:
    """Each sentence as its tokens with a space after each; case, spacing and LaTeX's layout are gone."""
    text = _LAYOUT.sub(" ", unicodedata.normalize("NFC", unwrapped(text)).lower())
    text = _DOTS.sub("…", text)
    for spelling, usual in _SPELLINGS.items():
        text = text.replace(spelling, usual)
    sentences = map(_TOKEN.findall, _BREAK.split(_LONE_GROUP.sub(r" \1 ", text)))
    return [" ".join(tokens) + " " for tokens in sentences if tokens]


def _is_wrapper(sentences: Sentences) -> bool:
    return all(_ABOUT_THE_TASK.search(each) or not _MATHEMATICS.search(each) for each in sentences)


class _Index:
    """Texts by their first characters and their lengths, so a search costs about one look-up a sentence."""

    def __init__(self, texts: list[Sentences]) -> None:
        self.texts = {"".join(sentences) for sentences in texts if sentences}
        self.lengths: dict[str, set[int]] = defaultdict(set)
        for text in self.texts:
            self.lengths[text[:_PREFIX]].add(len(text))
        self.short = {len(text) for text in self.texts if len(text) < _PREFIX}

    def has_distinctive(self, sentences: Sentences) -> bool:
        """Whether a long known text ends one of these sentences. It may start at any token."""
        whole = "".join(sentences)
        ends = set(accumulate(map(len, sentences)))
        for start in accumulate((len(token) + 1 for token in whole.split()), initial=0):
            for length in self.lengths.get(whole[start : start + _PREFIX], ()):
                text = whole[start : start + length] if start + length in ends else ""
                if text in self.texts and text.count(" ") >= _DISTINCTIVE_TOKENS:
                    return True
        return False

    def inside(self, sentences: Sentences) -> Iterator[tuple[str, Sentences]]:
        """Each known text that is a run of these sentences, with the sentences around it."""
        whole = "".join(sentences)
        sentence_at = {offset: index for index, offset in enumerate(accumulate(map(len, sentences), initial=0))}
        for start, first in sentence_at.items():
            for length in (*self.short, *self.lengths.get(whole[start : start + _PREFIX], ())):
                if start + length in sentence_at and (text := whole[start : start + length]) in self.texts:
                    yield text, sentences[:first] + sentences[sentence_at[start + length] :]
