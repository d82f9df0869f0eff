"""Whole estimates: from assumptions, from a cached profile, and as a command."""

import json
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from string import ascii_lowercase

import pytest

from sgpo_core.commands.estimate import brief_estimate, full_estimate
from sgpo_core.config.load import builtin_recipes, load_settings
from sgpo_core.config.strategies import STRATEGIES
from sgpo_core.errors import InputError
from sgpo_core.estimate import cluster
from sgpo_core.estimate.architecture import read_architecture
from sgpo_core.estimate.display import estimate_tables, recommendation
from sgpo_core.estimate.evidence import Evidence, Stored, assumed_table, expected_answers
from sgpo_core.estimate.forecast import forecast
from sgpo_core.estimate.layout import recipe_layout
from sgpo_core.estimate.lengths import Lengths
from sgpo_core.estimate.passes import passes_within_bound
from sgpo_core.estimate.published import MODELS
from sgpo_core.estimate.workload import BatchShape, Models, build_workload
from sgpo_core.rl.loop import train
from sgpo_core.rl.schedule import Schedule
from sgpo_core.rl.strategies.sources import FixedPlan
from sgpo_core.store.store import Store
from support.runs import all_steps, run, sgpo
from support.scripted import Scripted

SEVENTY_B = {
    "model_type": "llama",
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


@pytest.fixture
def brief(tmp_path):
    return lambda *overrides, recipe="paper-7b": brief_estimate(load_settings(recipe, overrides), Store(tmp_path / "s"))


@pytest.fixture
def full(tmp_path):
    def estimate(*overrides, cluster="h100", **size):
        return full_estimate(load_settings("paper-7b", overrides), Store(tmp_path / "s"), cluster, **size)

    return estimate


def methods(estimate):
    return {row["method"]: row for row in estimate["methods"]}


def model_setting(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return f"model={folder}"


def test_without_a_profile_the_plan_follows_from_the_papers_buckets(brief):
    estimate = brief()
    assert [stage["rollouts"] for stage in estimate["stages"][:4]] == [112_928, 8_776, 8_472, 20_896]
    assert "No profile of all problems is cached" in " ".join(estimate["assumptions"])


def test_the_time_is_that_of_its_parts_with_start_up_and_saves(brief):
    estimate = brief()
    seconds, phases = estimate["stage_seconds"], estimate["stages"][1:-1]
    assert list(seconds) == ["start_up", "profile", "train", "save", "evaluate"] and all(seconds.values())
    assert sum(seconds.values()) == pytest.approx(estimate["seconds"])
    assert estimate["step_seconds"] * sum(phase["steps"] for phase in phases) == pytest.approx(seconds["train"])
    saves = [brief(f"checkpoints.every_seconds={every}")["stage_seconds"]["save"] for every in (0, 10**6)]
    assert saves[0] - saves[1] == pytest.approx(288 * 12 * estimate["parameters"] / 10e9), "one for each step"


def test_every_strategy_is_costed(brief):
    rows = methods(brief())
    assert list(rows) == [*STRATEGIES, "ppo", "sft"]
    assert len({row["seconds"] for row in rows.values()}) == len(rows)
    assert rows["dapo"]["rollouts"] == rows["grpo"]["rollouts"] == rows["knapsack"]["rollouts"] == 2 * 112_928
    assert rows["greso"]["rollouts"] < rows["dapo"]["rollouts"]
    assert rows["dapo"]["steps"] < rows["grpo"]["steps"] == 2 * 221
    assert rows["ppo"]["peak_memory"] > rows["grpo"]["peak_memory"]
    assert methods(brief("plan.strategy=frugal"))["frugal"] == rows["frugal"]


def test_an_fp8_cache_holds_twice_the_tokens_and_saves_time(brief):
    plain, halved = (brief(f"resources.vllm.kv_cache_dtype={kind}", recipe="one-gpu") for kind in ("auto", "fp8_e4m3"))
    assert halved["stage_seconds"]["profile"] < 0.9 * plain["stage_seconds"]["profile"]
    assert halved["peak_memory"] == plain["peak_memory"]


def test_a_price_gives_the_cost(full):
    estimate = full("train.lora_rank=32", gpus=1, price=2.5)
    for row in (estimate, *estimate["range"], estimate["best"], *estimate["methods"]):
        assert row["cost"] == pytest.approx(2.5 * row["seconds"] / 3600)
    assert f"most likely {estimate['cost']:,.2f}" in dict(estimate_tables(estimate)[0].rows)["cost"]


def test_one_gpu_gets_lora_before_offloading(full):
    estimate = full(gpus=1)
    assert estimate["best"]["layout"]["offload"] and estimate["lora"]["seconds"] < estimate["best"]["seconds"]
    assert "LoRA" in recommendation(estimate)[1]
    followed = full(*estimate["lora"]["settings"], gpus=1)
    assert followed["fits"] and followed["seconds"] == estimate["lora"]["seconds"]


def test_this_machines_gpus_sample_with_what_is_installed(brief, monkeypatch):
    monkeypatch.setattr(cluster, "local_gpus", lambda: [cluster.PRESETS["h100"]])
    for has_vllm in (False, True):
        monkeypatch.setattr(cluster, "installed", lambda package, has=has_vllm: has)
        assert brief("resources.sampler=none", recipe="one-gpu")["layout"]["vllm"] == has_vllm


def test_a_cpus_separate_sampler_shares_its_cores(brief):
    alone, apart = (brief(f"resources.samplers={count}", recipe="demo")["cluster"] for count in (0, 1))
    assert (apart["devices"], apart["device"]["flops"]) == (2, alone["device"]["flops"] / 2)


def test_a_step_limit_and_a_reference_are_counted(brief):
    assert [(stage["steps"], stage["rollouts"]) for stage in brief("train.max_steps=5")["stages"][1:-1]] == [(5, 640)]
    estimate = brief("train.kl=0.01", "resources.activation_checkpointing=false")
    work = {part["name"]: part["work"] for part in estimate["parts"]}
    assert work["assessment"] == pytest.approx(work["training"] / 3)
    assert estimate["memory"]["reference"] == 2 * estimate["parameters"] / 8, "the eight ranks divide it"


@pytest.mark.parametrize("recipe", builtin_recipes())
def test_every_recipe_fits_its_hardware(brief, recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Users fetch this file themselves.
    rng = random.Random(0)
    stories = (" ".join("".join(rng.choices(ascii_lowercase, k=6)) for _ in range(8)) for _ in range(100))
    Path("SVAMP.json").write_text(json.dumps([{"problem": story, "answer": n} for n, story in enumerate(stories)]))
    programs = [
        {"task_id": f"MBPP/{n}", "description": f"Return {n}.", "entry_point": "f", "test": f"assert f() == {n}"}
        for n in range(500, 600)
    ]
    Path("mbpp.jsonl").write_text("\n".join(map(json.dumps, programs)))
    estimate = brief(*["resources.gpus=32"] * (recipe in ("long-32b", "moe-30b")), recipe=recipe)
    assert estimate["fits"] and estimate["runnable"]
    assert ("parameters", f"{estimate['parameters']:,}") in estimate_tables(estimate)[0].rows


@pytest.mark.parametrize("recipe", ["paper-7b", "paper-1.5b", "paper-science", "fast-7b", "long-32b", "moe-30b"])
def test_recipes_split_the_sampler_as_the_estimate_advises(recipe):
    settings, nodes = load_settings(recipe), 4 if recipe in ("long-32b", "moe-30b") else 1
    models = Models.of(settings, read_architecture(MODELS[settings.model]), None)
    evidence = Evidence(assumed_table([150] * 14_116), expected_answers(settings, Stored([])))
    workload, h100s = build_workload(settings, models, evidence), cluster.preset_cluster("h100", None, nodes)
    own = recipe_layout(settings, h100s, models.policy.kv_heads)
    splits = (split for split in (1, 2, 4, 8) if models.policy.kv_heads % split == 0)
    others = (forecast(workload, replace(own, sampler_tensor=split), h100s) for split in splits)
    assert forecast(workload, own, h100s).seconds <= 1.02 * min(
        each.seconds for each in others if not each.memory.short
    )


NO_DRAFTS = "resources.draft_tokens=0"


def test_drafts_shorten_thin_batches_for_more_flops_and_leave_full_ones_alone(brief):
    plain, drafted = brief(NO_DRAFTS), brief()
    assert plain["tokens_per_pass"] == {"alone": 1, "known": 1} and drafted["tokens_per_pass"]["known"] == 1.85
    assert (
        drafted["flops"]["executed"] > plain["flops"]["executed"]
        and drafted["flops"]["paper"] == plain["flops"]["paper"]
    )
    (profile, pairs, *_), (drafted_profile, drafted_pairs, *_) = plain["stages"], drafted["stages"]
    assert drafted_pairs["decode_passes"] == pytest.approx(pairs["decode_passes"] / 1.85, rel=0.01)
    assert drafted_profile["seconds"] == pytest.approx(profile["seconds"], rel=0.02)


def test_fast_7b_does_the_work_of_the_default_strategy_in_about_half_the_time(brief):
    paper, fast = brief(NO_DRAFTS, "plan.strategy=online"), brief(NO_DRAFTS, recipe="fast-7b")
    assert fast["flops"] == pytest.approx(paper["flops"], rel=0.01) and fast["seconds"] < 0.55 * paper["seconds"]
    assert paper["layout"]["max_staleness"] == 0
    assert brief("train.continuous=true", recipe="fast-7b")["peak_memory"] > fast["peak_memory"], "vLLM stays awake"


@pytest.mark.parametrize("schedule", [Schedule(), Schedule(8), Schedule(8, overlap=True), Schedule(8, continuous=True)])
def test_the_passes_are_those_that_the_schedule_takes(tmp_path, schedule):
    problems, limit, size = 16 * 45, 400, ["plan.strategy=grpo", "plan.group_size=2", "train.batch_prompts=16"]
    stale = [f"train.max_staleness={schedule.max_staleness}", f"train.continuous={str(schedule.continuous).lower()}"]
    place = ["resources.gpus=2", "resources.samplers=1"] if schedule.overlap else ["resources.gpus=1"]
    own = [f"data.limit={problems}", "plan.epochs=1", "data.eval=[]", f"sampling.max_tokens={limit}"]
    settings = load_settings("paper-1.5b", [*size, *stale, *place, *own, "resources.sampler=torch", NO_DRAFTS])
    [stage] = brief_estimate(settings, Store(tmp_path))["stages"]
    lengths = Lengths.assumed(limit / 2, limit)
    sampler = Scripted(lambda problem_id, seed: [0] * round(lengths.at(random.Random(seed).random())))
    list(train(sampler.steps(FixedPlan([(str(n), 2) for n in range(problems)], 16), range(1, 99)), sampler, schedule))
    assert stage["decode_passes"] == pytest.approx(sampler.passes, rel=0.15)


@pytest.mark.parametrize("steps", [30, 300])
def test_a_long_tail_takes_the_continuous_passes_that_were_simulated(steps):
    def length(seed):
        return min(400, 1 + int(random.Random(seed).expovariate(1 / 50)))

    sampler = Scripted(lambda problem_id, seed: [0] * length(seed), slots=9999)
    source = FixedPlan([(str(n), 2) for n in range(16 * steps)], 16)
    list(train(sampler.steps(source, range(1, 999)), sampler, Schedule(8, continuous=True)))
    step = BatchShape(16, 2, 1, Lengths.of([length(seed) for seed in range(9999)]))
    assert passes_within_bound(step, steps, 8) == pytest.approx(sampler.passes, rel=0.15)


def test_the_recipes_split_gives_way_to_a_model_with_fewer_heads(brief):
    assert brief("model=Qwen/Qwen2.5-Math-1.5B", "resources.max_tensor_parallel=4")["layout"]["sampler_tensor"] == 2


def test_the_printed_settings_give_the_best_layout(full):
    estimate = full("resources.tensor_parallel=1")
    layouts, best = estimate["layouts"], estimate["best"]
    assert [row["seconds"] for row in layouts] == sorted(row["seconds"] for row in layouts)
    schedules = {row["layout"]["schedule"] for row in layouts}
    assert schedules == {"co-located", "hybrid", "disaggregated", "fused", "asynchronous"}
    assert {row["layout"]["schedule"] for row in layouts if row["runnable"]} == schedules - {"fused"}
    assert best["seconds"] == min(row["seconds"] for row in layouts if row["runnable"])
    again = full("resources.tensor_parallel=1", *best["settings"])
    assert (again["layout"], again["seconds"], again["fits"]) == (best["layout"], best["seconds"], True)


def test_experts_bring_every_technique_into_the_ranking(full, tmp_path):
    config = SEVENTY_B | {"model_type": "mixtral", "hidden_size": 4096, "num_hidden_layers": 32}
    estimate = full(model_setting(tmp_path, config | {"intermediate_size": 14336, "num_local_experts": 8}), nodes=4)
    used = {name for row in estimate["layouts"] for name in row["layout"]["techniques"]}
    assert used >= {"data", "tensor", "pipeline", "sequence", "context", "expert", "ZeRO-1", "ZeRO-3", "checkpointing"}
    runnable = {name for row in estimate["layouts"] if row["runnable"] for name in row["layout"]["techniques"]}
    assert used - runnable == {"tensor", "pipeline", "sequence"}, "sgpo does not divide a Mixtral's layers"


@pytest.mark.parametrize(("name", "technique"), [("long-32b", "context"), ("moe-30b", "expert")])
def test_the_large_recipes_fit_four_nodes_and_so_does_their_best_layout(tmp_path, name, technique):
    def estimate(*overrides):
        return full_estimate(load_settings(name, overrides), Store(tmp_path), "h100", None, 4)

    own = estimate()
    assert own["fits"] and own["runnable"] and own["layout"]["techniques"][technique] > 1
    again = estimate(*own["best"]["settings"])
    assert (again["layout"], again["fits"]) == (own["best"]["layout"], True)


def test_several_nodes_get_a_launcher(full):
    estimate = full(nodes=4)
    assert "resources.gpus=8" in estimate["best"]["settings"], "it counts the GPUs of one node"
    assert "torchrun" in " ".join(recommendation(estimate))


def test_a_shortfall_names_changes_that_work(full, tmp_path):
    model = model_setting(tmp_path, MODELS["Qwen/Qwen2.5-Math-7B"] | {"max_position_embeddings": 131072})
    long = model, "resources.gpus=1", "train.kl=0.1", "sampling.max_tokens=65536"
    estimate = full(*long)
    assert estimate["best"] is None and not estimate["fits"]
    assert estimate["shortfall"]["bytes"] > 0
    changes = " ".join(estimate["shortfall"]["changes"])
    assert "train.lora_rank=32" in changes and "--cluster h200" in changes
    assert full(*long, "train.lora_rank=32")["best"]
    assert full(*long, cluster="h200")["best"]


@pytest.mark.parametrize(
    ("overrides", "options", "cause"),
    [
        ((), {"cluster": "tpu"}, "no cluster 'tpu'"),
        ((), {"gpus": 9, "nodes": 2}, "evenly"),
        ((), {"cluster": "local", "nodes": 2}, "one node"),
        (("resources.gpus=4096",), {"cluster": "local"}, "resources.gpus"),
        ((), {"price": 0}, "--price 0 must be above 0"),
        ((), {"price": float("nan")}, "must be above 0"),
        (("resources.gpus=0",), {"cluster": None, "price": 2}, "is for a CPU"),
        ((), {"answer_tokens": 3073}, "sampling.max_tokens = 3072"),
        (("resources.tensor_parallel=8",), {}, "4 key and value heads"),
        (("model=./missing",), {}, "not a folder"),
        (("data.train=missing.jsonl",), {}, "missing.jsonl"),
        (("plan.threshold=0.01",), {}, "No problem is learnable"),
    ],
)
def test_bad_input_is_explained(full, overrides, options, cause):
    with pytest.raises(InputError, match=cause):
        full(*overrides, **options)


def test_a_cached_profile_gives_the_real_plan_and_lengths(recipe, finished):
    real = run(recipe, finished)
    before = {path: path.stat().st_mtime_ns for path in finished.rglob("*")}
    estimate = full_estimate(load_settings(str(recipe)), Store(finished))
    assert {path: path.stat().st_mtime_ns for path in finished.rglob("*")} == before
    assert estimate["profile_cached"] and estimate["answers"]["source"] == "measured in the stored profile"
    profile, *phases, evaluation = estimate["stages"]
    assert [phase["rollouts"] for phase in phases] == [phase["rollouts"] for phase in real["plan"]["phases"]]
    assert profile["flops"]["paper"] == pytest.approx(real["ledger"][0]["paper"])
    assert evaluation["rollouts"] == real["ledger"][-1]["rollouts"]
    assert estimate["flops"]["paper"] == pytest.approx(real["flops"]["paper"], rel=0.05)


def test_the_given_length_goes_before_a_profiles(recipe, finished):
    own, given = (brief_estimate(load_settings(str(recipe)), Store(finished), None, n) for n in (None, 3))
    assert given["profile_cached"] and given["flops"]["paper"] > 1.1 * own["flops"]["paper"]
    assert [stage["rollouts"] for stage in given["stages"]] == [stage["rollouts"] for stage in own["stages"]]


def test_a_run_without_this_profile_gives_its_lengths(recipe, finished):
    steps = all_steps(run(recipe, finished))
    estimate = brief_estimate(load_settings(str(recipe), ["profile.seed=1"]), Store(finished))
    assert not estimate["profile_cached"]
    mean = pytest.approx(steps["tokens"].sum() / steps["rollouts"].sum())
    assert estimate["answers"] == {"mean": mean, "source": "from a stored run's training steps"}
    other = load_settings(str(recipe), ["model=Qwen/Qwen2.5-Math-1.5B"])
    assert "a guess" in brief_estimate(other, Store(finished))["answers"]["source"]


def test_a_guess_follows_the_limit_and_stands_beside_the_time(tmp_path):
    settings = load_settings("paper-science", ["sampling.max_tokens=8192"])
    guessed, *known = (brief_estimate(settings, Store(tmp_path), None, n) for n in (None, 2100, 4000, 6500))
    assert "4,096 tokens (a guess" in dict(estimate_tables(guessed)[0].rows)["time"]
    assert guessed["seconds"] == pytest.approx(known[1]["seconds"], rel=0.05)
    for own in known:
        least, most = (end["seconds"] for end in own["range"])
        assert guessed["range"][0]["seconds"] < least < own["seconds"] < most < guessed["range"][1]["seconds"]
    assert known[2]["flops"]["paper"] / known[0]["flops"]["paper"] == pytest.approx(6500 / 2100, rel=0.01)


def test_the_command_needs_only_a_config_and_writes_nothing(tmp_path):
    setting = model_setting(tmp_path, SEVENTY_B)
    shown = sgpo("estimate", "paper-7b", "--set", setting, "--cluster", "a100", "--gpus", 2, cwd=tmp_path).stdout
    assert "70,553,706,496" in shown and "short on each device" in shown
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]


def test_a_brief_estimate_does_without_torch(tmp_path):
    code = (
        "import json, pathlib, sys; from sgpo_core.commands.estimate import Store, brief_estimate;"
        "from sgpo_core.config.load import load_settings;"
        "json.dumps(brief_estimate(load_settings('demo'), Store(pathlib.Path('store'))), allow_nan=False);"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
