"""`sgpo estimate`: what a run costs on this machine or a named cluster, after the checks that a run would make."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from math import inf
from typing import Any

from sgpo_core.commands.arguments import Output, add_recipe, count
from sgpo_core.commands.session import Session
from sgpo_core.config.architectures import packing_obstacle
from sgpo_core.config.settings import Settings
from sgpo_core.engines.hardware import Demands, choose_layout
from sgpo_core.engines.host import require_host
from sgpo_core.errors import DownloadError, InputError, SgpoError
from sgpo_core.estimate.cluster import Cluster, find_cluster, local_gpus
from sgpo_core.estimate.configs import find_architecture
from sgpo_core.estimate.display import estimate_tables, recommendation
from sgpo_core.estimate.estimate import Question, answer, assumptions
from sgpo_core.estimate.evidence import expected_answers, gather_evidence
from sgpo_core.estimate.layout import recipe_layout
from sgpo_core.estimate.workload import Models
from sgpo_core.pipeline.evidence import ModelOutline, look_up_stored
from sgpo_core.pipeline.preflight import check_before_loading, check_before_training
from sgpo_core.pipeline.setup import Setup, UserFiles
from sgpo_core.stages.cache import Cache
from sgpo_core.stages.log import Silent
from sgpo_core.store.store import Store


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--cluster", metavar="NAME", help="h100, h200, a100, or local for this machine")
    parser.add_argument("--gpus", type=count, metavar="N", help="GPUs in all")
    parser.add_argument("--nodes", type=count, metavar="N", help="the nodes that they are in")
    parser.add_argument("--answer-tokens", type=count, metavar="N", help="an answer's mean length, if you know it")
    parser.add_argument("--price", type=float, help="what you pay for one GPU for an hour, to get the run's cost")


def main(arguments: Namespace) -> Output:
    session = Session.in_terminal(arguments)
    settings, store = session.settings(arguments.overrides), session.store
    hardware = arguments.cluster, arguments.gpus, arguments.nodes
    result = full_estimate(settings, store, *hardware, arguments.answer_tokens, arguments.price)
    return result, [*estimate_tables(result), "", *recommendation(result)]


def brief_estimate(
    settings: Settings, store: Store, files: UserFiles | None = None, answer_tokens: float | None = None
) -> dict[str, Any]:
    """For the recipe's own layout. It imports torch only for an uncommon model family."""
    setup = Setup(settings, files or UserFiles())
    return _estimate(setup, store, *find_cluster(settings.resources), answer_tokens, price=None, thorough=False)


def estimate_if_possible(setup: Setup, cache: Cache) -> dict[str, Any] | None:
    """For commands that are about something else, and should not fail for want of an estimate."""
    try:
        return brief_estimate(setup.settings, cache.shelf.store, setup.files)
    except SgpoError as error:
        cache.events.say(f"There is no estimate: {error}")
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
    return _estimate(Setup(settings), store, hardware, is_local, answer_tokens, price, thorough=True)


def require_runnable(setup: Setup, cluster: Cluster, is_local: bool, notes: list[str]) -> ModelOutline:
    """A run's checks, as far as they need no weights. What is installed counts only for a run on this machine."""
    settings, find = setup.settings, cache(ModelOutline.find)
    model = find(settings.model, settings.trust_remote_code)
    model.room_for(settings, benchmark=False)
    model.room_for(settings, benchmark=bool(settings.data.eval))
    _require_models(settings, find, is_local, notes)
    recipe_layout(settings, cluster, model.kv_heads)
    if is_local and not settings.resources.cluster:
        demands = Demands.of(settings.train)
        require_host(choose_layout(settings.resources, len(local_gpus()), False, 1, demands, has_vllm=cluster.has_vllm))
    for source in (*settings.data.train_sources(), *settings.data.eval_sources()):
        setup.verifier(source)
    # To look these up is to find the user's files.
    _ = setup.added_functions, setup.users_strategy
    return model


def _require_models(
    settings: Settings, find: Callable[[str, bool], ModelOutline], is_local: bool, notes: list[str]
) -> None:
    outlined = Setup(settings, UserFiles(find))
    no_adapters = {name: getattr(settings, name).model_copy(update={"lora_rank": None}) for name in ("train", "sft")}
    try:
        check_before_training(
            outlined if is_local else replace(outlined, settings=settings.model_copy(update=no_adapters))
        )
    except DownloadError as error:
        notes.append(f"reward.model was not checked. {error}")
    names = filter(None, (settings.model, settings.train.critic))
    if all(find(name, settings.trust_remote_code).has_tokenizer for name in names):
        check_before_loading(outlined, Silent().say)
    elif (critic := outlined.other_model(settings.train.critic)) and (obstacle := packing_obstacle(critic.config)):
        raise InputError(f"train.critic = {critic.name} cannot be a critic: {obstacle}.")
    if (teacher := outlined.teacher) and all(
        find(name, settings.trust_remote_code).has_tokenizer for name in (settings.model, teacher.model.name)
    ):
        teacher.require_suits(outlined.model, outlined.longest_training_sequence)


def _estimate(
    setup: Setup,
    store: Store,
    cluster: Cluster,
    is_local: bool,
    answer_tokens: float | None,
    price: float | None,
    thorough: bool,
) -> dict[str, Any]:
    notes: list[str] = []
    settings = setup.settings
    find = partial(find_architecture, trust_remote_code=settings.trust_remote_code, assumptions=notes)
    helpers = settings.train.critic, settings.teacher.model
    models = Models.of(settings, find(settings.model), *(find(own) if own else None for own in helpers))
    if thorough:
        model = require_runnable(setup, cluster, is_local, notes)
    else:
        # A tokenizer takes seconds to load.
        model = replace(ModelOutline.find(settings.model, settings.trust_remote_code), has_tokenizer=False)
    stored = look_up_stored(setup, store)
    answers = expected_answers(settings, stored, answer_tokens)
    evidence = gather_evidence(settings, stored, model.prompt_tokens, answers, notes)
    if stored.draft_gains is None and settings.resources.draft_tokens != 0 and models.policy.is_packed:
        notes.append("Drafts are taken to be accepted as often as in a 1.5B model's answers to GSM8K.")
    result = answer(Question(settings, models, evidence, cluster, price), search=thorough)
    return result | {
        "profile_cached": stored.samples is not None,
        "assumptions": [*notes, *assumptions(settings, cluster)],
    }
