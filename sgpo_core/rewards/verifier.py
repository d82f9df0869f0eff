"""A verifier as a run found it, with all that can change its verdicts."""

from dataclasses import dataclass, replace
from typing import Any

from sgpo_core.config.reward import VerifierSettings
from sgpo_core.errors import SgpoError
from sgpo_core.plugins import UserFunction
from sgpo_core.rewards.scorer import Scorer
from sgpo_core.rewards.scorers import BUILT_IN, Function


@dataclass(frozen=True)
class Verifier:
    settings: VerifierSettings
    function: UserFunction | None = None
    is_added: bool = False
    """Whether it is one of reward.functions, which run as a verifier does."""

    @classmethod
    def find(cls, settings: VerifierSettings, is_added: bool = False) -> "Verifier":
        found = cls(settings, None, is_added)
        if settings.verifier in BUILT_IN:
            return found
        return replace(found, function=UserFunction.find(settings.verifier, found.setting))

    @property
    def kind(self) -> type[Scorer]:
        return Function if self.function else BUILT_IN[self.settings.verifier]

    @property
    def setting(self) -> str:
        return "reward.functions" if self.is_added else "reward.verifier"

    @property
    def label(self) -> str:
        return f"{self.setting} = {self.settings.verifier}"

    @property
    def has_rules(self) -> bool:
        return self.kind.has_rules

    @property
    def gives_numbers(self) -> bool:
        return self.kind.gives_numbers

    @property
    def runs_programs(self) -> bool:
        return self.kind.runs_programs

    @property
    def rules(self) -> int:
        return self.kind.rules

    def identity(self) -> dict[str, Any]:
        """For keys."""
        function, settings = self.function, self.settings
        name = {"verifier": function.name, "source": function.digest} if function else {"verifier": settings.verifier}
        shared = {"rules": self.rules, **settings.model_dump(include={"extract", "grade_cut_off"})}
        return name | shared | self.kind.identity(settings)

    def reads(self, name: str) -> bool:
        """Whether the user's code mentions this argument. Few do, and its value would be in the keys of all."""
        return bool(self.function and name in self.function.words)

    @property
    def reads_gold(self) -> bool:
        is_judge = self.settings.verifier == "judge"
        return "{gold}" in str(self.settings.judge.rubric) if is_judge else self.reads("gold")

    def require_unchanged(self) -> None:
        if self.function and not self.function.is_unchanged():
            raise SgpoError(
                f"{self.label} changed during the run, so nothing more is stored. "
                "Restore it to resume, or run the same command to use it as it is now."
            )
