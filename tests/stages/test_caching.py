"""This changed, so exactly these stages run again."""

import hashlib
import json
import shutil
from collections import Counter
from pathlib import Path

import polars as pl
import pytest

from sgpo_core.engines.local import LocalEngines
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.rewards.scorers import BUILT_IN
from sgpo_core.rollout.torch_sampler import TorchSampler
from support.runs import STEADY_GAIN, Heard, dry, made, run, scores, stage_path
from support.tiny import save_problems

PHASES = {"train-epoch1-g2", "train-epoch1-g4", "train-epoch1-g8"}
BASE = {"evaluate-base-test-samples", "evaluate-base-test"}
FINAL = {"evaluate-final-test-samples", "evaluate-final-test"}
PROFILE = {"profile-samples", "profile-table"}
PROBLEMS = {"problems-train", "problems-eval-test"}


def changed(result):
    return {name for name in made(result) if name != "report"}


def weights(result):
    return (Path(result["model"]) / "model-00001.safetensors").read_bytes()


@pytest.fixture
def sampled(monkeypatch):
    """The number of prompts in each call to the sampler."""
    calls, real = [], TorchSampler.add

    def add(self, requests, decoding):
        calls.append(len(requests))
        return real(self, requests, decoding)

    monkeypatch.setattr(TorchSampler, "add", add)
    return calls


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], set()),
        (["resources.micro_batch_tokens=9", "resources.max_samples=3", "checkpoints.every_seconds=0"], set()),
        (["train.max_steps=1000", "train.max_flops=1e20", "train.max_hours=9", "eval.every=1000"], set()),
        (["plan.group_size=4"], {"plan"}),
        (["plan.alpha=0.5"], {"plan"} | PHASES | FINAL),
        (["seed=1"], {"plan"} | PHASES | FINAL),
        (["plan.epochs=2"], {"plan"} | {name.replace("epoch1", "epoch2") for name in PHASES} | FINAL),
        (["train.lr=2e-3"], PHASES | FINAL),
        (["reward.timeout_seconds=9"], PROBLEMS | {"profile-table", "evaluate-base-test"} | PHASES | FINAL),
        (["eval.samples=4"], BASE | FINAL),
        (["eval.top_p=0.5"], BASE | FINAL),
        (["eval.limit=5"], BASE | FINAL),
        (["eval.max_tokens=5"], {"problems-eval-test"} | BASE | FINAL),
        (["profile.seed=1"], PROFILE | {"plan"} | PHASES | FINAL),
        (["plan.strategy=grpo"], {"plan", "train-epoch1-g8"} | FINAL),
    ],
)
def test_settings(recipe, finished, overrides, expected):
    assert changed(run(recipe, finished, *overrides)) == expected
    assert made(run(recipe, finished, *overrides)) == set()


def test_a_new_verifier_regrades_without_sampling(recipe, finished, tmp_path):
    source = tmp_path / "judge.py"
    graded = {"profile-table", "evaluate-base-test", "plan"} | PHASES | FINAL
    source.write_text("def judge(completion, gold):\n    return completion in (gold, '3')\n")
    assert changed(run(recipe, finished, f"reward.verifier={source}:judge")) == PROBLEMS | graded
    source.write_text("def judge(completion, gold):\n    return completion in (gold, '4')\n")
    assert changed(run(recipe, finished, f"reward.verifier={source}:judge")) == graded


def test_new_rules_grade_the_samples_again_and_pay_for_new_training(recipe, finished, monkeypatch):
    monkeypatch.setattr(BUILT_IN["math"], "rules", BUILT_IN["math"].rules + 1)
    assert changed(run(recipe, finished)) == PROBLEMS | {"profile-table", "evaluate-base-test"} | PHASES | FINAL


def test_the_model_counts_by_content(recipe, finished, tmp_path):
    model = shutil.copytree(recipe.with_name("model"), tmp_path / "moved")
    assert changed(run(recipe, finished, f"model={model}")) == set()
    data = bytearray((model / "model.safetensors").read_bytes())
    data[-4] ^= 1
    (model / "model.safetensors").write_bytes(data)
    # So small a change leaves the difficulty table as it was, and with it the plan.
    assert changed(run(recipe, finished, f"model={model}")) == PROBLEMS | PROFILE | BASE | PHASES | FINAL


