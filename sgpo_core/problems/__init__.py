"""Problems: find a source's files, read and clean their rows, and render prompts."""

from sgpo_core.problems.cleaning.overlap import find_overlap
from sgpo_core.problems.cleaning.subset import take
from sgpo_core.problems.identity import benchmarks_by_name, fingerprint, source_name, training_by_name
from sgpo_core.problems.loading import load_pairs, load_problems
from sgpo_core.problems.problem_set import Needs, ProblemSet
from sgpo_core.problems.prompts.render import messages_for, prefill_for, with_prompts

__all__ = [
    "Needs",
    "ProblemSet",
    "benchmarks_by_name",
    "find_overlap",
    "fingerprint",
    "load_pairs",
    "load_problems",
    "messages_for",
    "prefill_for",
    "source_name",
    "take",
    "training_by_name",
    "with_prompts",
]
