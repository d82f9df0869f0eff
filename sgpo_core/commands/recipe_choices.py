"""Chooses a first recipe's settings, from what a problem file holds and what hardware there is."""

import json
import re
from contextlib import suppress
from typing import Any

from sgpo_core.config.load import merged, settings_from
from sgpo_core.config.settings import Settings
from sgpo_core.engines.host import installed
from sgpo_core.errors import InputError
from sgpo_core.estimate.cluster import GIB, Cluster, find_cluster
from sgpo_core.estimate.configs import find_architecture
from sgpo_core.estimate.sizing import CPU_MODEL, GPU_MODELS, first_sizes, fits, ways_to_train
from sgpo_core.pipeline.evidence import ModelOutline
from sgpo_core.pipeline.setup import Setup
from sgpo_core.problems import Needs, ProblemSet, load_problems
from sgpo_core.problems.cleaning.holdout import held_out, trained_on
from sgpo_core.problems.cleaning.programs import quotes_its_tests
from sgpo_core.problems.cleaning.suites import Suite, suite_of
from sgpo_core.problems.problem_set import Unusable
from sgpo_core.rewards.grader import Grader

_LETTERS = re.compile(r"\(?[A-J]\)?\.?|(?=[A-J]{2})A?B?C?D?E?F?G?H?I?J?")
_OPTIONS = re.compile(r"(?is)(?<!\w)A ?[).:}].*(?<!\w)B ?[).:}]")
_PROSE = re.compile(r"(?:(?<![\\\w])[^\W\d_]{2,}[,.;:]? +){5}")
_ROWS_LOOKED_AT = 200
_LEAST_HELD_OUT = 4
_WITHOUT_A_GOLD = """Say what a good answer is, by running `sgpo init` again with one of these:
  --set data.answer_column=NAME       if a column does hold short answers
  --set reward.verifier=FILE.py:NAME  for a function of yours that scores an answer (docs/functions.md)
  --set reward.verifier=judge         for a model that scores by a rubric (docs/functions.md); it also needs
                                      reward.judge.url, reward.judge.model and reward.judge.rubric
For programs, give each row its `tests` (docs/rewards.md)."""


