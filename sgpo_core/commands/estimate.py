"""Estimates a run on this machine or a named cluster, after the checks that the run itself would make."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import polars as pl

from sgpo_core.commands.evidence import ModelOutline, gather_evidence
from sgpo_core.config.architectures import packing_obstacle
from sgpo_core.config.plan import PlanSettings
from sgpo_core.config.settings import Settings
from sgpo_core.curriculum.plan import make_plan
from sgpo_core.engines.hardware import Demands, choose_layout
from sgpo_core.engines.layout import Base, Layout
from sgpo_core.errors import DownloadError, InputError, SgpoError
from sgpo_core.estimate.calibration import calibrate_cpu, calibrate_gpu
from sgpo_core.estimate.cluster import PRESET_NOTE, Cluster, local_cpu, local_gpus, preset_cluster
from sgpo_core.estimate.configs import find_architecture
from sgpo_core.estimate.estimate import Question, answer
from sgpo_core.estimate.layout import recipe_layout, require_engines
from sgpo_core.estimate.workload import Models
from sgpo_core.rollout.sample_queue import sample_all
from sgpo_core.rollout.sampler import Decoding, Request
from sgpo_core.stages.dag import Pipeline
from sgpo_core.stages.preflight import check_before_loading, check_before_training
from sgpo_core.stages.stage import look_up
from sgpo_core.stages.user_files import UserFiles
from sgpo_core.store.store import Store
from sgpo_core.training.groups import Completion, Group
from sgpo_core.training.options import UpdateOptions

if TYPE_CHECKING:
    from sgpo_core.engines.engines import Engines


def brief_estimate(settings: Settings, store: Store, files: UserFiles | None = None) -> dict[str, Any]:
    """For the recipe's own layout. It times nothing, and imports torch only for an uncommon model family."""
    return _estimate(Pipeline(settings, store, Silent(), look_up, files), *find_cluster(settings), thorough=False)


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
    answer_tokens: int | None = None,
) -> dict[str, Any]:
    """Also refuses what a run would, ranks the layouts, and measures this machine if the run would be on it."""
    if answer_tokens is not None and not 1 <= answer_tokens <= settings.sampling.max_tokens:
        raise InputError(
            f"--answer-tokens {answer_tokens} must be between 1 and sampling.max_tokens = "
            f"{settings.sampling.max_tokens}, where answers are cut off."
        )
    if gpus and (cluster or "").lower() == "local":
        settings = settings.model_copy(update={"resources": settings.resources.model_copy(update={"gpus": gpus})})
    hardware = find_cluster(settings, cluster, gpus, nodes)
    pipeline = Pipeline(settings, store, Silent(), look_up)
    return _estimate(pipeline, *hardware, thorough=True, answer_tokens=answer_tokens)