def test_a_data_file_counts_by_content(recipe, finished, tmp_path, sampled):
    renamed = shutil.copy(recipe.with_name("train.jsonl"), tmp_path / "other [name].jsonl")
    assert changed(run(recipe, finished, f"data.train={renamed}")) == set()
    save_problems(renamed, [1, 2, 3, *range(100, 1000, 11)])
    assert made(run(recipe, finished, f"data.train={renamed}", command="profile")) == {"problems-train"} | PROFILE
    assert sampled == [3]
    assert changed(run(recipe, finished, f"data.train={renamed}")) == {"problems-overlap", "plan"} | PHASES | FINAL


def test_shards_and_benchmarks_share_one_queue_and_keep_their_own_results(recipe, finished, tmp_path, monkeypatch):
    files = [
        save_problems(tmp_path / f"{name}.jsonl", range(first, 1000, 110)) for name, first in (("a", 101), ("b", 102))
    ]
    # The same prompts as `a`, with golds of their own.
    (tmp_path / "c.jsonl").write_text(files[0].read_text().replace('"answer": "1"', '"answer": "2"'))
    files.append(tmp_path / "c.jsonl")
    common, step, idle = ["resources.shard_problems=4", "resources.max_samples=40"], TorchSampler.step, []

    def noted(self):
        ended = step(self)
        idle.append(not self.busy)
        return ended

    with monkeypatch.context() as patch:
        patch.setattr(TorchSampler, "step", noted)
        together = run(recipe, finished, *common, f"data.eval={json.dumps(list(map(str, files)))}")
    assert sum(idle) == 2, "the sampler runs empty once for each policy"
    shutil.rmtree(finished / "evaluation")
    for shard in finished.glob("shard/*/manifest.json"):
        if json.loads(shard.read_text())["stage"].startswith("evaluate"):
            shutil.rmtree(shard.parent)
    for file in reversed(files):
        alone = run(recipe, finished, f"data.eval={file}")
        assert alone["scores"] == [score for score in together["scores"] if score["benchmark"] == file.stem]


def test_a_smaller_limit_draws_nothing(recipe, finished, sampled):
    result = run(recipe, finished, "data.limit=20", command="profile")
    assert (result["ledger"][0]["rollouts"], result["ledger"][0]["new"]["rollouts"], sampled) == (160, 0, [])


def test_benchmark_problems_stay_out_of_the_plan_but_not_the_profile(recipe, finished, tmp_path):
    leaky = save_problems(tmp_path / "leaky.jsonl", range(100, 600, 11))
    result = run(recipe, finished, f"data.eval={leaky}", "eval.limit=2", "plan.filter=false", command="plan")
    assert not made(result) & PROFILE
    assert result["plan"]["left_out"] == 46
    assert len(pl.read_parquet(stage_path(result, "plan") / "plan.parquet")) == 82 - 46
    kept = run(recipe, finished, f"data.eval={leaky}", "data.keep_overlap=true", command="plan")
    assert kept["plan"]["left_out"] == 0


def test_one_more_epoch_ends_where_a_longer_run_does(recipe, finished, tmp_path):
    longer = run(recipe, tmp_path / "fresh", "plan.epochs=2")
    assert weights(run(recipe, finished, "plan.epochs=2")) == weights(longer)
    phases = [stage for stage in longer["stages"] if stage["name"].startswith("train")]
    steps = pl.concat(pl.read_parquet(Path(phase["path"]) / "steps.parquet") for phase in phases)
    assert steps["step"].to_list() == list(range(1, len(steps) + 1))
    assert steps["logprob_gap"].max() < 1e-4
    assert steps["rollouts"].sum() == sum(phase["rollouts"] for phase in longer["plan"]["phases"])


def test_an_evicted_part_is_rebuilt_only_when_needed(recipe, finished, tmp_path):
    expected = weights(run(recipe, shutil.copytree(finished, tmp_path / "whole"), "plan.epochs=2"))
    shutil.rmtree(finished / "optimizer")
    assert made(run(recipe, finished)) == set()
    longer = run(recipe, finished, "plan.epochs=2")
    assert made(longer) > PHASES
    assert weights(longer) == expected


def test_a_longer_run_spares_the_state_of_a_finished_one(recipe, finished):
    run(recipe, finished, "plan.epochs=2")
    assert made(run(recipe, finished)) == set()
    assert len(list((finished / "optimizer").iterdir())) == 2


@pytest.mark.parametrize("strategy", ["sgpo", "grpo", "dapo"])
def test_max_steps(recipe, finished, strategy):
    result = run(recipe, finished, "train.max_steps=2", "plan.epochs=3", f"plan.strategy={strategy}")
    assert {score["policy"]: score["step"] for score in result["scores"]} == {"base": 0, "final": 2}


