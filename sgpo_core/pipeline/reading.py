"""Reads a run's files. All of them come first, so that a bad one is found before any long work."""

from dataclasses import dataclass, replace

from sgpo_core.config.data import ProblemSource
from sgpo_core.config.environment import name_of
from sgpo_core.config.prompt import PromptSettings
from sgpo_core.episodes.spec import EnvironmentSpec
from sgpo_core.pipeline.setup import Setup
from sgpo_core.problems import benchmarks_by_name, training_by_name
from sgpo_core.stages.cache import Cache
from sgpo_core.stages.made import Made
from sgpo_core.stages.overlap import OverlapStage
from sgpo_core.stages.pairs import FilePairsStage
from sgpo_core.stages.problems import Data, ProblemsStage
from sgpo_core.stages.subset import Part, Subset
from sgpo_core.store.records import Role

Benchmarks = dict[str, Subset]


@dataclass(frozen=True)
class Inputs:
    problems: Subset
    benchmarks: Benchmarks
    overlap: Made | None
    """The training problems that a benchmark also has."""
    pairs_before: Made | None
    pairs_after: Made | None


def read_inputs(setup: Setup, cache: Cache) -> Inputs:
    problems, benchmarks = read_problems(setup, cache), read_benchmarks(setup, cache)
    kept_out, overlap = _kept_out(setup, benchmarks), None
    if kept_out:
        stage = OverlapStage(problems, kept_out, by_rows=bool(setup.settings.environment.factory))
        overlap = cache.get(stage, Role(part="problems", name="problems-overlap"))
    return Inputs(
        problems, benchmarks, overlap, *(_pairs(setup, cache, when, kept_out) for when in ("before", "after"))
    )


def read_problems(setup: Setup, cache: Cache) -> Subset:
    settings, sources = setup.settings, training_by_name(setup.settings.data)
    parts = []
    for name, source in sources.items():
        role = Role(
            part="problems", name=f"problems-train-{name}" if len(sources) > 1 else "problems-train", source=name
        )
        parts.append(_part(setup, cache, source, role))
    return Subset(tuple(parts), settings.data.limit, settings.environment.controllers)


def read_benchmarks(setup: Setup, cache: Cache, prefix: str = "problems-eval") -> Benchmarks:
    """Under several controllers, a file is one benchmark for each."""
    settings = setup.settings
    benchmarks: Benchmarks = {}
    controllers = settings.environment.eval_controllers or settings.environment.controllers
    for name, source in benchmarks_by_name(settings.data).items():
        part = _part(setup, cache, source, Role(part="problems", name=f"{prefix}-{name}", source=name, benchmark=name))
        problems = Subset((part,), settings.eval.limit, controllers)
        under = {f"{name}-{name_of(own)}": replace(problems, controllers=(own,)) for own in controllers}
        benchmarks |= under if len(under) > 1 else {name: problems}
    return benchmarks


def room_for_pairs(setup: Setup) -> int:
    return setup.model.prompt_room(0, "a pair", setup.settings.data.max_prompt_tokens)


def _part(setup: Setup, cache: Cache, source: ProblemSource, role: Role) -> Part:
    settings, verifier = setup.settings, setup.verifier(source)
    setting = "eval.max_tokens" if role.benchmark and settings.eval.max_tokens else "sampling.max_tokens"
    max_tokens = settings.eval_max_tokens if role.benchmark else settings.sampling.max_tokens
    room = setup.model.prompt_room(max_tokens, setting, settings.data.max_prompt_tokens)
    data, needs = Data(source, settings.data.seed), setup.needs(source, cache.workers.grader(verifier))
    stage = ProblemsStage(
        data, needs, setup.model, room, verifier, setup.environment, answer_limit=f"{setting} = {max_tokens}"
    )
    return Part(cache.get(stage, role), stage=stage)


def _kept_out(setup: Setup, benchmarks: Benchmarks) -> tuple[Made, ...]:
    """The files whose problems may not be trained on."""
    files = dict.fromkeys(problems.parts[0].made for problems in benchmarks.values())
    return () if setup.settings.data.keep_overlap else tuple(files)


def _pairs(setup: Setup, cache: Cache, when: str, kept_out: tuple[Made, ...]) -> Made | None:
    settings = setup.settings
    if not (source := settings.sft.source(when)):
        return None
    if when == "before":
        # A pair's answer is whole, so it needs no prefill.
        prompt, tools = settings.prompt.model_copy(update={"prefill": None}), setup.environment
    else:
        # Instructions are not problems, so they get no template that asks for a boxed answer.
        prompt = PromptSettings(template="{problem}", template_args=settings.prompt.template_args)
        tools = EnvironmentSpec()
    stage = FilePairsStage(
        setup.model, settings.sampling.stop, room_for_pairs(setup), Data(source), prompt, kept_out, tools
    )
    return cache.get(stage, Role(part="problems", name=f"problems-pairs-{when}", policy=when))
