"""Problems: find a source's files, read and clean their rows, and render prompts."""

from sgpo_core.problems.identity import fingerprint, source_name
from sgpo_core.problems.loading import load_pairs, load_problems
from sgpo_core.problems.overlap import find_overlap
from sgpo_core.problems.problem_set import ProblemSet
from sgpo_core.problems.prompts import messages_for, with_prompts
from sgpo_core.problems.subset import take

__all__ = [
    "ProblemSet",
    "find_overlap",
    "fingerprint",
    "load_pairs",
    "load_problems",
    "messages_for",
    "source_name",
    "take",
    "with_prompts",
]
