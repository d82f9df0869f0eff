"""A key describes all that its result depends on."""

import functools
import json
import shutil
import sys
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields, is_dataclass
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from unittest.mock import patch

import pytest

import sgpo_core.stages
from sgpo_core.config.load import load_settings, setting_fields
from sgpo_core.config.merge import MergeSettings
from sgpo_core.config.plan import PlanSettings
from sgpo_core.config.train import TrainSettings
from sgpo_core.engines.local import LocalEngines
from sgpo_core.errors import SgpoError
from sgpo_core.pipeline import run as pipeline
from sgpo_core.problems import fingerprint
from sgpo_core.rollout.torch_sampler import TorchSampler
from sgpo_core.stages.cache import Cache
from sgpo_core.stages.keys import Unkeyed, describe, view_of
from sgpo_core.stages.samples import SamplesStage
from sgpo_core.stages.stage import Stage
from sgpo_core.store.digests import digest
from sgpo_core.store.store import Store
from support.runs import final_weights, made, run, session
from support.tiny import save_model, save_problems

WATCHED = {
    "problems": "problems-train",
    "profile": "profile-samples",
    "table": "profile-table",
    "plan": "plan",
    "train": "train",
    "base": "evaluate-base-test-samples",
    "sft": "train-sft-after",
}
PPO, GRPO, SFT = "train.objective=ppo", "plan.strategy=grpo", "sft.after=PAIRS"
FRUGAL, ONLINE = "plan.strategy=frugal", "plan.strategy=online"
TOOL, PYTHON, VOTE = "environment.tools=calculator", "environment.tools=python", "environment.controllers=vote"
SERVER = "resources.server=http://127.0.0.1:9"
CODE = (GRPO, "data.train=CODE", "data.eval=[]", "reward.verifier=code", "reward.code.run=a")
JUDGED = ('reward.functions=["judge"]', "reward.judge={url='http://127.0.0.1:9', model='m', rubric='{completion}'}")
PART_OF_A_VERDICT = ("model=n", "rubric={completion}?", "columns=['a']", "scale=2", "reasons=false", "options={seed=1}")
NO_PART_OF_A_VERDICT = ("url=http://127.0.0.1:8", "key_variable=KEY", "concurrency=1", "retries=1", "timeout_seconds=1")
# For each set of stages, the changes that alter exactly their keys. A tuple ends with a change to what it begins with.
CHANGES = {
    "problems profile table plan train base": [
        "model=OTHER", "prompt.template=?{problem}", "prompt.system=1", "sampling.max_tokens=4",
        'prompt.examples=[{problem="?1", answer="1"}]', "prompt.prefill=1", TOOL, "environment.factory=GAME",
        "environment.mcp=MCP",
    ],
    "problems train base": [
        (GRPO, VOTE, "data.max_prompt_tokens=9"), (GRPO, "environment.agent=AGENT"),
    ],
    "problems profile table plan train": [
        "data.train=PAIRS", "data.include=1", "data.exclude=1", 'data.where={answer="1"}',
    ],
    "problems": [
        "data.strip=true", "data.problem_column=problem", "data.answer_column=answer", "data.max_prompt_tokens=9",
        "data.encoding=cp1252", "data.choices_column=answer", "prompt.template_args={a=1}",
        "data.gym={size=1}", "data.decimal_comma=false",
    ],
    "profile table plan train": [
        "data.limit=50", ("data.limit=50", "data.seed=1"), "sampling.temperature=0.5", "profile.samples=4",
        "profile.seed=1", GRPO,
    ],
    "profile table plan train base": [
        "sampling.stop=['<end>']", "resources.precision=bfloat16", 'resources.vllm={quantization="fp8"}',
        'resources.vllm={load_format="dummy"}', "sft.before=PAIRS", VOTE,
    ],
    "profile table plan": ["plan.table=TABLE"],
    "problems table train": ["reward.timeout_seconds=9", "reward.memory_mb=99"],
    "problems plan train base": [(GRPO, "prompt.template={problem}{answer}", "prompt.columns=answer")],
    "problems train": ["reward.functions=FUNCTIONS"],
    "problems table plan train": ["reward.verifier=JUDGE", "reward.extract=boxed", "reward.grade_cut_off=true"],
    "plan train": [
        "seed=1", (GRPO, "plan.group_size=4"), "plan.alpha=0.5", "plan.threshold=0.5", "plan.epochs=2",
        (ONLINE, "plan.alpha=0.5"), (ONLINE, "plan.group_size=8"), (GRPO, "teacher.model=OTHER"),
        "plan.curriculum=false", "plan.adaptive_groups=false", "plan.filter=false",
        ("plan.epochs=2", "plan.redraw_unsolved=true"), ("data.eval=LEAK", "data.keep_overlap=true"),
    ],
    "train": [
        (FRUGAL, "plan.cooling=0.5"), (ONLINE, "plan.cooling=0.5"),
        PPO, "train.lr=1e-3", "train.batch_prompts=4", "train.max_staleness=1", "train.kl=0.1",
        ("train.max_staleness=1", "train.continuous=true"), ("train.objective=m2po", "train.second_moment=0.1"),
        "train.warmup_steps=2", "train.weight_decay=0.1", "train.max_grad_norm=2", "train.clip_low=0.1",
        "train.clip_high=0.4", "train.importance_cap=3", "train.updates_per_batch=2", "train.entropy=0.1",
        "train.lora_rank=2", ("train.lora_rank=2", "train.lora_alpha=4"), (PPO, "train.critic=OTHER"),
        (PPO, "train.critic_lr=0.1"), (PPO, "train.gae_lambda=0.5"), (PPO, "train.value_weight=1"),
        (PPO, "train.value_clip=1"), ("plan.strategy=dapo", "plan.max_rounds=2"),
        ("plan.epochs=2", "plan.reprofile=true"), "train.lr_schedule=cosine", "train.mini_batches=2",
        ("train.lr_schedule=linear", "train.min_lr_ratio=0.1"), ("train.lr_schedule=linear", "train.max_steps=99"),
        *(("train.lr_schedule=linear", f"train.{own}") for own in ("max_flops=1e12", "max_hours=1")),
        ("plan.strategy=dapo", "train.max_staleness=1", "train.max_steps=99"),
        ("train.max_staleness=1", "resources.samplers=0"),
        (GRPO, "teacher.model=OTHER", "teacher.weight=2"), (GRPO, "teacher.model=OTHER", "teacher.problems=unsolved"),
        (GRPO, "teacher.model=OTHER", "teacher.model=THIRD"),
        "reward.verifier_weight=2", "reward.model=OTHER", ("reward.model=OTHER", "reward.model_weight=2"),
        ("reward.functions=FUNCTIONS", "reward.chat=true"), ("reward.functions=FUNCTIONS", "reward.score_range=[0, 2]"),
        *((*JUDGED, f"reward.judge.{own}") for own in PART_OF_A_VERDICT),
        "reward.overlong_tokens=1", ("reward.overlong_tokens=1", "reward.overlong_weight=2"),
        *((*CODE, f"reward.code.{own}") for own in ("score=share", "file=a.c", "compile=cc", "run=b")),
        "reward.length_weight=0.1", ("reward.length_weight=0.1", "reward.length_by_ease=true"),
    ],
    "train base": [
        (GRPO, VOTE, "environment.votes=2"), (GRPO, "environment.agent=AGENT", "environment.agent=SECOND"),
        *((GRPO, TOOL, f"environment.{own}") for own in ("max_turns=2", "max_tool_tokens=9", "tool_timeout_seconds=9")),
        *((GRPO, PYTHON, f"reward.sandbox.{own}") for own in ("processes=2", "file_mb=1", "output_mb=1")),
        *((GRPO, PYTHON, f"reward.sandbox.{own}") for own in ("packages=[]", "folders=/usr", "command=python")),
    ],
    "base": [
        "data.eval=LATER", "eval.samples=4", "eval.limit=5", "eval.max_tokens=5", "eval.temperature=0.5",
        "eval.top_p=0.5", "eval.seed=1", "environment.eval_controllers=vote",
    ],
    "sft": [SFT, (SFT, "sft.lr=0.1"), (SFT, "sft.epochs=2"), (SFT, "sft.batch_pairs=2"), (SFT, "sft.lora_rank=2")],
    # These decide whether and where something is computed, or how fast. At most the rounding differs.
    "": [
        "trust_remote_code=true", "reward.max_failure_share=0.5", "eval.every=2", "resources.gpus=none",
        (GRPO, "train.max_steps=2"), "train.max_flops=1e15", "train.max_hours=1", ("eval.every=2", "eval.patience=1"),
        "resources.cpu_ranks=2", "resources.sampler=vllm", "resources.learner=deepspeed", "resources.samplers=0",
        SERVER, (SERVER, "resources.server_timeout_seconds=9"),
        "resources.transfer=files", "resources.precision=float32", "resources.tensor_parallel=2",
        "resources.vllm={max_num_seqs=8}", "resources.zero_stage=3", "resources.offload=true",
        "resources.activation_checkpointing=true", "resources.micro_batch_tokens=9", "resources.max_samples=3",
        "resources.draft_tokens=0", ("teacher.model=OTHER", "teacher.server=http://127.0.0.1:9"),
        "resources.compile=true", "resources.shard_problems=9", "resources.grading_workers=1",
        "resources.check_memory=false",
        *((*JUDGED, f"reward.judge.{own}") for own in NO_PART_OF_A_VERDICT),
        (GRPO, PYTHON, "reward.sandbox.isolate=false"),
        "environment.max_turns=2", "environment.controllers=direct",
        (GRPO, "environment.agent=AGENT", "environment.max_agents=1"),
        "resources.sequence_parallel=2", "resources.train_tensor_parallel=2", "resources.expert_parallel=2",
        "resources.max_tensor_parallel=2", "resources.cluster=127.0.0.1:6379",
        "checkpoints.every_seconds=0", "checkpoints.keep=all", "name=a", "log.rollout_groups=1",
        "checkpoints.keep_best=false", "log.tensorboard=logs", "log.wandb=p",
        ("log.wandb=p", "log.wandb_offline=true"),
    ],
}  # fmt: skip
CASES = [(stages, (own,) if isinstance(own, str) else own) for stages, changes in CHANGES.items() for own in changes]
TESTED_WITH_CONTINUING = {"continues"}
TESTED_BELOW = {"data.config", "data.split", "distill.student", "distill.teacher", "distill.samples"}
TESTED_WITH_MERGING = {f"merge.{name}" for name in MergeSettings.model_fields}


