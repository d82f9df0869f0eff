"""A verifier as a run found it, with all that can change its verdicts."""

from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from sgpo_core.config.reward import BUILT_IN_VERIFIERS, VerifierSettings
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.plugins import UserFunction

# Raise one with any change that can alter its verdicts or normal forms. Stored samples are then graded again.
RULES = {"math": 2, "choice": 2}
FIRST_RULES = 1


@dataclass(frozen=True)
class Verifier:
    settings: VerifierSettings
    function: UserFunction | None = None

    @classmethod
    def find(cls, settings: VerifierSettings) -> "Verifier":
        built_in = settings.verifier in BUILT_IN_VERIFIERS
        return cls(settings, None if built_in else UserFunction.find(settings.verifier, "reward.verifier"))

    @property
    def rules(self) -> int:
        return RULES.get(self.settings.verifier, FIRST_RULES)

    def identity(self) -> dict[str, Any]:
        """For keys."""
        settings = self.settings
        identity = {"rules": self.rules, **settings.model_dump(include={"verifier", "extract", "grade_cut_off"})}
        if settings.verifier != "choice":
            # Raising a limit must regrade the answers that ran into it.
            identity |= settings.model_dump(include={"timeout_seconds", "memory_mb"})
        if settings.verifier == "math":
            identity["math_verify"] = version("math-verify")
        return identity | ({"verifier": self.function.name, "source": self.function.digest} if self.function else {})

    def require_unchanged(self) -> None:
        with suppress(InputError):
            if self.function is None or self.function.is_unchanged():
                return
        raise SgpoError(
            f"reward.verifier = {self.settings.verifier} changed during the run, so nothing more is stored. "
            "Restore it to resume, or run the same command to use it as it is now."
        )
