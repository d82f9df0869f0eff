"""Gathers what an estimate rests on: the model's sizes, the problems, a cached profile and the hardware."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from sgpo_core.cluster.layout import Base, Layout
from sgpo_core.config.data import ProblemSource
from sgpo_core.config.plan import PlanSettings
from sgpo_core.config.reward import RULE_VERIFIERS
from sgpo_core.config.settings import Settings
from sgpo_core.cost.calibration import calibrate_cpu, calibrate_gpu
from sgpo_core.cost.cluster import PRESET_NOTE, Cluster, local_cpu, local_gpus, preset_cluster
from sgpo_core.cost.configs import find_architecture
from sgpo_core.cost.estimate import Question, answer
from sgpo_core.cost.published import PROBLEMS
from sgpo_core.cost.workload import Evidence, Models, assumed_answer_tokens, assumed_table
from sgpo_core.curriculum.difficulty import REQUIRED
from sgpo_core.curriculum.plan import make_plan
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.problems import Needs, benchmarks_by_name, load_problems, source_name
from sgpo_core.problems.sources.files import is_hub_name
from sgpo_core.rollout.sample_queue import sample_all
from sgpo_core.rollout.sampler import Decoding, Request
from sgpo_core.stages.dag import Pipeline
from sgpo_core.stages.given_table import read_table
from sgpo_core.stages.grades import read_difficulty, read_grades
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


def brief_estimate(settings: Settings, store: Store, files: UserFiles | None = None) -> dict[str, Any]:
    """For the recipe's own layout. It times nothing, and imports torch only for an uncommon model family."""
    return _estimate(settings, store, files, None, None, None, thorough=False)


def estimate_if_possible(pipeline: Pipeline) -> dict[str, Any] | None:
    """For commands that are about something else, and should not fail for want of an estimate."""
    try:
        return brief_estimate(pipeline.settings, pipeline.workspace.store, pipeline.workspace.files)
    except SgpoError as error:
        pipeline.workspace.events.say(f"There is no estimate: {error}")
        return None


def full_estimate(
    settings: Settings, store: Store, cluster: str | None = None, gpus: int | None = None, nodes: int | None = None
) -> dict[str, Any]:
    """Also ranks the layouts, and measures this machine if the run would be on it."""
    return _estimate(settings, store, None, cluster, gpus, nodes, thorough=True)


def _estimate(
    settings: Settings,
    store: Store,
    files: UserFiles | None,
    name: str | None,
    gpus: int | None,
    nodes: int | None,
    thorough: bool,
) -> dict[str, Any]:
    notes: list[str] = []
    train = settings.train
    cluster, is_local = _cluster(settings, name, gpus, nodes)
    find = partial(find_architecture, trust_remote_code=settings.trust_remote_code, assumptions=notes)
    critic = find(train.critic) if train.critic else None
    models = Models(
        find(settings.model), critic, train.kl > 0, train.lora_rank, train.updates_per_batch, train.mini_batches
    )
    evidence = _evidence(Pipeline(settings, store, _Silent(), look_up, files), notes)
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


def _cluster(settings: Settings, name: str | None, gpus: int | None, nodes: int | None) -> tuple[Cluster, bool]:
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


def _evidence(pipeline: Pipeline, notes: list[str]) -> Evidence:
    settings, store = pipeline.settings, pipeline.workspace.store
    # Keys need the model's files and the data's revision. Where those are out of reach, nothing is found.
    with pipeline.workspace.opened(None):
        for look in (pipeline.profile, pipeline.plan) if store.keys("problems") else ():
            with suppress(SgpoError):
                look()
    benchmarks = [
        _size(pipeline, source, pipeline.benchmarks.get(name), settings.eval.limit, _HUB_BENCHMARK, notes)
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
        notes.append(f"Buckets and lengths are those of the cached profile of {len(table):,} problems.")
        left_out = overlap.facts["problem_ids"] if overlap and overlap.found else ()
        return Evidence(table, answers, benchmarks, tuple(left_out))
    sizes = [
        _size(pipeline, source, pipeline.train_problems, settings.data.limit, _HUB_TRAIN, notes) for source in sources
    ]
    count = sum(own for own, _ in sizes)
    prompt = sum(own / count * tokens for own, tokens in sizes)
    if settings.plan.table:
        table = read_table(Path(settings.plan.table).expanduser()).select(REQUIRED).head(count)
        notes.append("Buckets are those of plan.table. The lengths of the answers are assumed.")
        return Evidence(table.with_columns(prompt_tokens=prompt), None, benchmarks)
    notes.append(
        f"No profile is cached. {count:,} problems are assumed to be as hard as in the paper's 7B profile, with "
        f"{prompt:.0f} tokens a prompt and {assumed_answer_tokens(settings.sampling.max_tokens):,.0f} an answer "
        "on average. `sgpo profile` finds the real figures."
    )
    return Evidence(assumed_table(count, prompt), None, benchmarks)


def _size(
    pipeline: Pipeline,
    source: ProblemSource,
    stored: Problems | None,
    limit: int | None,
    unknown: int,
    notes: list[str],
) -> tuple[int, float]:
    """The count of problems, and the mean tokens of a prompt."""
    settings = pipeline.settings
    if stored and all(part.found for part in stored.parts):
        lengths = stored.frame.filter(source=source_name(source))["prompt_ids"].list.len()
        return len(lengths), float(lengths.sum()) / len(lengths)
    if is_hub_name(source.path):
        known = PROBLEMS.get(source.path.partition("@")[0])
        count, prompt = known or limit or unknown, float(_HUB_PROMPT_TOKENS)
        if not known:
            notes.append(f"{source_name(source)} is not downloaded for an estimate: {count:,} problems are assumed.")
    else:
        own = settings.prompt_for(source)
        needs = Needs(own, gold=settings.verifier_for(source).verifier in RULE_VERIFIERS)
        texts = load_problems(source, settings.data.seed, lambda golds: [True] * len(golds), None, needs).problems[
            "problem"
        ]
        around = len(("" if own.columns else own.template.replace("{problem}", "")) + (own.system or ""))
        characters = float(texts.str.len_chars().sum()) / len(texts) + around
        count, prompt = len(texts), characters / _CHARACTERS_PER_TOKEN + _CHAT_TOKENS
    return min(count, limit or count), min(prompt, settings.data.max_prompt_tokens or prompt)


class _Silent:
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
