"""Finds the data files that a run's reward functions read, but that are in no key. It loads no model."""

from contextlib import suppress

from sgpo_core.config.data import ProblemSource
from sgpo_core.errors import SgpoError
from sgpo_core.pipeline.graded_rows import origin_of
from sgpo_core.pipeline.setup import Setup
from sgpo_core.problems import load_problems, training_by_name
from sgpo_core.problems.sources.files import is_hub_name
from sgpo_core.rewards.grade import Attempt
from sgpo_core.rewards.grader import Grader
from sgpo_core.stages.cache import Cache

_PROBLEMS = 4
_STAND_IN = Attempt("1", "1", problem="What is 1?")


def unkeyed_files(setup: Setup, cache: Cache) -> list[str]:
    """Each function is loaded, and asked about a few made-up answers. The user is told how to add its files."""
    data, graders = setup.settings.data, dict[Grader, None]()
    trained_on = training_by_name(data).values()
    for source in (*trained_on, *data.eval_sources()):
        verifiers = (setup.verifier(source), *(setup.added_functions.values() if source in trained_on else ()))
        if own := [cache.workers.grader(verifier) for verifier in verifiers if verifier.function]:
            attempts = _attempts(setup, cache.workers.grader(verifiers[0]), source)
            for grader in own:
                # These answers are not the model's, so a failure on them shows nothing.
                with suppress(SgpoError):
                    for attempt in attempts:
                        grader.scores([attempt])[0].result()
            graders |= dict.fromkeys(own)
    for doubt in dict.fromkeys(filter(None, (grader.doubt for grader in graders))):
        cache.events.say(doubt)
    return sorted({file for grader in graders for file in grader.unkeyed_files})


def _attempts(setup: Setup, grader: Grader, source: ProblemSource) -> list[Attempt]:
    """Each gives its gold as the answer. A dry run downloads no data set."""
    if is_hub_name(source.path):
        return [_STAND_IN]
    needs = setup.needs(source, grader)
    read = load_problems(source, setup.settings.data.seed, grader.accepts_golds, grader.equal_golds, needs)
    attempts = []
    for row in read.problems.head(_PROBLEMS).to_dicts():
        gold, origin = row["answer"], origin_of(row, source.path, read.names, needs.prompt)
        attempts.append(Attempt(f"\\boxed{{{gold}}}", gold, True, row["columns"], row["problem"], origin))
    return attempts