class Draft:
    """Our choices with their reasons. What the user set always goes before them."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.given = given
        self.chosen: dict[str, tuple[Any, str]] = {}
        self.notes: list[str] = []

    def is_given(self, key: str) -> bool:
        section, _, name = key.rpartition(".")
        return name in (self.given.get(section, {}) if section else self.given)

    def choose(self, key: str, value: Any, why: str = "") -> None:
        if not self.is_given(key):
            self.chosen[key] = value, why

    def trying(self, choices: dict[str, tuple[Any, str]]) -> "Draft":
        other = Draft(self.given)
        other.chosen, other.notes = dict(self.chosen), self.notes
        for key, choice in choices.items():
            other.choose(key, *choice)
        return other

    def values(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, (value, _) in self.chosen.items():
            section, _, name = key.rpartition(".")
            (values.setdefault(section, {}) if section else values)[name] = value
        return merged(values, self.given)

    def settings(self) -> Settings:
        return settings_from(self.values())


def choose_hardware(draft: Draft) -> tuple[Cluster, bool]:
    cluster, is_local = find_cluster(draft.settings().resources)
    if not is_local:
        draft.notes.append("resources.gpus asks for more GPUs than there are here, so the sizes are for H100s.")
    elif cluster.device.is_gpu:
        if cluster.devices > 1 and not installed("deepspeed"):
            draft.choose("resources.gpus", 1, f"To use all {cluster.devices} GPUs, install sgpo[gpu] and remove this.")
            cluster, is_local = find_cluster(draft.settings().resources)
        if not installed("vllm"):
            draft.notes.append("vLLM is not installed, so sampling will be slow. The extra sgpo[gpu] brings it.")
    return cluster, is_local


def completed(draft: Draft, cluster: Cluster, is_local: bool) -> tuple[Draft, ProblemSet]:
    """With every other choice made, and the problems as a run reads them."""
    if not (draft.is_given("reward.verifier") or draft.settings().environment.may_score):
        _choose_verifier(draft)
    _choose_prompt(draft, cluster)
    read = _read_as_a_run(draft)
    problems = _choose_benchmark(draft, read, cluster)
    _choose_sizes(draft, cluster, problems)
    return _with_a_model(draft, cluster, is_local, read), read


def _glance(settings: Settings) -> ProblemSet:
    """Whole rows, whether or not they have a gold."""
    source = settings.data.train_sources()[0].model_copy(update={"holdout": 0.0})
    needs = Needs(settings.prompt_for(source), gold=False, whole_rows=True)
    return load_problems(source, settings.data.seed, lambda golds: [True] * len(golds), None, needs)


def _suites(read: ProblemSet) -> list[tuple[str, Suite]]:
    """The problems among some that have tests. A gold that is a list also parses as Python, but asserts nothing."""
    found = []
    for problem, record in _some(read, "problem", "record"):
        with suppress(Unusable):
            suite = suite_of(json.loads(record)["columns"])
            if suite.calls or suite.streams or "assert" in suite.assertions:
                found.append((problem, suite))
    return found


def _some(read: ProblemSet, *columns: str) -> list[tuple[str, ...]]:
    """From all over the file, which may be sorted by kind."""
    return read.problems.select(columns).gather_every(1 + len(read.problems) // _ROWS_LOOKED_AT).rows()


def _choose_verifier(draft: Draft) -> None:
    settings = draft.settings()
    read, source = _glance(settings), settings.data.train_sources()[0]
    if (own := settings.verifier_for(source)).changed("verifier"):
        draft.choose("reward.verifier", own.verifier, "The task scores its own answers.")
        return
    if 2 * len(_suites(read)) > len(_some(read, "problem")):
        draft.choose("reward.verifier", "code", "The rows have tests, which each program must pass in a sandbox.")
        return
    rows = [(problem, gold) for problem, gold in _some(read, "problem", "answer") if gold]
    if not read.problems["answer"].str.len_chars().sum():
        columns = ", ".join(repr(name[:40]) for name in read.names[:40])
        raise InputError(
            f"{source.path} has no gold answers and no tests. Its columns are: {columns}.\n{_WITHOUT_A_GOLD}"
        )
    if 2 * sum(bool(_PROSE.search(gold)) or gold.startswith(('{"', '[{"')) for _, gold in rows) > len(rows):
        raise InputError(
            f"The golds of {source.path} are sentences or objects, such as {rows[0][1][:60]!r}, and no built-in rule "
            f"can tell whether an answer says the same.\n{_WITHOUT_A_GOLD}"
        )
    lettered = sum(
        bool(_LETTERS.fullmatch(gold.upper()) and _OPTIONS.search(problem[-4000:])) for problem, gold in rows
    )
    # The choice verifier drops every other row, and the one for maths also compares letters.
    if lettered > 0.9 * len(rows):
        draft.choose("reward.verifier", "choice", "The problems list options, and each gold is an option's letter.")
    else:
        draft.choose("reward.verifier", "math", "An answer is right if it equals the gold, so 1/2 counts for 0.5.")


def _choose_prompt(draft: Draft, cluster: Cluster) -> None:
    settings = draft.settings()
    verifier = settings.reward.verifier
    if verifier in ("math", "choice") and not (cluster.device.is_gpu or settings.environment.may_score):
        draft.choose("reward.extract", "lenient", "A small model seldom writes a box, so a plain answer counts too.")
    if draft.is_given("prompt.template") or verifier == "gym":
        return
    if verifier == "code":
        suites = _suites(read := _glance(settings))
        quote_their_tests = 2 * sum(quotes_its_tests(*own) for own in suites) > len(suites)
        if quote_their_tests and "description" in read.names and not draft.is_given("data.problem_column"):
            draft.choose("data.problem_column", "description", "The usual column quotes the tests.")
        reads = "Read standard input, and print the result. " * bool(suites and all(own.streams for _, own in suites))
        draft.choose("prompt.template", f"{{problem}}\n\n{reads}{settings.reward.code.instruction}")
    elif verifier == "choice":
        asked = "Please reason step by step, and put the letter of your answer within \\boxed{}."
        draft.choose("prompt.template", f"{{problem}}\n\n{asked}")
    elif verifier == "math" and not settings.environment.may_score:
        draft.choose("prompt.template", settings.prompt.template)
    else:
        draft.choose("prompt.template", "{problem}", "Add whatever your reward expects of an answer's form.")


def _read_as_a_run(draft: Draft) -> ProblemSet:
    """With the real verifier, and before anything is held out."""
    settings = draft.settings()
    setup = Setup(settings)
    source = settings.data.train_sources()[0].model_copy(update={"holdout": 0.0})
    with Grader(setup.verifier(source)) as grader:
        try:
            grader.verify_setup()
        except InputError as error:
            if grader.verifier.function:
                raise
            # A missing sandbox or key is no fault of the recipe.
            draft.notes.append(f"Before a run: {error}")
        needs = setup.needs(source, grader)
        read = load_problems(source, settings.data.seed, grader.accepts_golds, grader.equal_golds, needs)
    draft.notes += [*read.warnings, *read.notes]
    if reasons := "; ".join(f"{reason}: {count:,}" for reason, count in read.reasons.items()):
        draft.notes.append(
            f"{len(read.dropped):,} of {read.read:,} rows are dropped ({reasons}). `sgpo data` lists them."
        )
    return read


def _choose_benchmark(draft: Draft, read: ProblemSet, cluster: Cluster) -> int:
    """Returns how many problems are left to train on."""
    settings, count = draft.settings(), len(read.problems)
    limit, by_text = first_sizes(cluster).eval_limit, not settings.environment.factory
    own = 'To see what training gains, name a file of other problems: eval = ["test.jsonl"].'
    share, held, left = 0.2 if count < 1000 else 0.1 if count < 10_000 else 0.05, 0, count

    def split(share: float) -> tuple[int, int]:
        """How many are held out, and how many are left once their twins are gone too."""
        chosen = held_out(read.problems, share, settings.data.seed)
        return int(chosen.sum()), int(trained_on(read.problems, chosen, by_text).sum())

    if draft.is_given("data.eval"):
        draft.choose("eval.limit", limit, "At most so many problems of each benchmark are scored.")
        return split(share)[1] if (share := settings.data.train_sources()[0].holdout) else count
    if settings.reward.verifier == "none":
        draft.choose("data.eval", [], "A benchmark needs a verifier of its own.")
        return count
    why = "There are too few problems to hold some out."
    if share * count >= _LEAST_HELD_OUT:
        why = "These problems are so alike that none would be left once the twins of the held-out ones are gone."
        with suppress(InputError):
            held, left = split(share)
    if not held:
        draft.choose("data.eval", [], f"{why} {own}")
        draft.notes.append(f"The recipe has no benchmark. {why} Set data.eval to a file of other problems.")
        return count
    draft.choose("data.eval", [f"holdout:{share}"], f"{held:,} problems are kept out of training, as the benchmark.")
    if held > limit:
        draft.choose("eval.limit", limit, "Only so many of them are scored. More give a narrower interval.")
    return left


def _choose_sizes(draft: Draft, cluster: Cluster, problems: int) -> None:
    sizes, settings = first_sizes(cluster), draft.settings()
    if sizes.problems and problems > sizes.problems:
        draft.choose("data.limit", sizes.problems, f"It keeps a first run short. Remove it to use all {problems:,}.")
    # About half of the problems are worth training on, and those should make several steps.
    batch = min(sizes.batch_prompts, max(4, min(problems, settings.data.limit or problems) // 16))
    draft.choose("train.batch_prompts", max(batch, settings.train.mini_batches), "Problems in each step.")
    draft.choose("train.lr", sizes.lr)
    if settings.data.eval:
        draft.choose("eval.samples", sizes.eval_samples, "Answers to each benchmark problem: the k of avg@k.")


def _with_a_model(draft: Draft, cluster: Cluster, is_local: bool, read: ProblemSet) -> Draft:
    """The largest that fits, trained in the way that gives up the least."""
    settings, gpu = draft.settings(), cluster.device.is_gpu
    names = (settings.model,) if draft.is_given("model") else GPU_MODELS if gpu else (CPU_MODEL,)
    why = (
        "The largest of our usual models that fits."
        if gpu
        else "It is small enough for a CPU, so it solves only easy problems."
    )
    longest = max(read.problems["problem"].str.len_chars()) / 3
    adapters = not draft.is_given("train.lora_rank") and (not is_local or installed("peft"))
    for name in names:
        outline = ModelOutline.find(name, settings.trust_remote_code)
        policy, wanted = find_architecture(name, settings.trust_remote_code, []), first_sizes(cluster).max_tokens
        context = outline.context or 2**17
        # Half of the context is the prompt's, unless the user has said how much.
        room = context - (settings.data.max_prompt_tokens or context // 2)
        max_tokens = max(1, min(wanted, room), settings.reward.overlong_tokens or 1)
        length = max_tokens, "A longer answer is cut off, and counts as wrong. Raise this if many are."
        sized = draft.trying({"model": (name, why), "sampling.max_tokens": length})
        prompt = min(longest, outline.room_for(sized.settings(), benchmark=False))
        for way in ways_to_train(cluster, adapters):
            if fits((tried := sized.trying(way)).settings(), policy, cluster, prompt):
                return tried
    raise InputError(
        f"Training {names[-1]} is estimated not to fit on {described(cluster)}. Name a smaller --model, lower "
        "sampling.max_tokens or data.max_prompt_tokens, or --set resources.gpus=N for a machine with N H100s."
        + ("" if installed("peft") else " LoRA needs less memory, and the extra sgpo[lora] brings it.")
    )


def described(cluster: Cluster) -> str:
    device = cluster.device
    return f"{f'{cluster.devices} × {device.name}' if device.is_gpu else 'a CPU'} with {device.memory / GIB:.0f} GiB"
