"""What this version makes of the options that it gets on a GPU."""

import os
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from sgpo_core.modeling.model import ModelSpec, load_model
from support.copies import ReadBacks


def test_this_is_the_only_minor_version_that_the_gpu_extra_allows():
    from vllm import __version__

    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    extra = map(Requirement, project["optional-dependencies"]["gpu"])
    [allowed], tested = [each.specifier for each in extra if each.name == "vllm"], Version(__version__)
    assert tested in allowed and f"{tested.major}.{tested.minor + 1}" not in allowed


@pytest.fixture
def _on_hopper(monkeypatch):
    """There vLLM fuses the all-reduce unless it is told not to."""
    from vllm import envs
    from vllm.config.vllm import OPTIMIZATION_LEVEL_02

    envs.disable_envs_cache()
    monkeypatch.setitem(OPTIMIZATION_LEVEL_02["compilation_config"]["pass_config"], "fuse_allreduce_rms", True)
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if "_USE_" not in name})


@pytest.mark.usefixtures("_on_hopper")
def test_nothing_needs_nvcc_and_a_full_batch_has_a_cuda_graph(start, tiny):
    from vllm import envs
    from vllm.config.compilation import CUDAGraphCaptureDefaults

    sampler = start(tiny(), compilation_config={"pass_config": {"fuse_norm_quant": False}})
    config = sampler._engine.vllm_config
    assert not (envs.VLLM_ALLREDUCE_USE_FLASHINFER or envs.VLLM_USE_FLASHINFER_SAMPLER)
    assert not (envs.VLLM_USE_DEEP_GEMM or envs.VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER)
    assert config.compilation_config.pass_config.fuse_allreduce_rms is False
    assert config.kernel_config.moe_backend == config.additional_config["gdn_prefill_backend"] == "triton"
    assert sampler.slots == CUDAGraphCaptureDefaults().legacy_max_tokens


@pytest.mark.usefixtures("_on_hopper")
def test_a_users_own_choices_win(start, tiny):
    from vllm import envs

    os.environ["VLLM_ALLREDUCE_USE_FLASHINFER"] = "1"
    own = {"moe_backend": "flashinfer_cutlass", "gdn_prefill_backend": "flashinfer", "max_num_seqs": 1024}
    sampler = start(tiny(), compilation_config={"pass_config": {"fuse_allreduce_rms": True}}, **own)
    config = sampler._engine.vllm_config
    assert envs.VLLM_ALLREDUCE_USE_FLASHINFER and config.compilation_config.pass_config.fuse_allreduce_rms
    assert [config.kernel_config.moe_backend, config.additional_config["gdn_prefill_backend"], sampler.slots] == [
        *own.values()
    ]


def test_a_start_logs_no_traceback_and_a_sync_no_warning_and_reads_back_once_for_each_side(start, tiny, caplog):
    sampler, model = start(tiny()), load_model(ModelSpec(str(tiny(seed=1))))
    assert caplog.records and not any(record.exc_info for record in caplog.records if "renderers" in record.name)
    caplog.clear()
    with ReadBacks() as read_backs:
        sampler.load_weights(model.named_parameters(), 1)
    assert read_backs.count == 2
    assert [record.message for record in caplog.records if record.levelname != "INFO"] == []
