"""Estimates a run on this machine or a named cluster, after the checks that the run itself would make."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from math import inf
from typing import Any

from sgpo_core.commands.evidence import ModelOutline, look_up_stored
from sgpo_core.config.architectures import packing_obstacle
from sgpo_core.config.settings import Settings
from sgpo_core.engines.hardware import Demands, choose_layout
from sgpo_core.engines.host import require_host
from sgpo_core.errors import DownloadError, InputError, SgpoError
from sgpo_core.estimate.cluster import Cluster, find_cluster, local_gpus
from sgpo_core.estimate.configs import find_architecture
from sgpo_core.estimate.estimate import Question, answer, assumptions
from sgpo_core.estimate.evidence import expected_answers, gather_evidence
from sgpo_core.estimate.layout import recipe_layout
from sgpo_core.estimate.workload import Models
from sgpo_core.stages.dag import Pipeline
from sgpo_core.stages.preflight import check_before_loading, check_before_training
from sgpo_core.stages.stage import look_up
from sgpo_core.stages.user_files import UserFiles
from sgpo_core.store.store import Store


def brief_estimate(
    settings: Settings, store: Store, files: UserFiles | None = None, answer_tokens: float | None = None
) -> dict[str, Any]:
    """For the recipe's own layout. It imports torch only for an uncommon model family."""
    pipeline = Pipeline(settings, store, Silent(), look_up, files)
    return _estimate(pipeline, *find_cluster(settings.resources), answer_tokens, price=None, thorough=False)


def estimate_if_possible(pipeline: Pipeline) -> dict[str, Any] | None:
    """For commands that are about something else, and should not fail for want of an estimate."""
    try:
        return brief_estimate(pipeline.settings, pipeline.workspace.store, pipeline.workspace.files)
    except SgpoError as error:
        pipeline.workspace.events.say(f"There is no estimate: {error}")
        return None


def full_estimate(
    settings: Settings,
    store: Store,
    cluster: str | None = None,
    gpus: int | None = None,
    nodes: int | None = None,
    answer_tokens: float | None = None,
    price: float | None = None,
) -> dict[str, Any]:
    """Also refuses what a run would, and ranks the layouts."""
    hardware, is_local = find_cluster(settings.resources, cluster, gpus, nodes)
    if price is not None and not 0 < price < inf:
        raise InputError(f"--price {price:g} must be above 0. It is what you pay for one GPU for an hour.")
    if price and not hardware.gpus:
        raise InputError("--price is that of a GPU-hour, and this estimate is for a CPU. Name GPUs with --cluster.")
    if gpus and is_local:
        settings = settings.model_copy(update={"resources": settings.resources.model_copy(update={"gpus": gpus})})
    pipeline = Pipeline(settings, store, Silent(), look_up)
    return _estimate(pipeline, hardware, is_local, answer_tokens, price, thorough=True)


def require_runnable(pipeline: Pipeline, cluster: Cluster, is_local: bool, notes: list[str]) -> ModelOutline:
    """A run's checks, as far as they need no weights. What is installed counts only for a run on this machine."""
    settings, find = pipeline.settings, cache(ModelOutline.find)
    model = find(settings.model, settings.trust_remote_code)
    model.room_for(settings, benchmark=False)
    model.room_for(settings, benchmark=bool(settings.data.eval))
    _require_models(settings, find, is_local, notes)
    recipe_layout(settings, cluster, model.kv_heads)
    if is_local and not settings.resources.cluster:
        demands = Demands.of(settings.train)
        require_host(choose_layout(settings.resources, len(local_gpus()), False, 1, demands, has_vllm=cluster.has_vllm))
    specs = pipeline.specs
    for source in (*settings.data.train_sources(), *settings.data.eval_sources()):
        specs.verifier(source)
    # To look these up is to find the user's files.
    _ = specs.added_functions, specs.users_strategy
    return model


def _require_models(
    settings: Settings, find: Callable[[str, bool], ModelOutline], is_local: bool, notes: list[str]
) -> None:
    files = UserFiles(find)
    no_adapters = {name: getattr(settings, name).model_copy(update={"lora_rank": None}) for name in ("train", "sft")}
    try:
        check_before_training(settings if is_local else settings.model_copy(update=no_adapters), files)
    except DownloadError as error:
        notes.append(f"reward.model was not checked. {error}")
    names = filter(None, (settings.model, settings.train.critic))
    if all(find(name, settings.trust_remote_code).has_tokenizer for name in names):
        check_before_loading(settings, files, Silent().say)
    elif (critic := files.critic(settings)) and (obstacle := packing_obstacle(critic.config)):
        raise InputError(f"train.critic = {critic.name} cannot be a critic: {obstacle}.")


def _estimate(
    pipeline: Pipeline,
    cluster: Cluster,
    is_local: bool,
    answer_tokens: float | None,
    price: float | None,
    thorough: bool,
) -> dict[str, Any]:
    notes: list[str] = []
    settings, critic = pipeline.settings, pipeline.settings.train.critic
    find = partial(find_architecture, trust_remote_code=settings.trust_remote_code, assumptions=notes)
    models = Models.of(settings, find(settings.model), find(critic) if critic else None)
    if thorough:
        model = require_runnable(pipeline, cluster, is_local, notes)
    else:
        # A tokenizer takes seconds to load.
        model = replace(ModelOutline.find(settings.model, settings.trust_remote_code), has_tokenizer=False)
    stored = look_up_stored(pipeline)
    answers = expected_answers(settings, stored, answer_tokens)
    evidence = gather_evidence(settings, stored, model.prompt_tokens, answers, notes)
    result = answer(Question(settings, models, evidence, cluster, price), search=thorough)
    return result | {
        "profile_cached": stored.samples is not None,
        "assumptions": [*notes, *assumptions(settings, cluster)],
    }


class Silent:
    """Events that go nowhere."""

    def say(self, message: str) -> None: ...

    def progress(self, stage: str, done: int, total: int, note: str = "") -> None: ...
