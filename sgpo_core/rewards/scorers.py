"""The kinds of verifiers."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import lru_cache
from importlib.metadata import version
from typing import Any

from sgpo_core.config.reward import VerifierSettings
from sgpo_core.cores import usable_cores
from sgpo_core.errors import InputError
from sgpo_core.problems.sources import gym
from sgpo_core.rewards.choice import chosen_letters, gold_letters
from sgpo_core.rewards.code.grader import CodeGrader
from sgpo_core.rewards.grade import Attempt, Failure, Grade, Origin, Score, Verdict, done, metrics_of
from sgpo_core.rewards.math.compare import decide, normal_form
from sgpo_core.rewards.math.extract import final_answer, reply_of
from sgpo_core.rewards.math.question import is_unworked
from sgpo_core.rewards.pool import Pool
from sgpo_core.rewards.scorer import Scorer, ScorerOptions, voting_form

REMEMBERED_ANSWERS = 2**16
# Raising a limit must regrade the answers that ran into it.
_LIMITS = {"timeout_seconds", "memory_mb"}


class Pooled(Scorer):
    """It asks worker processes, which can be killed."""

    loader: str | None = None
    """The function that sets a worker up, unless that runs a user's."""

    def __init__(self, options: ScorerOptions) -> None:
        super().__init__(options)
        self._pool = Pool(options, self.loader)

    def close(self) -> None:
        self._pool.close()


class Numeric(Scorer):
    """It gives a number for the whole completion."""

    gives_numbers = True

    def submit(self, attempt: Attempt) -> Future[Grade]:
        answer = final_answer(attempt.whole_answer, self.settings.extract, attempt.problem)
        # Where a task marks no answer, equal texts vote together.
        whole = voting_form(attempt.whole_answer) if self.reads_rows else None
        return self.graded(self.scores([attempt])[0], normal_form(answer) if answer else whole)


class Math(Pooled):
    rules, has_rules, loader = 3, True, "sgpo_core.rewards.math.algebra:load"

    def __init__(self, options: ScorerOptions) -> None:
        super().__init__(options)
        # Remembering futures, not grades, also covers repeats that come while the first is still being judged.
        self._compare_once = lru_cache(REMEMBERED_ANSWERS)(self._compare)

    @classmethod
    def identity(cls, settings: VerifierSettings) -> dict[str, Any]:
        return settings.model_dump(include=_LIMITS) | {"math_verify": version("math-verify")}

    def submit(self, attempt: Attempt) -> Future[Grade]:
        if not (answer := final_answer(attempt.whole_answer, self.settings.extract, attempt.problem)):
            return _unanswered(attempt)
        if attempt.problem and is_unworked(answer, attempt.gold, attempt.problem):
            return done(Grade(Verdict.WRONG, normal_form(answer)))
        return self._compare_once(attempt.gold, answer)

    def _compare(self, gold: str, answer: str) -> Future[Grade]:
        if (right := decide(gold, answer)) is not None:
            return done(Grade(Verdict.of(right), normal_form(answer)))
        return self.graded(self._pool.submit([(gold, answer)], f"the gold {gold[:80]!r}")[0], normal_form(answer))


class Choice(Scorer):
    rules, has_rules = 3, True

    def submit(self, attempt: Attempt) -> Future[Grade]:
        if not (letters := chosen_letters(attempt.whole_answer, self.settings.extract, attempt.problem)):
            return _unanswered(attempt)
        return done(Grade(Verdict.of(letters == gold_letters(attempt.gold)), letters))


class Gym(Pooled):
    rules, loader = 2, "sgpo_core.rewards.gym:load"

    @classmethod
    def identity(cls, settings: VerifierSettings) -> dict[str, Any]:
        return settings.model_dump(include=_LIMITS) | {"reasoning_gym": gym.installed_version()}

    def submit(self, attempt: Attempt) -> Future[Grade]:
        # Of several tags, the earlier ones may be quotes of the instruction.
        _, opened, rest = reply_of(attempt.whole_answer, attempt.problem).rpartition("<answer>")
        tagged = rest.partition("</answer>")[0].strip() if opened else None
        if not (answer := tagged or final_answer(attempt.whole_answer, self.settings.extract, attempt.problem)):
            return _unanswered(attempt)
        return self.graded(self._pool.submit([(answer, attempt.origin.record)], attempt.described)[0], answer)


class Code(Scorer):
    rules, runs_programs = 2, True

    def __init__(self, options: ScorerOptions) -> None:
        super().__init__(options)
        self._programs = CodeGrader(options.settings, options.workers or usable_cores())
        self.lowest = self._programs.lowest

    @classmethod
    def identity(cls, settings: VerifierSettings) -> dict[str, Any]:
        return {"code": settings.code.model_dump(), "sandbox": settings.sandbox_identity()}

    def submit(self, attempt: Attempt) -> Future[Grade]:
        return self._programs.submit(attempt)

    def verify_setup(self) -> None:
        self._programs.verify_setup()

    def close(self) -> None:
        self._programs.close()

    @property
    def doubt(self) -> str | None:
        return self._programs.doubt


