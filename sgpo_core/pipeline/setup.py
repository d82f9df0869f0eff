"""A run's settings, with the models and the code that they name. Each of those is identified once."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, Protocol, TypeVar

from sgpo_core.config.data import ProblemSource, TrainSource
from sgpo_core.config.reward import AddedFunction
from sgpo_core.config.settings import Settings
from sgpo_core.config.strategies import Strategy
from sgpo_core.engines.group import WorkerGroup
from sgpo_core.engines.hardware import Demands, accelerators, choose_layout
from sgpo_core.engines.ray.job import NODES
from sgpo_core.episodes.spec import EnvironmentSpec
from sgpo_core.errors import InputError
from sgpo_core.plugins import UserFunction
from sgpo_core.problems import Needs
from sgpo_core.rewards.code.grader import with_tests
from sgpo_core.rewards.grader import Grader
from sgpo_core.rewards.verifier import Verifier
from sgpo_core.stages.log import Silent
from sgpo_core.stages.model_source import ModelSource, find_model
from sgpo_core.stages.teacher import Teacher
from sgpo_core.stages.users_strategy import UsersStrategy
from sgpo_core.stages.weights import Weights

# These arguments of vLLM change memory, batching and logs. Any other may change a sample, and is in its key.
_SAME_SAMPLES = {
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "max_num_seqs",
    "max_num_batched_tokens",
    "enable_chunked_prefill",
    "enable_prefix_caching",
    "enable_sleep_mode",
    "enforce_eager",
    "disable_log_stats",
}


class _Watched(Protocol):
    def require_unchanged(self) -> None: ...


Watched = TypeVar("Watched", bound=_Watched)


class UserFiles:
    """Runs that follow one another may share them."""

    def __init__(self, find: Callable[[str, bool], ModelSource] = find_model) -> None:
        self._found: list[_Watched] = []
        self.model, self.verifier = self._once(find), self._once(Verifier.find)
        self.environment = self._once(EnvironmentSpec.find)
        self.strategy = self._once(lambda named: UsersStrategy(UserFunction.find(named, "plan.strategy")))

    def require_unchanged(self) -> None:
        """Comes before anything is stored, since its key describes the files as they were found."""
        for found in self._found:
            found.require_unchanged()

    def close(self) -> None:
        for found in self._found:
            if isinstance(found, EnvironmentSpec):
                found.close()

    def _once(self, find: Callable[..., Watched]) -> Callable[..., Watched]:
        def watched(*arguments: Any) -> Watched:
            self._found.append(found := find(*arguments))
            return found

        return cache(watched)


@dataclass(frozen=True)
class Setup:
    settings: Settings
    files: UserFiles = field(default_factory=UserFiles)

    @property
    def model(self) -> ModelSource:
        return self.files.model(self.settings.model, self.settings.trust_remote_code)

    @property
    def base(self) -> Weights:
        return Weights(self.model)

    def other_model(self, name: str | None) -> ModelSource | None:
        return self.files.model(name, self.settings.trust_remote_code) if name else None

    @property
    def teacher(self) -> Teacher | None:
        model = self.other_model(self.settings.teacher.model)
        return Teacher(model, self.settings.teacher) if model else None

    @property
    def longest_training_sequence(self) -> int:
        answer = self.settings.sampling.max_tokens
        return self.model.prompt_room(answer, "sampling.max_tokens", self.settings.data.max_prompt_tokens) + answer

    @property
    def environment(self) -> EnvironmentSpec:
        return self.files.environment(
            self.settings.environment, self.settings.reward.verifier_only(), self.settings.sampling.temperature
        )

    def verifier(self, source: ProblemSource) -> Verifier:
        own = self.settings.verifier_for(source)
        if self.environment.gives_reward:
            if own.chose("verifier") and own.verifier != "environment":
                raise InputError(
                    f"The environment's own reward is the verifier, so unset reward.verifier = {own.verifier}. "
                    "Further rewards go in reward.functions."
                )
            own = own.model_copy(update={"verifier": "environment"})
        elif self.settings.environment.agent and not (own.chose("verifier") and own.verifier != "environment"):
            own = own.model_copy(update={"verifier": "agent"})
        elif own.verifier == "environment":
            raise InputError(
                'reward.verifier = "environment" needs an environment.factory with a `step` or a `get_reward`.'
            )
        return self.files.verifier(own)

    @property
    def added_functions(self) -> dict[AddedFunction, Verifier]:
        reward = self.settings.reward
        return {added: self.files.verifier(reward.as_verifier(added), True) for added in reward.functions}

    def needs(self, source: ProblemSource, grader: Grader) -> Needs:
        """Of this source's rows, for its grader."""
        settings, reads_rows = self.settings, False
        # A function that cannot be loaded is reported before any work. An export must go on without it.
        with suppress(InputError):
            reads_rows = grader.reads_rows
        is_trained_on = isinstance(source, TrainSource) and not source.is_holdout
        is_the_row = bool(settings.environment.factory)
        whole_rows = (
            reads_rows
            or is_the_row
            or self.environment.reads_rows
            or (is_trained_on and bool(settings.reward.functions))
        )
        verifiers = (grader.verifier, *(self.added_functions.values() if is_trained_on else ()))
        needs = Needs(settings.prompt_for(source), not reads_rows, whole_rows, is_the_row=is_the_row)
        needs = replace(needs, reads_gold=any(verifier.reads_gold for verifier in verifiers))
        return with_tests(needs, grader.settings) if grader.verifier.runs_programs else needs

    @property
    def users_strategy(self) -> UsersStrategy | None:
        return self.files.strategy(self.settings.plan.strategy) if self.settings.plan.is_users else None

    @property
    def strategy(self) -> Strategy:
        return self.users_strategy.method if self.users_strategy else self.settings.plan.method

    @cached_property
    def precision(self) -> dict[str, Any]:
        """As far as it is not the device's default. A key may not wait for a cluster to say whether it has GPUs."""
        resources = self.settings.resources
        if not resources.precision:
            return {}
        is_known = not (resources.cluster and resources.gpus is None)
        is_default = is_known and resources.precision == ("bfloat16" if self._gpus else "float32")
        return {} if is_default else {"precision": resources.precision}

    @property
    def numerics(self) -> dict[str, Any]:
        """The resources that can change a sample."""
        vllm = {name: value for name, value in self.settings.resources.vllm.items() if name not in _SAME_SAMPLES}
        return self.precision | ({"vllm": vllm} if vllm else {})

    @cached_property
    def overlaps(self) -> bool:
        """Whether stale steps are sampled during the updates. Only if the settings leave it open is the host asked."""
        resources, train = self.settings.resources, self.settings.train
        if not train.max_staleness or resources.server or resources.samplers is not None:
            return bool(train.max_staleness and (resources.server or resources.samplers))
        if resources.cluster:
            with closing(WorkerGroup(resources, Silent().say, Demands.of(train))) as group:
                return group.choose().separate
        counted = resources.model_copy(update={"gpus": self._gpus})
        return choose_layout(counted, self._gpus, False, NODES.get(), Demands.of(train)).separate

    @cached_property
    def _gpus(self) -> int:
        gpus = self.settings.resources.gpus
        return accelerators()[0] if gpus is None else gpus if isinstance(gpus, int) else len(gpus)
