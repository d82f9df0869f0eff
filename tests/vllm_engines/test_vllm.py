"""Real vLLM on the CPU. `make test-vllm` runs these in an environment of their own."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import polars as pl
import pytest
import torch
from packaging.requirements import Requirement
from packaging.version import Version

from sgpo_core.rollout.sampler import Decoding, Request
from sgpo_core.training.options import MemoryOptions, UpdateOptions
from support.episodes import check_log_probs
from support.plain import LONG_PROMPT, awkward_groups, logprob_gap, plain_logprobs, plain_model
from support.ranks import engines_for, sample_on, saved
from support.runs import made, run, scores, sgpo_json, stage_path, wait_until
from support.stops import check_stop_strings
from support.tiny import ARCHITECTURES, EOS, save_model

DECODING = Decoding(8, (EOS, 4), temperature=0.7)
TESTS = Path(__file__).parents[1]
pytestmark = pytest.mark.usefixtures("ray")


def test_the_learners_log_probs_are_vllms_over_several_turns(caller, tmp_path):
    with engines_for(caller / "model", tmp_path, sampler="vllm") as engines:
        check_log_probs(engines, caller)


@pytest.mark.parametrize(
    ("architecture", "layout"),
    [
        ("llama", {"ranks": 2, "learner": "deepspeed", "memory": MemoryOptions(zero_stage=3)}),
        ("qwen2", {}),
        # Both ranks hold the one key head.
        ("qwen2", {"ranks": 2, "learner": "deepspeed", "tensor_parallel": 2, "lora_rank": 3}),
        ("qwen3", {"ranks": 2, "samplers": 1, "lora_rank": 3}),
    ],
)
def test_log_probs_agree_after_a_sync_and_not_without_one(tmp_path, architecture, layout):
    folder = save_model(tmp_path / "model", architecture, intermediate_size=128)
    requests, model = [Request(LONG_PROMPT, range(4)), Request(LONG_PROMPT, range(3, 6))], plain_model(folder)
    with engines_for(folder, tmp_path, sampler="vllm", **layout) as engines:

        def sample():
            return sorted(sample_on(engines, requests, DECODING), key=lambda rollout: (rollout.request, rollout.index))

        engines.rehearse_sync()
        first = sample()
        assert [(rollout.request, rollout.index) for rollout in first] == [(0, i) for i in range(4)] + [
            (1, i) for i in range(3)
        ]
        assert logprob_gap(first, model) < 1e-4
        # Of long samples, only the two with seed 3 are the same, whichever replica drew them.
        assert first[3].tokens == first[4].tokens
        assert len({tuple(rollout.tokens) for rollout in sample_on(engines, requests, Decoding(24, ()))}) == 6
        assert all(rollout.finished == (rollout.tokens[-1] in (EOS, 4)) for rollout in first)
        assert not any({EOS, 4} & set(rollout.tokens[:-1]) for rollout in first)

        for lora_rank in dict.fromkeys([None, layout.get("lora_rank")]):
            engines.start_training(UpdateOptions(lr=1e-2, max_tokens=8, lora_rank=lora_rank), None, 0)
            for step in (1, 2):
                sample()
                engines.update(awkward_groups(), step)
                model.load_state_dict(saved(engines, state := tmp_path / f"state-{lora_rank}-{step}"), strict=False)
                stale = sample()
                assert all(rollout.work.tokens < 100 for rollout in stale), "the prompt should come from the cache"
                assert logprob_gap(stale, model) > 0.05

                engines.sync(step)
                fresh = sample()
                assert logprob_gap(fresh, model) < 1e-4
                assert {version for rollout in fresh for version in rollout.versions} == {step}

        engines.use_weights(str(folder))
        assert logprob_gap(sample(), plain_model(folder)) < 1e-4
        if lora_rank:
            engines.use_weights(str(folder), str(state / "adapter"))
            assert logprob_gap(sample(), model) < 1e-4


@pytest.mark.parametrize("layout", [{"lora_rank": 3}, {"ranks": 3, "samplers": 2, "tensor_parallel": 2}])
def test_unfinished_answers_go_on_under_new_weights_and_each_token_names_its_own(tmp_path, layout):
    folder = save_model(tmp_path / "model", "qwen3", intermediate_size=128)
    options = UpdateOptions(lr=1e-2, max_tokens=8, lora_rank=layout.get("lora_rank"))
    with engines_for(folder, tmp_path, sampler="vllm", **layout) as engines:
        engines.start_training(options, None, 0)
        engines.update(awkward_groups(), 1)
        [futures] = engines.queue.submit([Request(LONG_PROMPT, range(3))], Decoding(200, (), temperature=0.7))
        wait_until(lambda: engines.queue.usage.passes, "the first pass", pause=0.001)
        engines.sync(1)
        fresh = sample_on(engines, [Request(LONG_PROMPT, range(3))], DECODING)
        rollouts, trained = [future.result() for future in futures], plain_model(folder)
        trained.load_state_dict(saved(engines, tmp_path / "state"), strict=False)
    assert logprob_gap(fresh, trained) < 1e-4, "a new prompt must miss the keys that the running answers hold"
    for rollout in rollouts:
        old = rollout.versions.count(0)
        assert 0 < old < 200 and list(rollout.versions) == [0] * old + [1] * (200 - old)
        gaps = (
            plain_logprobs(plain_model(folder), LONG_PROMPT, rollout.tokens, 0.7) - torch.tensor(rollout.logprobs)
        ).abs()
        assert gaps[:old].max() < 1e-4 < 1e-3 < gaps[old]


def outcomes_of(script, *arguments, **environment):
    environment |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    environment |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, Path(__file__).with_name(script), *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return dict(re.findall(r"^outcome (.*?): (.*)", done.stdout, re.MULTILINE))


def test_the_version_for_gpus_syncs_every_family(tmp_path):
    names = [name for name in ARCHITECTURES if name not in ("gpt2", "gemma2", "qwen2-window", "mistral-window")]
    wheel = Path(sys.prefix, "supported")
    folders = [save_model(tmp_path / name, name) for name in names]
    outcomes = outcomes_of(
        "makers_models.py", tmp_path, *folders, PYTHONPATH=f"{wheel}:{TESTS}", VLLM_TARGET_DEVICE="cpu"
    )
    tested = Version(outcomes.pop("version"))
    assert outcomes == dict.fromkeys(names, "synced")
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    [allowed] = [each.specifier for each in map(Requirement, extras["gpu"]) if each.name == "vllm"]
    assert tested in allowed and f"{tested.major}.{tested.minor + 1}" not in allowed


NEWER_KERNELS = pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="vLLM needs a newer processor")


@pytest.mark.parametrize(
    ("precision", "tolerance", "names"),
    [
        ("float32", 1e-4, ["olmo3", "smollm3", "phi3", "gemma3", "gemma3-multimodal", "gemma4", "gemma4-multimodal"]),
        pytest.param("float32", 1e-4, ["qwen3-moe", "mixtral", "glm4-moe"], marks=NEWER_KERNELS),
        # Their kernels take nothing but bfloat16, which has 8 bits of precision.
        pytest.param("bfloat16", 0.1, ["qwen3.5", "qwen3.5-multimodal", "gpt-oss"], marks=NEWER_KERNELS),
    ],
)
def test_each_family_samples_as_it_was_trained_after_a_sync_and_from_its_export(tmp_path, precision, tolerance, names):
    folders = [save_model(tmp_path / name, name) for name in names]
    outcomes = outcomes_of("families.py", tmp_path, precision, *folders, PYTHONPATH=str(TESTS))
    assert list(outcomes) == names
    if refusal := outcomes.pop("gpt-oss", None):
        # This version never reloads the attention sinks. The one for GPUs does.
        assert "vLLM cannot take new weights" in refusal and "The weight sync failed" in refusal
    for name, gaps in outcomes.items():
        stale, synced, exported = map(float, gaps.split())
        assert max(synced, exported) < tolerance < stale / 5, name


def test_the_checksums_catch_a_broken_sync(tiny, tmp_path):
    outcomes = outcomes_of("broken_sync.py", tiny(), tiny(seed=1), tmp_path)
    assert len(outcomes) == 9
    assert {outcomes.pop(name) for name in ("sound", "sound rehearsal", "sound adapter")} == {"synced"}
    assert all("The weight sync failed" in outcome for outcome in outcomes.values()), outcomes
    assert "layer 0" in outcomes["ignored"] and 'resources.sampler="torch"' in outcomes["ignored in the rehearsal"]
    assert "o_proj" in outcomes["rows_swapped"] and "mlp" in outcomes["tensors_swapped"]
    assert outcomes["stale head"].endswith("differ from the learner's in the embeddings, head or last norm.")


def test_the_whole_pipeline_on_two_zero_3_ranks(recipe, tmp_path, prefect_home):
    cluster = ["resources.sampler=vllm", "resources.cpu_ranks=2", "resources.zero_stage=3", "plan.epochs=8"]
    result = sgpo_json("run", recipe, "--store", tmp_path, *(f"--set={setting}" for setting in cluster))
    assert scores(result)["final"] > scores(result)["base"] + 0.1
    steps = pl.read_parquet(stage_path(result, "train-epoch8-g8") / "steps.parquet")
    assert steps["logprob_gap"].max() < 1e-4
    assert not made(run(recipe, tmp_path, "plan.epochs=8")), "the engines are no part of a key"

    with engines_for(result["model"], tmp_path, sampler="vllm") as engines:
        assert (
            logprob_gap(sample_on(engines, [Request(LONG_PROMPT, range(2))], DECODING), plain_model(result["model"]))
            < 1e-3
        )


def test_frugal_in_mini_batches_on_two_zero_3_ranks(recipe, tmp_path):
    cluster = ["resources.sampler=vllm", "resources.cpu_ranks=2", "resources.zero_stage=3"]
    result = scores(run(recipe, tmp_path, *cluster, "plan.strategy=frugal", "plan.epochs=3", "train.mini_batches=2"))
    assert result["final"] > result["base"] + 0.1


def test_stop_strings_end_an_answer_where_they_do_on_the_torch_sampler(tmp_path):
    folder = save_model(tmp_path / "model", intermediate_size=128)
    with engines_for(folder, tmp_path, sampler="vllm") as engines:
        check_stop_strings(lambda *arguments: sample_on(engines, *arguments), folder)
