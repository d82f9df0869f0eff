"""A verifier as a run found it, with all that can change its verdicts."""

from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

from sgpo_core.config.reward import BUILT_IN_VERIFIERS, RULE_VERIFIERS, VerifierSettings
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.plugins import UserFunction
from sgpo_core.problems.sources import gym

# Raise one with any change that can alter its verdicts or normal forms. Stored samples are then graded again.
RULES = {"math": 2, "choice": 2}
FIRST_RULES = 1


@dataclass(frozen=True)
class Verifier:
    settings: VerifierSettings
    function: UserFunction | None = None
    is_added: bool = False
    """Whether it is one of reward.functions, which run as a verifier does."""

    @classmethod
    def find(cls, settings: VerifierSettings, is_added: bool = False) -> "Verifier":
        found = cls(settings, None, is_added)
        if settings.verifier in BUILT_IN_VERIFIERS:
            return found
        return replace(found, function=UserFunction.find(settings.verifier, found.setting))

    @property
    def setting(self) -> str:
        return "reward.functions" if self.is_added else "reward.verifier"

    @property
    def label(self) -> str:
        return f"{self.setting} = {self.settings.verifier}"

    @property
    def has_rules(self) -> bool:
        """Whether it compares an answer with the gold by rules of ours, which can also check the golds."""
        return self.settings.verifier in RULE_VERIFIERS

    @property
    def gives_numbers(self) -> bool:
        return self.function is not None or self.settings.verifier in ("judge", "environment")

    @property
    def runs_programs(self) -> bool:
        return self.settings.verifier == "code"

    @property
    def rules(self) -> int:
        return RULES.get(self.settings.verifier, FIRST_RULES)

    def identity(self) -> dict[str, Any]:
        """For keys."""
        settings = self.settings
        identity = {"rules": self.rules, **settings.model_dump(include={"verifier", "extract", "grade_cut_off"})}
        if settings.verifier not in ("choice", "judge", "environment"):
            # Raising a limit must regrade the answers that ran into it.
            identity |= settings.model_dump(include={"timeout_seconds", "memory_mb"})
        if settings.verifier == "math":
            identity["math_verify"] = version("math-verify")
        if self.runs_programs:
            identity |= {"code": settings.code.model_dump(), "sandbox": settings.sandbox.identity()}
        if settings.verifier == "gym":
            identity["reasoning_gym"] = gym.installed_version()
        if settings.verifier == "judge":
            identity["judge"] = settings.judge.identity()
        if settings.changed("score_range") and self.gives_numbers:
            identity["score_range"] = list(settings.score_range)
        if settings.chat is not None and self.function:
            identity["chat"] = settings.chat
        return identity | ({"verifier": self.function.name, "source": self.function.digest} if self.function else {})

    def require_unchanged(self) -> None:
        with suppress(InputError):
            if self.function is None or self.function.is_unchanged():
                return
        raise SgpoError(
            f"{self.label} changed during the run, so nothing more is stored. "
            "Restore it to resume, or run the same command to use it as it is now."
        )
