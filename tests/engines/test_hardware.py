"""The layout that a recipe gets on GPUs, whose count is given here."""

import pytest

from sgpo_core.config.load import load_settings
from sgpo_core.config.resources import ResourceSettings
from sgpo_core.engines.group import WorkerGroup
from sgpo_core.engines.hardware import Demands, choose_layout
from sgpo_core.engines.layout import Layout
from sgpo_core.engines.ray import remote
from sgpo_core.errors import InputError, SgpoError
from support.runs import run


def choose(devices, *overrides):
    settings = load_settings("paper-7b", overrides)
    return choose_layout(settings.resources, devices, False, 1, Demands.of(settings.train))


def test_a_layout_does_not_depend_on_this_host(monkeypatch):
    here = choose(8, "resources.compile=true")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert choose(8, "resources.compile=true") == here and here.sampler == "vllm"
    assert choose_layout(ResourceSettings(), 1, False).sampler == "vllm"
    assert choose_layout(ResourceSettings(), 1, False, has_vllm=False).sampler == "torch"


def test_the_learner_compiles_where_vllm_does():
    assert choose(8).memory.compile
    assert not any(choose(8, f"resources.{own}").memory.compile for own in ("compile=false", "sampler=torch", "gpus=0"))


def test_each_way_to_divide_the_learner_reaches_it():
    for setting in ("sequence_parallel", "train_tensor_parallel", "expert_parallel"):
        assert getattr(choose(8, f"resources.{setting}=2").memory, setting.removeprefix("train_")) == 2


def test_spare_memory_is_spent_on_gpus_unless_the_user_chose():
    assert choose(8).memory.spend_spare_memory and choose(8).memory.activation_checkpointing
    others = ("activation_checkpointing=true", "precision=float32", "gpus=0")
    assert not any(choose(8, f"resources.{own}").memory.spend_spare_memory for own in others)


@pytest.mark.parametrize(
    ("visible", "wanted", "message"),
    [
        (4, 8, r"8 GPUs, but 4 CUDA devices are visible. Set resources.gpus=4, and `sgpo estimate` [^.]*\.$"),
        (1, 8, "1 CUDA device is visible. Set resources.gpus=1.*one-gpu"),
        (0, 1, "1 GPU, but 0 CUDA devices are visible.*resources.gpus=0"),
        (2, [1, 2], "GPU 2, but 2 CUDA devices are visible. They are numbered from 0"),
    ],
)
def test_too_few_gpus_name_what_would_run(visible, wanted, message):
    with pytest.raises(InputError, match=message):
        choose(visible, f"resources.gpus={wanted}")


@pytest.mark.parametrize(
    ("overrides", "split"),
    [
        ((), 4),
        (("resources.tensor_parallel=1",), 1),
        (("resources.gpus=6",), 2),
        (("resources.gpus=1",), 1),
        (("resources.samplers=3",), 1),
        (("resources.sampler=torch",), 1),
        (("train.max_staleness=1",), 4),
    ],
)
def test_the_most_tensor_parallelism_gives_way_to_other_settings(overrides, split):
    assert choose(8, "resources.max_tensor_parallel=4", *overrides).tensor_parallel == split


def test_a_replica_has_no_more_ranks_than_the_model_has_heads(recipe, tmp_path, monkeypatch):
    def refuse(layout, *_):
        raise SgpoError(f"{layout.replicas} replicas of {layout.tensor_parallel}")

    monkeypatch.setattr(WorkerGroup, "choose", lambda self: Layout(ranks=4, sampler="vllm", tensor_parallel=4))
    monkeypatch.setattr(remote, "Ranks", refuse)
    with pytest.raises(SgpoError, match="4 replicas of 1"):
        run(recipe, tmp_path, "resources.max_tensor_parallel=4", command="profile")
