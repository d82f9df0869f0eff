"""`sgpo grade`: verdicts for a JSON Lines file of {answer, completion}."""

from argparse import ArgumentParser, Namespace
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from statistics import fmean
from typing import Any

from sgpo_core.commands.arguments import Output, is_recipe
from sgpo_core.commands.terminal import Shown, TerminalEvents
from sgpo_core.config.data import ProblemSource, Reading
from sgpo_core.config.load import load_settings
from sgpo_core.config.prompt import PromptSettings
from sgpo_core.config.reward import AddedFunction, RewardSettings
from sgpo_core.config.settings import Settings
from sgpo_core.errors import InputError
from sgpo_core.pipeline.graded_rows import read_graded
from sgpo_core.pipeline.setup import Setup
from sgpo_core.problems import benchmarks_by_name, training_by_name
from sgpo_core.problems.problem_set import Needs
from sgpo_core.report.tables import Table
from sgpo_core.rewards.code.grader import with_tests
from sgpo_core.rewards.grade import Attempt, Failure, Score, Verdict
from sgpo_core.rewards.grader import Grader
from sgpo_core.rewards.health import Health
from sgpo_core.rewards.verifier import Verifier

SHOWN_LINES = 20
_BARE, _PLAIN = PromptSettings(template="{problem}"), Reading()


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="[RECIPE] FILE", help="the answers, and a recipe to grade them by")
    parser.add_argument("--source", metavar="NAME", help="the recipe's source or benchmark that they answer")


def main(arguments: Namespace) -> Output:
    recipes, files = ([own for own in arguments.files if is_recipe(own) == kind] for kind in (True, False))
    if len(files) != 1 or len(recipes) > 1:
        raise InputError(
            'Give one file with lines like {"answer": "4", "completion": "Answer: 4"}, and one recipe at most.'
        )
    settings = load_settings(recipes[0] if recipes else Settings(), arguments.overrides)
    name, source, is_trained_on = _source(settings, arguments.source)
    applies = [own for own in settings.reward.functions if is_trained_on and name in (own.sources or [name])]
    verifier = Setup(settings).verifier(source).settings if recipes else settings.reward.verifier_only()
    if verifier.verifier == "agent":
        raise InputError(
            "An agent may score its own episodes, so `sgpo grade` cannot ask it about a text. If it returns texts, "
            "add --set reward.verifier=math. `sgpo doctor` plays one episode."
        )
    reward = RewardSettings(**verifier.model_dump(), functions=tuple(applies) if recipes else settings.reward.functions)
    result = grade_file(files[0], reward, settings.prompt_for(source), source, name if recipes else None)
    return result, shown(result)


def _source(settings: Settings, wanted: str | None) -> tuple[str, ProblemSource, bool]:
    """Its name, itself, and whether it is trained on."""
    training = training_by_name(settings.data)
    sources: dict[str, ProblemSource] = {**benchmarks_by_name(settings.data), **training}
    if (name := wanted or next(iter(training))) not in sources or (not wanted and len(training) > 1):
        raise InputError(f"Say which source these answers are for, with --source and one of: {', '.join(sources)}.")
    return name, sources[name], name in training


