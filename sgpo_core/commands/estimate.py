"""Gathers what an estimate rests on: the model's sizes, the problems, a cached profile and the hardware."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import polars as pl

from sgpo_core.cluster.hardware import Demands, choose_layout
from sgpo_core.cluster.layout import Base, Layout
from sgpo_core.config.architectures import packing_obstacle
from sgpo_core.config.data import ProblemSource, TrainSource
from sgpo_core.config.plan import PlanSettings
from sgpo_core.config.reward import RULE_VERIFIERS
from sgpo_core.config.settings import Settings
from sgpo_core.cost.calibration import calibrate_cpu, calibrate_gpu
from sgpo_core.cost.cluster import PRESET_NOTE, Cluster, local_cpu, local_gpus, preset_cluster
from sgpo_core.cost.configs import find_architecture, find_config
from sgpo_core.cost.estimate import Question, answer
from sgpo_core.cost.layout import recipe_layout, require_engines
from sgpo_core.cost.published import PROBLEMS
from sgpo_core.cost.workload import Evidence, Models, assumed_answer_tokens, assumed_table
from sgpo_core.curriculum.difficulty import REQUIRED
from sgpo_core.curriculum.plan import make_plan
from sgpo_core.errors import DownloadError, InputError, SgpoError
from sgpo_core.problems import Needs, ProblemSet, benchmarks_by_name, load_problems, source_name, with_prompts
from sgpo_core.problems.sources.files import is_hub_name
from sgpo_core.rewards.code.grader import with_tests
from sgpo_core.rollout.sample_queue import sample_all
from sgpo_core.rollout.sampler import Decoding, Request
from sgpo_core.stages.dag import Pipeline
from sgpo_core.stages.given_table import read_table
from sgpo_core.stages.grades import read_difficulty, read_grades
from sgpo_core.stages.model_source import ModelSource
from sgpo_core.stages.preflight import check_before_loading, check_before_training
from sgpo_core.stages.stage import look_up
from sgpo_core.stages.subset import Problems
from sgpo_core.stages.user_files import UserFiles
from sgpo_core.store.store import Store
from sgpo_core.training.groups import Completion, Group
from sgpo_core.training.options import UpdateOptions

if TYPE_CHECKING:
    from sgpo_core.cluster.engines import Engines

# Assumed for a data set on the hub, which an estimate never downloads.
_HUB_TRAIN, _HUB_BENCHMARK, _HUB_PROMPT_TOKENS = 10_000, 100, 150
# Assumed without a tokenizer.
_CHARACTERS_PER_TOKEN, _CHAT_TOKENS = 3.5, 16


@dataclass(frozen=True)
class ModelOutline(ModelSource):
    """A model as its config.json describes it, so that a run's own checks need no weights."""

    given: dict[str, Any] = field(default_factory=dict)
    has_tokenizer: bool = False

    @classmethod
    def find(cls, name: str, trust_remote_code: bool) -> "ModelOutline":
        config, folder = find_config(name)
        has_tokenizer = bool(folder and any(folder.glob("tokenizer*")))
        return cls(name, folder or Path(), "", trust_remote_code, given=config, has_tokenizer=has_tokenizer)

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.given

    def room_for(self, settings: Settings, benchmark: bool) -> int:
        """The longest prompt that a run would keep."""
        setting = "eval.max_tokens" if benchmark and settings.eval.max_tokens else "sampling.max_tokens"
        max_tokens = settings.eval_max_tokens if benchmark else settings.sampling.max_tokens
        return self.prompt_room(max_tokens, setting, settings.data.max_prompt_tokens)

    def prompt_tokens(self, settings: Settings, source: ProblemSource, read: ProblemSet) -> pl.Series:
        """Of the prompts that a run would keep. Without a tokenizer they are guessed from the characters."""
        prompt = settings.prompt_for(source)
        room = self.room_for(settings, benchmark=not isinstance(source, TrainSource) or source.is_holdout)
        if not self.has_tokenizer:
            around = len(("" if prompt.columns else prompt.template.replace("{problem}", "")) + (prompt.system or ""))
            guessed = (read.problems["problem"].str.len_chars() + around) / _CHARACTERS_PER_TOKEN + _CHAT_TOKENS
            return guessed.clip(upper_bound=room)
        try:
            return with_prompts(read, self.tokenizer, prompt, room).problems["prompt_ids"].list.len()
        except InputError as error:
            raise InputError(f"{source.path}: {error} The context is {self.context} tokens.") from None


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
    evidence = replace(_evidence(pipeline, model, answer_tokens, notes), answer_tokens=answer_tokens)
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