@pytest.fixture(scope="module")
def keys(recipe, _finished_store, tmp_path_factory):
    """Builds only the stages that need no model. A key that depends on an unbuilt result is None."""
    folder = tmp_path_factory.mktemp("keys")
    store = Store(shutil.copytree(_finished_store, folder / "store"))
    (folder / "judge.py").write_text("def judge(completion, gold):\n    return completion == gold\n")
    (folder / "game.py").write_text("class Game:\n    def reset(self): ...\nfirst = second = print\n")
    (folder / "code.jsonl").write_text('{"problem": "?1", "tests": [{"input": "", "output": "1"}]}')
    for name in ("leak", "later"):
        (folder / name).mkdir()
    files = {
        "OTHER": save_model(folder / "other", seed=5),
        "THIRD": save_model(folder / "third", seed=6),
        "PAIRS": save_problems(folder / "pairs.jsonl", range(101, 200, 11)),
        "LEAK": save_problems(folder / "leak" / "test.jsonl", range(100, 500, 11)),
        "LATER": save_problems(folder / "later" / "test.jsonl", range(106, 1000, 33)),
        "TABLE": next(store.root.glob("profile/*/difficulty.parquet")),
        "GAME": f"{folder / 'game.py'}:Game",
        "AGENT": f"{folder / 'game.py'}:first",
        "SECOND": f"{folder / 'game.py'}:second",
        "MCP": f"{sys.executable} {Path(__file__).parents[1] / 'episodes/clients/mcp_server.py'}",
        "CODE": folder / "code.jsonl",
        "JUDGE": f"{folder / 'judge.py'}:judge",
        "FUNCTIONS": f"['{folder / 'judge.py'}:judge']",
    }

    def cheaply(cache, stage, role):
        known = cache.look_up(stage, role)
        needs_no_model = stage.kind in ("problems", "pairs", "overlap", "profile", "plan") and known.key
        is_drawn = isinstance(stage, SamplesStage) and known.key and stage.is_drawn(cache.shelf)
        with suppress(SgpoError):
            if (needs_no_model or is_drawn) and all(parent.found for parent in stage.parents):
                known = cache.on_the_way(stage, role)
        cache.made[role.name] = known

    @functools.cache
    def keys(*overrides):
        named = (override.partition("=") for override in overrides)
        settings = load_settings(str(recipe), [f"{name}={files.get(value, value)}" for name, _, value in named])
        with (
            patch.object(Cache, "_run", cheaply),
            session(store.root).opened(settings, "check", resumable=False) as (setup, cache),
        ):
            pipeline.run(setup, cache)
        *_, last = (own for own in cache.made.values() if own.kind == "phase" and not own.role.policy)
        found = {name: own.key for name, own in cache.made.items()} | {"train": last.key and last.key[:24]}
        return {stage: found.get(name) for stage, name in WATCHED.items()}

    return keys


