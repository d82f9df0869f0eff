"""The estimate refuses what a run refuses, and times only what fits."""

import json
import re

import pytest

from sgpo_core.commands.estimate import full_estimate
from sgpo_core.config.load import load_settings
from sgpo_core.engines import host
from sgpo_core.errors import InputError
from sgpo_core.estimate.display import estimate_tables, recommendation
from sgpo_core.store.store import Store
from support.runs import run

TWO = "resources.cpu_ranks=2"


@pytest.fixture
def estimate(tmp_path):
    def estimate(*overrides, recipe="paper-7b", cluster="h100", gpus=1, nodes=None):
        settings = load_settings(str(recipe), overrides)
        return full_estimate(settings, Store(tmp_path / "store"), cluster, gpus, nodes)

    return estimate


def refusal(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except InputError as error:
        return str(error)
    return None


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["sampling.max_tokens=512"], "sampling.max_tokens = 512 and a prompt cannot fit"),
        (["eval.max_tokens=600"], "eval.max_tokens = 600"),
        (["data.max_prompt_tokens=510"], "data.max_prompt_tokens = 510"),
        (["sampling.max_tokens=510"], "Every prompt is longer than the limit of 2 tokens"),
        (["reward.model={model}"], "not a sequence classifier"),
        (["train.objective=ppo", "train.critic={padded}"], "cannot be a critic"),
        (["reward.verifier=gone.py:judge"], "gone.py"),
        (["reward.functions=['gone.py:style']"], "gone.py"),
        (["plan.strategy=gone.py:plan"], "gone.py"),
        (["resources.transfer=nccl"], "needs CUDA GPUs"),
        (["resources.offload=true"], "resources.offload needs"),
        (["resources.sequence_parallel=2"], "must divide the number of devices that train, which is 1"),
        ([TWO, "resources.sequence_parallel=2", "model={padded}"], "cannot be packed"),
        (["resources.cpu_ranks=4", "resources.sequence_parallel=4"], "the model's 2 attention heads"),
        ([TWO, "resources.train_tensor_parallel=2"], "the model's 1 key and value heads"),
        ([TWO, "resources.train_tensor_parallel=2", "train.lora_rank=2"], "cannot be combined with LoRA"),
        ([TWO, "resources.train_tensor_parallel=2", "resources.sequence_parallel=2"], "works alone"),
        ([TWO, "resources.expert_parallel=2"], "serves mixtral and qwen3_moe, not llama"),
        (["resources.cpu_ranks=2", "resources.learner=torch"], "runs on one device"),
    ],
)
def test_a_run_and_its_estimate_refuse_alike(estimate, recipe, tiny, tmp_path, overrides, cause):
    overrides = [each.format(model=tiny(), padded=tiny("gemma2")) for each in overrides]
    assert cause in refusal(run, recipe, tmp_path / "run", *overrides)
    assert cause in refusal(estimate, *overrides, recipe=recipe, cluster=None, gpus=None)


def test_the_positions_are_known_without_a_download(estimate):
    assert "which is 4096 tokens" in refusal(estimate, "sampling.max_tokens=32000")


def test_a_missing_package_counts_only_on_this_machine(estimate, recipe, monkeypatch):
    monkeypatch.setattr(host, "find_spec", lambda name: None)
    assert "needs peft" in refusal(estimate, "train.lora_rank=4", recipe=recipe, cluster=None, gpus=None)
    assert "needs vllm" in refusal(estimate, "resources.sampler=vllm", recipe=recipe, cluster=None, gpus=None)
    assert estimate("train.lora_rank=4", "resources.sampler=vllm", recipe=recipe)["fits"]


def test_other_gpus_get_a_runs_refusals(estimate):
    assert "runs on one device" in refusal(estimate, "resources.learner=torch", gpus=2)
    assert "leaves none of the 2 devices" in refusal(estimate, "resources.samplers=2", gpus=2)


def test_a_replica_stays_within_a_node(estimate):
    assert "over nodes of 2 GPUs" in refusal(estimate, "resources.tensor_parallel=4", gpus=4, nodes=2)


def test_a_layout_that_does_not_fit_has_no_time(estimate):
    def times(result):
        cells = (cell for table in estimate_tables(result)[:4] for row in table.rows for cell in row)
        return [cell for cell in cells if re.search(r"\d (s|min|h|days)\b", cell)]

    result = estimate()
    assert not result["fits"] and not times(result)
    assert recommendation(result)[0] == "The recipe's own layout does not fit."
    assert {"seconds", "gpu_hours", "bottleneck"} <= json.loads(json.dumps(result)).keys()
    assert times(estimate("train.lora_rank=32"))