def _evidence(pipeline: Pipeline, model: ModelOutline, answer_tokens: int | None, notes: list[str]) -> Evidence:
    settings, store = pipeline.settings, pipeline.workspace.store
    # Keys need the model's files and the data's revision. Where those are out of reach, nothing is found.
    with pipeline.workspace.opened(None):
        for look in (pipeline.profile, pipeline.plan) if store.keys("problems") else ():
            with suppress(SgpoError):
                look()
    benchmarks = [
        _size(settings, model, source, pipeline.benchmarks.get(name), settings.eval.limit, _HUB_BENCHMARK, notes)[:2]
        for name, source in benchmarks_by_name(settings.data).items()
    ]
    if settings.environment.has_episodes:
        notes.append(
            "The estimate takes an episode for one answer, so it leaves out further prompts and the tools' time."
        )
    sources = settings.data.train_sources()
    if any(source.weight != 1 for source in sources):
        notes.append("The sources' weights are left out: each problem counts once in an epoch.")
    if pipeline.profiles and not settings.plan.table and (profile := pipeline.profiles[0]).found:
        table, overlap = read_difficulty(profile), pipeline.outcomes.get("problems-overlap")
        answers = read_grades(profile).select("problem_id", "tokens")
        read = "Buckets" if answer_tokens else "Buckets and lengths"
        notes.append(f"{read} are those of the cached profile of {len(table):,} problems.")
        left_out = overlap.facts["problem_ids"] if overlap and overlap.found else ()
        return Evidence(table, answers, benchmarks, tuple(left_out))
    sizes = [
        _size(settings, model, source, pipeline.train_problems, settings.data.limit, _HUB_TRAIN, notes)
        for source in sources
    ]
    count, longest = sum(own.problems for own in sizes), max(own.longest_prompt for own in sizes)
    prompt = sum(own.problems / count * own.mean_prompt for own in sizes)
    if settings.plan.table:
        table = read_table(Path(settings.plan.table).expanduser()).select(REQUIRED).head(count)
        notes.append("Buckets are those of plan.table. The lengths of the answers are assumed.")
        return Evidence(table.with_columns(prompt_tokens=prompt), None, benchmarks, longest_prompt=longest)
    length = answer_tokens or assumed_answer_tokens(settings.sampling.max_tokens)
    notes.append(
        f"No profile is cached. {count:,} problems are assumed to be as hard as in the paper's 7B profile, with "
        f"{prompt:.0f} tokens a prompt and {length:,.0f} an answer "
        "on average. `sgpo profile` finds the real figures."
    )
    return Evidence(assumed_table(count, prompt), None, benchmarks, longest_prompt=longest)


class _Size(NamedTuple):
    problems: int
    mean_prompt: float
    longest_prompt: float


def _size(
    settings: Settings,
    model: ModelOutline,
    source: ProblemSource,
    stored: Problems | None,
    limit: int | None,
    unknown: int,
    notes: list[str],
) -> _Size:
    if stored and all(part.found for part in stored.parts):
        lengths = stored.frame.filter(source=source_name(source))["prompt_ids"].list.len()
        return _Size(len(lengths), float(lengths.sum()) / len(lengths), max(lengths))
    if is_hub_name(source.path):
        known = PROBLEMS.get(source.path.partition("@")[0])
        count, prompt, longest = known or limit or unknown, float(_HUB_PROMPT_TOKENS), _HUB_PROMPT_TOKENS
        if not known:
            notes.append(f"{source_name(source)} is not downloaded for an estimate: {count:,} problems are assumed.")
    else:
        verifier, is_the_row = settings.verifier_for(source), bool(settings.environment.factory)
        gold = verifier.verifier in RULE_VERIFIERS and not is_the_row
        needs = Needs(settings.prompt_for(source), gold, whole_rows=is_the_row, is_the_row=is_the_row)
        needs = with_tests(needs, verifier) if verifier.verifier == "code" else needs
        read = load_problems(source, settings.data.seed, lambda golds: [True] * len(golds), None, needs)
        lengths = model.prompt_tokens(settings, source, read)
        count, prompt, longest = len(lengths), float(lengths.sum()) / len(lengths), max(lengths)
    most = settings.data.max_prompt_tokens or longest
    return _Size(min(count, limit or count), min(prompt, most), min(longest, most))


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
    from sgpo_core.cluster.engines import Engines

    with closing(Engines(Layout(), Base(folder, context=1024), "cpu")) as engines:
        engines.start_training(UpdateOptions(lr=1e-6, max_tokens=1024), None, 0)
        yield _EngineProbe(engines)