def test_every_setting_has_a_case_here():
    assert {
        own[-1].partition("=")[0] for _, own in CASES
    } | TESTED_BELOW | TESTED_WITH_MERGING | TESTED_WITH_CONTINUING == {key for key, _ in setting_fields()}


@pytest.mark.parametrize(("stages", "overrides"), CASES, ids=[" ".join(own) for _, own in CASES])
def test_a_setting_changes_exactly_the_keys_that_depend_on_it(keys, stages, overrides):
    before, after = keys(*overrides[:-1]), keys(*overrides)
    assert {stage for stage in WATCHED if before[stage] != after[stage]} == set(stages.split())


def test_how_samples_are_sharded_and_when_states_are_saved_changes_no_result(recipe, finished, tmp_path):
    unkeyed = ["resources.shard_problems=9", "checkpoints.every_seconds=0", "eval.every=5"]
    fresh, stored = run(recipe, tmp_path / "fresh", *unkeyed), run(recipe, finished)
    assert final_weights(fresh) == final_weights(stored)
    assert fresh["scores"] == stored["scores"]


@pytest.mark.parametrize(("owner", "method"), [(TorchSampler, "add"), (LocalEngines, "update")])
@pytest.mark.parametrize("edited", ["judge.py", "rule.py", "model/model.safetensors", "model/tokenizer.json"])
def test_a_file_that_changes_during_a_run_stops_it_and_spoils_nothing(
    recipe, tmp_path, monkeypatch, owner, method, edited
):
    shutil.copytree(recipe.with_name("model"), tmp_path / "model")
    (tmp_path / "judge.py").write_text("from rule import judge\n")
    (tmp_path / "rule.py").write_text("def judge(completion, gold):\n    return completion == gold\n")
    overrides = [f"model={tmp_path / 'model'}", f"reward.verifier={tmp_path / 'judge.py'}:judge", "train.max_steps=1"]
    overrides += ["data.limit=16", "eval.limit=2", "eval.samples=2"]
    file, real = tmp_path / edited, getattr(owner, method)
    original = file.read_bytes()

    def edit_first(*arguments):
        (tmp_path / "draft").write_bytes(original + b"\n")
        (tmp_path / "draft").replace(file)
        return real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(SgpoError, match="changed during the run"):
        patch.setattr(owner, method, edit_first)
        run(recipe, tmp_path / "store", *overrides)
    file.write_bytes(original)
    redone = made(run(recipe, tmp_path / "store", *overrides))
    assert "train-epoch1-g2" in redone
    assert ("profile-samples" in redone) == (method == "add")