def require_runnable(pipeline: Pipeline, cluster: Cluster, is_local: bool, notes: list[str]) -> ModelOutline:
    """A run's checks, as far as they need no weights. What is installed counts only for a run on this machine."""
    settings, find = pipeline.settings, cache(ModelOutline.find)
    model = find(settings.model, settings.trust_remote_code)
    model.room_for(settings, benchmark=False)
    model.room_for(settings, benchmark=bool(settings.data.eval))
    _require_models(settings, find, is_local, notes)
    if not is_local:
        require_engines(recipe_layout(settings, cluster, model.kv_heads), settings.resources, cluster)
    elif not settings.resources.cluster:
        choose_layout(settings.resources, len(local_gpus()), False, 1, Demands.of(settings.train))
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
    pipeline: Pipeline, cluster: Cluster, is_local: bool, thorough: bool, answer_tokens: int | None = None
) -> dict[str, Any]:
    notes: list[str] = []
    settings, train = pipeline.settings, pipeline.settings.train
    find = partial(find_architecture, trust_remote_code=settings.trust_remote_code, assumptions=notes)
    critic = find(train.critic) if train.critic else None
    models = Models(
        find(settings.model), critic, train.kl > 0, train.lora_rank, train.updates_per_batch, train.mini_batches
    )
    if thorough:
        model = require_runnable(pipeline, cluster, is_local, notes)
    else:
        # A tokenizer takes seconds to load.
        model = replace(ModelOutline.find(settings.model, settings.trust_remote_code), has_tokenizer=False)
    evidence = replace(gather_evidence(pipeline, model, answer_tokens, notes), answer_tokens=answer_tokens)
    if answer_tokens:
        notes.append(f"An answer is taken to have {answer_tokens:,} tokens on average, as --answer-tokens says.")
    if budgets := train.changed("max_flops", "max_hours"):
        notes.append(f"The whole plan is estimated, though train.{budgets[0]} may end the run sooner.")
    device = cluster.device
    if is_local and thorough:
        device = calibrate_gpu(device) if device.is_gpu else calibrate_cpu(device, models.policy, _probe, notes)
    if device != cluster.device:
        notes.append(f"Measured here just now: {device.flops / 1e9:,.0f} GFLOP/s, {device.bandwidth / 1e9:,.1f} GB/s.")
    else:
        notes.append(PRESET_NOTE if device.is_gpu else "CPU rates are typical ones. `sgpo estimate` measures them.")
    if not device.is_gpu:
        # Ranks on a CPU share one machine.
        shared = ("memory", "flops", "decode_flops", "bandwidth")
        shares: dict[str, Any] = {rate: getattr(device, rate) / cluster.devices for rate in shared}
        device = replace(device, **shares)
    notes.append("Lengths and pass rates stay as they start. Start-up, downloads and checkpoints are not timed.")

    def planner(table: pl.DataFrame, plan: PlanSettings) -> pl.DataFrame:
        return make_plan(table, plan, settings.seed).rows

    result = answer(Question(settings, models, evidence, planner, replace(cluster, device=device)), search=thorough)
    return result | {"profile_cached": evidence.answers is not None, "assumptions": notes}


def find_cluster(
    settings: Settings, name: str | None = None, gpus: int | None = None, nodes: int | None = None
) -> tuple[Cluster, bool]:
    """And whether it is this machine. Unnamed, it is, unless more GPUs are asked for than there are."""
    asked = settings.resources.gpus
    wanted = len(asked) if isinstance(asked, tuple) else asked
    if name is None or name.lower() == "local":
        cards = [] if wanted == 0 and not gpus else local_gpus()
        if name and (nodes or 1) > 1:
            raise InputError("--cluster local is one node. Name a preset to use --nodes.")
        if name and gpus and gpus > len(cards):
            raise InputError(f"--gpus asks for {gpus} GPUs, and this machine has {len(cards)}. Name a preset.")
        if name or not (gpus or nodes or (wanted or 0) > len(cards)):
            if cards:
                return Cluster(cards[0], gpus or min(wanted or len(cards), len(cards))), True
            return Cluster(local_cpu(), settings.resources.cpu_ranks), True
    return preset_cluster(name or "h100", gpus or (None if nodes else wanted), nodes), False


class Silent:
    """Events that go nowhere."""

    def say(self, message: str) -> None: ...

    def progress(self, stage: str, done: int, total: int, note: str = "") -> None: ...


class _EngineProbe:
    """Prompts and answers differ from their first token on, so the engines share no work among them."""

    def __init__(self, engines: "Engines") -> None:
        self._engines = engines

    def sample(self, prompts: int, prompt_tokens: int, tokens: int) -> None:
        requests = [Request([row] * prompt_tokens, [row]) for row in range(prompts)]
        sample_all(self._engines.queue, requests, Decoding(tokens, stop_ids=()))

    def update(self, rollouts: int, prompt_tokens: int, tokens: int) -> None:
        drawn = [Completion([row] * tokens, [-1.0] * tokens) for row in range(rollouts)]
        right = [row % 2 == 0 for row in range(rollouts)]
        self._engines.update([Group("probe", [0] * prompt_tokens, drawn, list(map(float, right)), right)], 1)


@contextmanager
def _probe(folder: str) -> Iterator[_EngineProbe]:
    from sgpo_core.engines.engines import Engines

    with closing(Engines(Layout(), Base(folder, context=1024), "cpu")) as engines:
        engines.start_training(UpdateOptions(lr=1e-6, max_tokens=1024), None, 0)
        yield _EngineProbe(engines)