def test_profiling_again_between_epochs_uses_the_trained_policy(recipe, finished):
    result = run(recipe, finished, "plan.epochs=2", "plan.reprofile=true")
    assert not made(result) & (PHASES | PROFILE)
    trained = run(recipe, finished, f"model={run(recipe, finished)['model']}", command="profile")
    first, second, expected = (
        pl.read_parquet(stage_path(own, name) / "difficulty.parquet")
        for own, name in ((result, "profile-table"), (result, "profile-epoch2-table"), (trained, "profile-table"))
    )
    assert second.equals(expected)
    assert not second.equals(first)
    assert result["ledger"][0]["rollouts"] == 2 * 82 * 8


def test_lora_learns(recipe, finished):
    result = scores(run(recipe, finished, "train.lora_rank=8", "train.lr=2e-3", *STEADY_GAIN))
    assert result["final"] > result["base"] + 0.1


def test_a_dry_run_writes_nothing_and_says_why(recipe, finished, tmp_path):
    stages = {stage["name"]: stage for stage in dry(recipe, tmp_path / "none")["stages"]}
    assert not (tmp_path / "none").exists()
    assert not any(stage["cached"] for stage in stages.values())
    assert stages["problems-train"]["key"] and stages["plan"]["key"] is stages["train"]["key"] is None
    assert made(dry(recipe, finished)) == set()

    planned = dry(recipe, finished, "train.lr=0.002")
    stages = {stage["name"]: stage for stage in planned["stages"]}
    assert stages["train-epoch1-g2"]["why"] == ["train.lr: 0.0003 → 0.002"]
    assert stages["evaluate-final-test-samples"]["why"] == ["input policy changed"]
    real = run(recipe, finished, "train.lr=0.002")
    assert made(planned) == made(real)
    assert all(stages[s["name"]]["key"] in (s["key"], None) for s in real["stages"])


def test_single_stages_name_the_command_that_makes_their_input(recipe, tmp_path):
    for missing, command in (("profile", "plan"), ("plan", "train"), ("train", "evaluate")):
        with pytest.raises(InputError, match=f"Run `sgpo {missing} "):
            run(recipe, tmp_path, command=command)
        run(recipe, tmp_path, command=missing)
    assert made(run(recipe, tmp_path, command="evaluate")) == BASE | FINAL
    assert changed(run(recipe, tmp_path)) == set()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sampling.max_tokens=512", "sampling.max_tokens = 512 and a prompt cannot fit the context"),
        ("sampling.max_tokens=510", "Every prompt is longer.*sampling.max_tokens = 510"),
        ("eval.max_tokens=600", "eval.max_tokens = 600"),
        ("model=./nowhere", "./nowhere is not a folder"),
        ("data.train=nowhere.jsonl", "nowhere.jsonl"),
        ("data.eval=nowhere.jsonl", "nowhere.jsonl"),
        ('sampling.stop=[""]', "sampling.stop"),
        ("reward.verifier=nowhere.py:judge", "nowhere.py"),
        ("resources.gpus=[63]", "GPU 63"),
    ],
)
def test_bad_input_stops_before_any_sampling(recipe, tmp_path, sampled, override, message):
    with pytest.raises(InputError, match=message):
        run(recipe, tmp_path, override)
    assert sampled == []


def test_a_profile_with_nothing_learnable_stops_before_training(recipe, tmp_path):
    with pytest.raises(InputError, match=r"nothing to learn from.*cut off"):
        run(recipe, tmp_path, "sampling.max_tokens=1")
    assert not (tmp_path / "phase").exists()


def test_an_architecture_that_cannot_be_packed_runs_with_a_notice(recipe, tiny, tmp_path):
    heard = Heard()
    small = ["plan.strategy=grpo", "train.max_steps=1", "eval.limit=2", "reward.grade_cut_off=true"]
    result = run(recipe, tmp_path, f"model={tiny('gemma2')}", *small, events=heard)
    assert sum("plain, padded path" in message for message in heard.messages) == 1
    assert json.loads((Path(result["model"]) / "config.json").read_text())["model_type"] == "gemma2"