class Judged(Numeric):
    rules = 2

    def __init__(self, options: ScorerOptions) -> None:
        # The client takes a second to import.
        from sgpo_core.rewards.judge import Judge

        super().__init__(options)
        self._judge = Judge(options.settings.judge, options.verdicts, gives_up=options.settings.max_failure_share < 1)

    @classmethod
    def identity(cls, settings: VerifierSettings) -> dict[str, Any]:
        return {"judge": settings.judge.identity(), "score_range": list(settings.score_range)}

    def scores(self, attempts: Sequence[Attempt]) -> Sequence[Future[Score]]:
        return self._judge.submit(attempts)

    def verify_setup(self) -> None:
        self._judge.require_key()

    def close(self) -> None:
        self._judge.close()


class EpisodeReward(Scorer):
    """The environment has scored the episode itself."""

    rules, gives_numbers, needs_an_episode = 1, True, True

    @classmethod
    def identity(cls, settings: VerifierSettings) -> dict[str, Any]:
        return {"score_range": list(settings.score_range)}

    def submit(self, attempt: Attempt) -> Future[Grade]:
        return done(self.grade_of(attempt.outcome, voting_form(attempt.completion)))


class AgentsResult(Math):
    """An agent's number is its reward, and its text is compared with the gold."""

    has_rules, gives_numbers, needs_an_episode = False, True, True

    @classmethod
    def identity(cls, settings: VerifierSettings) -> dict[str, Any]:
        return super().identity(settings) | EpisodeReward.identity(settings)

    def submit(self, attempt: Attempt) -> Future[Grade]:
        outcome: Score = attempt.outcome
        if isinstance(outcome, float):
            if not (self.settings.chose("score_range") or 0 <= outcome <= 1):
                outcome = Failure(
                    f"the agent returned {outcome:g}. Return an answer as text, or set reward.score_range for rewards."
                )
        elif not (attempt.finished or self.settings.grade_cut_off):
            return done(Grade(Verdict.CUT_OFF, None, score=self.lowest))
        elif self.settings.chose("score_range"):
            outcome = Failure("the agent returned a text, but reward.score_range is for the rewards that it returns.")
        elif attempt.gold:
            return super().submit(attempt)
        else:
            outcome = Failure(f"the agent returned a text, but {attempt.described} has no gold to compare it with.")
        return done(self.grade_of(outcome, voting_form(attempt.completion)))


class NoVerifier(Scorer):
    """For problems on which only a teacher or added functions have a say."""

    rules, scores_nothing = 1, True

    def submit(self, attempt: Attempt) -> Future[Grade]:
        return done(Grade(Verdict.NOT_APPLICABLE, None))


class Function(Pooled, Numeric):
    """A user's own."""

    rules = 2

    def __init__(self, options: ScorerOptions) -> None:
        super().__init__(options)
        self._right_scores: set[float] = set()
        self._function = options.function

    @classmethod
    def identity(cls, settings: VerifierSettings) -> dict[str, Any]:
        return settings.model_dump(include={*_LIMITS, "chat"}) | {"score_range": list(settings.score_range)}

    def grade_of(self, score: Score, answer: str | None) -> Grade:
        """On a scale of ten, the default range would call an answer with one point right."""
        grade = super().grade_of(score, answer)
        if grade.verdict is Verdict.RIGHT and not self.settings.chose("score_range"):
            self._right_scores.add(round(grade.reward, 6))
            if len(seen := sorted(self._right_scores)) > 1:
                raise InputError(
                    f"{self.settings.verifier} gave both {seen[0]:g} and {seen[-1]:g}, so it is unclear which score "
                    "is right. Set reward.score_range to the scores of a wholly wrong and of a right answer."
                )
        return replace(grade, metrics=metrics_of(score))

    def scores(self, attempts: Sequence[Attempt]) -> Sequence[Future[Score]]:
        problem = attempts[0].described
        if not self.reads_rows:
            attempts = [replace(each, origin=Origin(), tokens=(), dialogue=None) for each in attempts]
        return self._pool.submit(attempts, problem)

    def verify_setup(self) -> None:
        self._pool.traits()

    @property
    def reads_rows(self) -> bool:
        return bool(self._pool.traits()["by_name"])

    @property
    def unkeyed_files(self) -> list[str]:
        return sorted(self._pool.opened.copy())

    @property
    def doubt(self) -> str | None:
        return self._function.how_to_add(files) if self._function and (files := self.unkeyed_files) else None


BUILT_IN: dict[str, type[Scorer]] = {
    "math": Math,
    "choice": Choice,
    "code": Code,
    "gym": Gym,
    "judge": Judged,
    "environment": EpisodeReward,
    "agent": AgentsResult,
    "none": NoVerifier,
}


def _unanswered(attempt: Attempt) -> Future[Grade]:
    return done(Grade(Verdict.NO_ANSWER if attempt.finished else Verdict.CUT_OFF, None))
