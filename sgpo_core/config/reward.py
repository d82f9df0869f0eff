"""How completions are graded and rewarded."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, field_validator, model_validator

from sgpo_core.config.code import CodeSettings, SandboxSettings
from sgpo_core.config.data import Texts, as_tuple
from sgpo_core.config.judge import JudgeSettings
from sgpo_core.config.prompt import BOX_REQUEST, TAG_REQUEST
from sgpo_core.config.section import Following, Section

Extraction = Literal["boxed", "marked", "lenient"]
RULE_VERIFIERS = ("math", "choice")
BUILT_IN_VERIFIERS = (*RULE_VERIFIERS, "code", "judge", "gym", "environment", "none")


def require_function(named: str, built_in: tuple[str, ...]) -> str:
    source, _, function = named.rpartition(":")
    if named in built_in or (source and function.isidentifier()):
        return named
    names = "".join(f'"{name}", ' for name in built_in)
    raise ValueError(f'must be {names}"module:function" or "file.py:function", not {named!r}')


class VerifierSettings(Following):
    follows = ("verifier", "score_range")

    verifier: str = "math"
    """Who judges: "math", "choice", "code", "judge", "gym", "environment", "none", or your own "file.py:function"."""
    score_range: tuple[float, float] = (0.0, 1.0)
    """The scores of a wholly wrong and of a right answer, where your function or a judge gives a number."""
    chat: bool | None = None
    """Whether functions in TRL's form get chats, not texts. Unset: in episodes, and if the file holds chats."""
    extract: Extraction = "marked"
    """Where the answer is: the last box (boxed), else after a marker (marked), else the last number (lenient)."""
    grade_cut_off: bool = False
    """Whether a completion that ran into the token limit may still earn a reward."""
    timeout_seconds: float = Field(default=5.0, gt=0, le=3600)
    """Time allowed for one comparison, or the processor time for one run of a program."""
    memory_mb: int = Field(default=1024, ge=64, le=2**20)
    """Memory for a program, or for a grading worker beyond what it needs to start, in MiB (enforced on Linux)."""
    max_failure_share: float = Field(default=0.05, ge=0, le=1)
    """A stage stops when more than this share of its answers end in a time-out or an error."""
    judge: JudgeSettings = JudgeSettings()
    code: CodeSettings = CodeSettings()
    sandbox: SandboxSettings = SandboxSettings()

    @property
    def request(self) -> str:
        """What the default prompt adds to a problem. Only a built-in rule needs its answer in a certain form."""
        requests = {"math": BOX_REQUEST, "choice": BOX_REQUEST, "gym": TAG_REQUEST, "code": self.code.instruction}
        return requests.get(self.verifier, "")

    def sandbox_identity(self) -> dict[str, Any]:
        return self.sandbox.identity() | self.model_dump(include={"timeout_seconds", "memory_mb"})

    @field_validator("verifier")
    @classmethod
    def _names_a_verifier(cls, verifier: str) -> str:
        return require_function(verifier, BUILT_IN_VERIFIERS)

    @model_validator(mode="after")
    def _can_score(self) -> Self:
        if self.score_range[0] >= self.score_range[1]:
            raise ValueError("reward.score_range takes the lower score first")
        unset = [name for name in ("url", "model", "rubric") if not getattr(self.judge, name)]
        if self.verifier == "judge" and unset:
            raise ValueError(f"the judge needs reward.judge.{unset[0]}")
        return self


class AddedFunction(Section):
    function: str
    weight: float = 1.0
    name: str | None = Field(default=None, pattern=r"^[\w.-]+$")
    sources: Texts = ()
    """The names of the training sources that it applies to. With none, it applies to all."""

    @property
    def label(self) -> str:
        return self.name or self.function.rpartition(":")[2]

    @model_validator(mode="before")
    @classmethod
    def _from_a_bare_name(cls, given: object) -> object:
        return {"function": given} if isinstance(given, str) else given

    @field_validator("function")
    @classmethod
    def _names_a_function(cls, function: str) -> str:
        return require_function(function, ("judge",))


class RewardSettings(VerifierSettings):
    """Training's reward is a weighted sum. The profile and the scores count the verifier's verdicts alone."""

    verifier_weight: float = Field(default=1.0, ge=0)
    """The weight of the verifier's score in training."""
    functions: Annotated[tuple[AddedFunction, ...], BeforeValidator(as_tuple)] = ()
    """Further rewards in training: tables of a `function`, and optionally its `weight`, `name` and `sources`."""
    model: str | None = Field(default=None, min_length=1)
    """A reward model, as a folder or a hub name: a sequence classifier with one or two labels."""
    model_weight: float = 1.0
    """The weight of its score."""
    overlong_tokens: PositiveInt | None = None
    """DAPO's soft penalty rises from 0 to 1 over the last so many tokens before `sampling.max_tokens`."""
    overlong_weight: float = Field(default=1.0, gt=0)
    """The weight of that penalty."""
    length_weight: float = Field(default=0.0, ge=0)
    """A right answer loses this, times the share of `sampling.max_tokens` that it used."""
    length_by_ease: bool = False
    """Multiply the length penalty by the group's pass rate, so that it is strongest on easy problems."""

    def verifier_only(self) -> VerifierSettings:
        return VerifierSettings(**self.model_dump(include=set(VerifierSettings.model_fields)))

    def as_verifier(self, added: AddedFunction) -> VerifierSettings:
        """An added function runs as a verifier does, under the same limits."""
        return VerifierSettings(**self.verifier_only().model_dump() | {"verifier": added.function})

    def shaping(self) -> dict[str, Any]:
        """What differs from the plain verdict. Models and functions count by their content, not their names."""
        return self.model_dump(exclude={*VerifierSettings.model_fields, "model", "functions"}, exclude_defaults=True)

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        needs = {"model_weight": "model", "overlong_weight": "overlong_tokens", "length_by_ease": "length_weight"}
        for name in self.changed(*needs):
            if not getattr(self, needs[name]):
                raise ValueError(f"reward.{name} needs reward.{needs[name]}")
        if self.model and not self.model_weight:
            raise ValueError("reward.model_weight=0 would run reward.model for nothing")
        if not (self.verifier_weight or self.model or any(added.weight for added in self.functions)):
            raise ValueError("reward.verifier_weight=0 leaves nothing to earn without reward.model or reward.functions")
        labels = [added.label for added in self.functions]
        if twice := next((label for label in labels if labels.count(label) > 1), None):
            raise ValueError(f'two of reward.functions are called {twice!r}, so give one a name = "…"')
        if self.length_weight and self.length_weight >= self.verifier_weight:
            raise ValueError("reward.length_weight must be below reward.verifier_weight, or being wrong would pay")
        return self
