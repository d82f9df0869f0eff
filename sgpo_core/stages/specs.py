"""Gives each stage its own part of the settings. No stage sees the rest."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import polars as pl

from sgpo_core.config.data import ProblemSource, Source, TrainSource
from sgpo_core.config.prompt import PromptSettings
from sgpo_core.config.reward import AddedFunction
from sgpo_core.config.settings import Settings
from sgpo_core.config.strategies import Strategy
from sgpo_core.episodes.spec import EnvironmentSpec
from sgpo_core.errors import InputError
from sgpo_core.problems import Needs
from sgpo_core.rewards.code.grader import with_tests
from sgpo_core.rewards.verifier import Verifier
from sgpo_core.stages.grades import AnswersStage
from sgpo_core.stages.model_source import ModelSource
from sgpo_core.stages.pairs import FilePairsStage, PairsStage, StudentPairsStage
from sgpo_core.stages.phase import PhaseStage
from sgpo_core.stages.plan import Planning
from sgpo_core.stages.policy import Policy, numerics
from sgpo_core.stages.problems import ProblemsStage
from sgpo_core.stages.samples import SamplesStage, Sampling
from sgpo_core.stages.stage import Executor, Outcome
from sgpo_core.stages.subset import Problems
from sgpo_core.stages.supervised import SupervisedStage
from sgpo_core.stages.users_strategy import UsersStrategy
from sgpo_core.stages.workspace import Workspace


@dataclass(frozen=True)
class Specs:
    settings: Settings
    workspace: Workspace
    execute: Executor

    @property
    def model(self) -> ModelSource:
        return self.workspace.files.model(self.settings)

    @property
    def environment(self) -> EnvironmentSpec:
        return self.workspace.files.environment(self.settings)

    def verifier(self, source: ProblemSource) -> Verifier:
        own, is_chosen = self.settings.verifier_for(source), self.settings.verifier_for(source).changed("verifier")
        if self.environment.gives_reward:
            if is_chosen and own.verifier != "environment":
                raise InputError(
                    f"The environment's get_reward is the verifier, so unset reward.verifier = {own.verifier}. "
                    "Further rewards go in reward.functions."
                )
            own = own.model_copy(update={"verifier": "environment"})
        elif own.verifier == "environment":
            raise InputError('reward.verifier = "environment" needs an environment.factory with a `get_reward`.')
        return self.workspace.files.verifier(own)

    @property
    def added_functions(self) -> dict[AddedFunction, Verifier]:
        reward = self.settings.reward
        return {added: self.workspace.files.verifier(reward.as_verifier(added), True) for added in reward.functions}

    def needs(self, source: ProblemSource) -> Needs:
        reads_rows = False
        # A function that cannot be loaded is reported before any work. An export must go on without it.
        with suppress(InputError):
            reads_rows = self.workspace.grader(self.verifier(source)).reads_rows
        is_trained_on = isinstance(source, TrainSource) and not source.is_holdout
        whole_rows = reads_rows or (is_trained_on and bool(self.settings.reward.functions))
        is_the_row, own = bool(self.settings.environment.factory), self.settings.verifier_for(source)
        needs = Needs(self.settings.prompt_for(source), not reads_rows, whole_rows or is_the_row, is_the_row=is_the_row)
        return with_tests(needs, own) if own.verifier == "code" else needs

    @property
    def users_strategy(self) -> UsersStrategy | None:
        return self.workspace.files.strategy(self.settings)

    @property
    def strategy(self) -> Strategy:
        return self.users_strategy.method if self.users_strategy else self.settings.plan.method

    def planning(self) -> dict[str, Any]:
        """What a plan's stage is given, beside its table."""
        settings, strategy = self.settings, self.strategy
        return {
            "plan": settings.plan,
            "seed": settings.seed,
            "function": self.users_strategy if strategy.profiles else None,
            "least_size": settings.train.least_group_size,
            "profile_samples": settings.profile.samples
            if strategy.profiles_as_it_trains and settings.plan.profiled
            else None,
        }

    def base(self) -> Policy:
        return Policy(self.workspace, self.model)

    def problems(self, name: str, source: ProblemSource, *, benchmark: bool) -> ProblemsStage:
        settings = self.settings
        setting = "eval.max_tokens" if benchmark and settings.eval.max_tokens else "sampling.max_tokens"
        max_tokens = settings.eval_max_tokens if benchmark else settings.sampling.max_tokens
        room = self.model.prompt_room(max_tokens, setting, settings.data.max_prompt_tokens)
        spec = source, settings.data.seed, self.needs(source), self.model, self.verifier(source), room
        return ProblemsStage(self.workspace, name, *spec, f"{setting} = {max_tokens}", self.environment)

    def samples(
        self, name: str, purpose: str, problems: Problems, policy: Policy, commands: tuple[str, ...]
    ) -> SamplesStage:
        settings, training = self.settings, self.settings.sampling.model_dump(exclude={"stop"})
        own = {
            "profile": settings.profile.model_dump() | training,
            "distill": {"samples": settings.distill.samples, "seed": 0} | training,
            "evaluate": settings.eval.model_dump(exclude={"every", "limit", "patience"})
            | {"max_tokens": settings.eval_max_tokens},
        }
        spec = Sampling(**own[purpose]), settings.sampling.stop, numerics(settings.resources, sampling=True)
        return SamplesStage(self.workspace, name, purpose, *spec, policy, problems, commands=commands)

    def phase(
        self, name: str, problems: Problems, plan: Outcome[Planning], rows: pl.DataFrame | None, **place: Any
    ) -> PhaseStage:
        """`place` is where it stands among the other stages."""
        settings, files, strategy = self.settings, self.workspace.files, self.strategy
        users = None if strategy.profiles else self.users_strategy
        named = {"strategy": users.identity()} if users else {}
        return PhaseStage(
            self.workspace,
            name,
            commands=("train",),
            seed=settings.seed,
            numerics=numerics(settings.resources, sampling=True),
            execute=self.execute,
            max_steps=settings.train.max_steps,
            problems=problems,
            plan=plan,
            planned=rows,
            strategy=strategy,
            strategy_settings=settings.plan.model_dump(include={"strategy", *strategy.arguments}) | named,
            users=users,
            train=settings.train,
            sampling=settings.sampling,
            reward=settings.reward,
            functions=self.added_functions,
            critic=files.critic(settings),
            reward_model=files.reward_model(settings),
            **place,
        )

    def file_pairs(self, when: str, source: Source, held_out: Sequence[Outcome[ProblemsStage]]) -> FilePairsStage:
        # Instructions are not problems, so they get no template that asks for a boxed answer.
        # A pair's answer is whole, so it needs no prefill.
        prompt = (
            self.settings.prompt.model_copy(update={"prefill": None})
            if when == "before"
            else PromptSettings(template="{problem}", template_args=self.settings.prompt.template_args)
        )
        environment = self.environment if when == "before" else EnvironmentSpec()
        spec = *self._pairs(prompt), source, held_out, environment
        return FilePairsStage(self.workspace, f"problems-pairs-{when}", *spec)

    def student_pairs(self, answers: Outcome[AnswersStage]) -> StudentPairsStage:
        prompt = answers.stage.samples.stage.problems.parts[0].stage.needs.prompt
        return StudentPairsStage(self.workspace, "problems-pairs-student", *self._pairs(prompt), answers)

    def supervised(self, when: str, pairs: Outcome[PairsStage], start: Policy) -> SupervisedStage:
        settings = self.settings
        return SupervisedStage(
            self.workspace,
            f"train-sft-{when}",
            commands=("train", "profile") if when == "before" else ("train",),
            start=start,
            seed=settings.seed,
            numerics=numerics(settings.resources, sampling=False),
            execute=self.execute,
            pairs=pairs,
            sft=settings.sft,
            stop=settings.sampling.stop,
        )

    def _pairs(self, prompt: PromptSettings) -> tuple[ModelSource, PromptSettings, tuple[str, ...], int]:
        room = self.model.prompt_room(0, "a pair", self.settings.data.max_prompt_tokens)
        return self.model, prompt, self.settings.sampling.stop, room
