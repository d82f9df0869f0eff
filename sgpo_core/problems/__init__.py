"""Problems: find a source's files, read and clean their rows, and render prompts."""

from sgpo_core.problems.cleaning.overlap import find_overlap
from sgpo_core.problems.cleaning.subset import take
from sgpo_core.problems.identity import fingerprint, source_name
from sgpo_core.problems.loading import load_pairs, load_problems
from sgpo_core.problems.problem_set import ProblemSet
from sgpo_core.problems.prompts.render import messages_for, with_prompts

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