@pytest.mark.parametrize("override", ["data.config=other", "data.split=other"])
def test_the_part_of_a_data_set_that_is_read_is_in_the_key(tmp_path, override):
    for part in ("main/train", "main/other", "other/train"):
        (tmp_path / part).parent.mkdir(exist_ok=True)
        save_problems(tmp_path / f"{part}.jsonl", [len(part), 7 * part.count("other")])
    chosen = [f"data.train={tmp_path}", "data.config=main", "data.split=train"]
    sources = (load_settings(None, own).data.train_sources()[0] for own in (chosen, [*chosen, override]))
    assert len({digest(fingerprint(source, 0)) for source in sources}) == 2


def test_the_settings_of_distillation_change_what_follows_from_them(recipe, finished, tiny):
    def redone(*overrides):
        return made(run(recipe, finished, "eval.limit=2", "eval.samples=2", *overrides, command="distill"))

    assert "train-sft-student" in redone()
    for override in ("distill.samples=4", "distill.teacher=base"):
        assert redone(override) >= {"distill-samples", "distill-answers", "problems-pairs-student"}
    another = redone(f"distill.student={tiny('qwen3')}")
    assert "train-sft-student" in another and not another & {"distill-samples", "distill-answers"}


def test_a_new_field_changes_a_key_only_once_it_is_used():
    @dataclass(frozen=True, eq=False)
    class Before(Stage):
        kind = "plan"
        train: TrainSettings

    @dataclass(frozen=True, eq=False)
    class After(Before):
        added: int = 3
        label: Unkeyed[str] = ""

    own = TrainSettings(lr=0.5)
    assert Before(own).key == After(own).key == After(own, label="a").key != After(own, 4).key
    assert describe(After(own, 4)) == {"train": {"lr": 0.5}, "added": 4}


def defaults_left_out_of_keys():
    plan = PlanSettings().model_dump()
    found = {key: field.get_default(call_default_factory=True, validated_data=plan) for key, field in setting_fields()}
    modules = [import_module(own.name) for own in iter_modules(sgpo_core.stages.__path__, "sgpo_core.stages.")]
    for own in {
        own for module in modules for own in vars(module).values() if isinstance(own, type) and is_dataclass(own)
    }:
        if issubclass(own, Stage) or own.__name__ in ("Sampling", "Limits", "Needs", "Data", "Drawing"):
            keyed = (field for field in fields(own) if field.default is not MISSING and view_of(field))
            found |= {f"{own.__name__}.{field.name}": field.default for field in keyed}
    unkeyed_sections = ("resources.", "checkpoints.", "log.")
    return json.loads(json.dumps({name: own for name, own in found.items() if not name.startswith(unkeyed_sections)}))


def test_the_defaults_stand_still():
    """Keys leave them out. So one that changes needs a new version of the stages that read it, and then this file."""
    then, now = json.loads(Path(__file__).with_name("defaults.json").read_text()), defaults_left_out_of_keys()
    assert {name: own for name, own in now.items() if name in then} == {name: then[name] for name in then.keys() & now}
    assert [name for name in now.keys() - then.keys() if now[name] not in (None, [])] == [], "add these to the file"