def test_every_eos_id_and_stop_token_is_honoured(recipe, tmp_path):
    model = shutil.copytree(recipe.with_name("model"), tmp_path / "model")
    (model / "generation_config.json").write_text('{"eos_token_id": [9, 8]}')
    run(recipe, tmp_path / "store", f"model={model}", 'sampling.stop=["7"]', command="profile")
    samples = pl.read_parquet(tmp_path / "store/shard/*/samples.parquet")
    assert set("".join(samples["text"])) & set("6789") == {"6"}
    assert samples["finished"].mean() > 0.95


def test_a_sampler_that_missed_a_sync_stops_the_run(recipe, finished, monkeypatch):
    monkeypatch.setattr(LocalEngines, "sync", lambda self, version: None)
    with pytest.raises(SgpoError, match="sync failed: step 2 was sampled by version 0"):
        run(recipe, finished, "seed=5")


def test_a_run_needs_no_benchmark(recipe, finished):
    result = run(recipe, finished, "data.eval=[]")
    assert (changed(result), result.get("scores")) == (set(), None)


def test_sources_and_functions_may_be_renamed(recipe, finished, tmp_path):
    def trained(folder, first, second, code):
        (folder := tmp_path / folder).mkdir()
        (folder / f"{code}.py").write_text("def short(completion, gold):\n    return len(completion) == 1\n")
        files = [
            save_problems(folder / f"{name}.jsonl", range(n, 300, 11)) for name, n in ((first, 100), (second, 101))
        ]
        own = f"data.train={json.dumps([*map(str, files)])}", f"reward.functions=['{folder / code}.py:short']"
        return run(recipe, finished, *own, "plan.strategy=grpo", "train.max_steps=1", "eval.limit=2")

    first, renamed = trained("one", "a", "b", "rewards"), trained("other", "y", "x", "moved")
    assert changed(renamed) == set() and renamed["model"] == first["model"]


def test_a_profiles_flops_do_not_depend_on_what_the_store_held(recipe, finished, tmp_path):
    for limit in (3, 20):
        run(recipe, tmp_path, f"data.limit={limit}", "resources.max_samples=3", command="profile")
    pieced, at_once = (run(recipe, store, command="profile") for store in (tmp_path, finished))
    assert pieced["ledger"][0]["new"]["rollouts"] == 62 * 8 and pieced["flops"]["paper"] == at_once["flops"]["paper"]
    # Only the rejected drafts depend on the batches.
    assert len({own["ledger"][0]["executed"] - own["ledger"][0]["rejected"] for own in (pieced, at_once)}) == 1


def test_blocks_and_samplers_of_their_own_do_not_share_a_key(recipe, finished):
    def key(samplers):
        stages = dry(recipe, finished, "train.max_staleness=1", f"resources.samplers={samplers}")["stages"]
        return next(stage["key"] for stage in stages if stage["name"] == "train-epoch1-g2")

    assert key(0) != key(1) == key(2) == key("none")


def test_an_edit_of_a_helper_in_another_folder_grades_again(recipe, finished, tmp_path, monkeypatch):
    (tmp_path / "library").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "library"))
    monkeypatch.syspath_prepend(tmp_path / "library")
    (tmp_path / "judge.py").write_text("from far_away import judge\n")

    def successes(also):
        (tmp_path / "library/far_away.py").write_text(f"def judge(text, gold):\n    return text in (gold, {also!r})\n")
        result = run(recipe, finished, f"reward.verifier={tmp_path / 'judge.py'}:judge", command="profile")
        return pl.read_parquet(stage_path(result, "profile-table") / "difficulty.parquet")["successes"].sum()

    assert successes("none") < successes("3")


def test_a_users_files_are_hashed_once_in_a_run(recipe, tmp_path, monkeypatch):
    own, hashed, file_digest = shutil.copytree(recipe.parent, tmp_path / "own"), Counter(), hashlib.file_digest
    monkeypatch.setattr(
        hashlib, "file_digest", lambda file, how: (hashed.update([file.name]), file_digest(file, how))[1]
    )
    (own / "judge.py").write_text("SGPO_FILES = ['test.jsonl']\ndef judge(text, gold):\n    return text == gold\n")
    files = f"model={own / 'model'}", f"data.train={own / 'train.jsonl'}", f"reward.verifier={own / 'judge.py'}:judge"
    run(recipe, tmp_path / "store", *files, "data.limit=16", "eval.limit=2")
    counts = {Path(name).name: count for name, count in hashed.items() if Path(name).is_relative_to(own)}
    assert counts.keys() >= {"model.safetensors", "train.jsonl", "test.jsonl"} and set(counts.values()) == {1}
