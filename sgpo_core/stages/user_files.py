"""The user's models, verifier, strategy and environment, each identified once for all the stages of a command."""

from collections.abc import Callable
from functools import cache

from sgpo_core.config.environment import EnvironmentSettings
from sgpo_core.config.reward import VerifierSettings
from sgpo_core.config.settings import Settings
from sgpo_core.episodes.spec import EnvironmentSpec
from sgpo_core.plugins import UserFunction
from sgpo_core.rewards.verifier import Verifier
from sgpo_core.stages.model_source import ModelSource, find_model
from sgpo_core.stages.users_strategy import UsersStrategy


class UserFiles:
    def __init__(self, find: Callable[[str, bool], ModelSource] = find_model) -> None:
        self._find = find
        self._found: list[ModelSource | Verifier | UsersStrategy | EnvironmentSpec] = []
        self._strategy, self._environment = cache(self._find_strategy), cache(self._find_environment)
        self._model, self.verifier = cache(self._find_model), cache(self._find_verifier)

    def model(self, settings: Settings) -> ModelSource:
        return self._model(settings.model, settings.trust_remote_code)

    def critic(self, settings: Settings) -> ModelSource | None:
        return self._model(settings.train.critic, settings.trust_remote_code) if settings.train.critic else None

    def reward_model(self, settings: Settings) -> ModelSource | None:
        return self._model(settings.reward.model, settings.trust_remote_code) if settings.reward.model else None

    def tuned(self, settings: Settings) -> ModelSource | None:
        return self._model(settings.merge.tuned, settings.trust_remote_code) if settings.merge.tuned else None

    def strategy(self, settings: Settings) -> UsersStrategy | None:
        return self._strategy(settings.plan.strategy) if settings.plan.is_users else None

    def environment(self, settings: Settings) -> EnvironmentSpec:
        return self._environment(settings.environment, settings.reward.verifier_only())

    def require_unchanged(self) -> None:
        """Comes before anything is stored, since its key describes the files as they were found."""
        for found in self._found:
            found.require_unchanged()

    def _find_model(self, name: str, trust_remote_code: bool) -> ModelSource:
        self._found.append(model := self._find(name, trust_remote_code))
        return model

    def _find_strategy(self, named: str) -> UsersStrategy:
        self._found.append(strategy := UsersStrategy(UserFunction.find(named, "plan.strategy")))
        return strategy

    def _find_environment(self, settings: EnvironmentSettings, sandbox: VerifierSettings) -> EnvironmentSpec:
        self._found.append(spec := EnvironmentSpec.find(settings, sandbox))
        return spec

    def _find_verifier(self, settings: VerifierSettings, is_added: bool = False) -> Verifier:
        self._found.append(verifier := Verifier.find(settings, is_added))
        return verifier