def grade_file(
    file: str,
    settings: RewardSettings,
    prompt: PromptSettings = _BARE,
    reading: Reading = _PLAIN,
    source: str | None = None,
) -> dict[str, Any]:
    with Grader(Verifier.find(settings)) as grader:
        grader.verify_setup()
        rows = read_graded(Path(file).expanduser(), _needs(grader, settings, prompt), reading, source)
        grades = grader.grade(attempts := [row.attempt for row in rows])
        if grader.doubt:
            TerminalEvents().say(grader.doubt)
        # Some failures are a result to show. Nothing but errors is a broken verifier.
        if {grade.verdict for grade in grades} - {Verdict.CUT_OFF, Verdict.NO_ANSWER} == {Verdict.ERROR}:
            Health(settings).check(grades)
    verdicts = [grade.verdict is Verdict.RIGHT for grade in grades]
    counts = Counter(grade.verdict for grade in grades)
    result: dict[str, Any] = {
        "verdicts": verdicts,
        "answers": [grade.answer for grade in grades],
        "counts": {
            verdict.value: counts[verdict]
            for verdict in Verdict
            if counts[verdict] or verdict is not Verdict.NOT_APPLICABLE
        },
        "first_error": next((grade.error for grade in grades if grade.error), None),
    }
    if grader.verifier.gives_numbers or grader.verifier.runs_programs:
        result["scores"] = [grade.score for grade in grades]
    if settings.functions:
        result["functions"] = {added.label: _scores(settings, added, attempts) for added in settings.functions}
    labelled = [
        (row.line, row.label, right) for row, right in zip(rows, verdicts, strict=True) if row.label is not None
    ]
    if labelled:
        result["agreement"] = {
            "labelled": len(labelled),
            "agreed": sum(label == right for _, label, right in labelled),
            "accepted_wrong_lines": [line for line, label, right in labelled if right and not label],
            "refused_right_lines": [line for line, label, right in labelled if label and not right],
        }
    return result


def _scores(settings: RewardSettings, added: AddedFunction, attempts: list[Attempt]) -> list[float | None]:
    """The answers to one problem are a group, and go in one call."""
    groups = defaultdict(list)
    for place, attempt in enumerate(attempts):
        groups[attempt.origin.record].append(place)
    with Grader(Verifier.find(settings.as_verifier(added), is_added=True)) as grader:
        grader.verify_setup()
        futures: dict[int, Future[Score]] = {}
        for places in groups.values():
            futures |= zip(places, grader.scores([attempts[place] for place in places]), strict=True)
        scores = [futures[place].result() for place in range(len(attempts))]
        if grader.doubt:
            TerminalEvents().say(grader.doubt)
    for failure in (score for score in scores if isinstance(score, Failure)):
        raise InputError(failure.message)
    return [score for score in scores if not isinstance(score, Failure)]


def shown(result: dict[str, Any]) -> Iterator[Shown]:
    total = len(result["verdicts"])
    rows = [(name.replace("_", " "), f"{count:,}", f"{count / total:.1%}") for name, count in result["counts"].items()]
    yield Table("Verdicts", ("verdict", "completions", "share"), rows)
    for name, scores in {"the verifier": result.get("scores", ()), **result.get("functions", {})}.items():
        if numbers := [score for score in scores if score is not None]:
            yield f"Scores of {name}: from {min(numbers):g} to {max(numbers):g}, with a mean of {fmean(numbers):.3f}."
    if result["first_error"]:
        yield f"First error: {result['first_error']!r}"
    if agreement := result.get("agreement"):
        agreed, labelled = agreement["agreed"], agreement["labelled"]
        yield f"Agrees with {agreed:,} of {labelled:,} labels ({agreed / labelled:.2%})."
        for key, what in (("accepted_wrong", "Accepted, labelled wrong"), ("refused_right", "Refused, labelled right")):
            if numbers := agreement[f"{key}_lines"]:
                more = f" and {len(numbers) - SHOWN_LINES:,} more" if len(numbers) > SHOWN_LINES else ""
                yield f"{what}: lines {', '.join(map(str, numbers[:SHOWN_LINES]))}{more}"


def _needs(grader: Grader, settings: RewardSettings, prompt: PromptSettings) -> Needs:
    if grader.verifier.kind.needs_an_episode:
        raise InputError("An environment scores its own episodes, so `sgpo grade` cannot ask it about a text.")
    added = (Verifier.find(settings.as_verifier(own), is_added=True) for own in settings.functions)
    reads_gold = any(verifier.reads_gold for verifier in (grader.verifier, *added))
    needs = Needs(prompt, gold=not grader.reads_rows, whole_rows=True, reads_gold=reads_gold)
    return with_tests(needs, grader.settings) if grader.verifier.runs_programs else needs
