"""The layout that a recipe gets on GPUs, whose count is given here."""

import warnings

import pytest
import torch

from sgpo_core.config.load import load_settings
from sgpo_core.engines import hardware
from sgpo_core.engines.group import WorkerGroup
from sgpo_core.engines.layout import Layout
from sgpo_core.engines.ray import remote
from sgpo_core.errors import InputError, SgpoError
from support.runs import run


@pytest.fixture
def choose(monkeypatch):
    monkeypatch.setattr(hardware, "find_spec", lambda name: True)

    def layout(devices, *overrides, recipe="paper-7b"):
        settings = load_settings(recipe, overrides)
        return hardware.choose_layout(settings.resources, devices, False, 1, hardware.Demands.of(settings.train))

    return layout


def test_a_driver_that_is_too_old_is_refused_with_its_remedy(choose, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn("found version 12040", stacklevel=1))
    with pytest.raises(InputError, match=r"driver 580 or newer.*found version 12040"):
        choose(8)
    assert choose(8, "resources.gpus=0").device == "cpu"


def test_the_learner_compiles_where_vllm_does_and_a_missing_compiler_is_named(choose, monkeypatch):
    assert choose(8).memory.compile
    assert not any(choose(8, f"resources.{own}").memory.compile for own in ("compile=false", "sampler=torch", "gpus=0"))
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(InputError, match=r"resources\.compile needs a C"):
        choose(8, "resources.compile=true")


def test_too_few_gpus_name_the_recipe_for_one(choose):
    with pytest.raises(InputError, match="one-gpu"):
        choose(1)
    assert choose(1, recipe="one-gpu").tensor_parallel == 1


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
def test_the_recipes_tensor_parallelism_gives_way_to_other_settings(choose, overrides, split):
    assert choose(8, *overrides).tensor_parallel == split


def test_a_replica_has_no_more_ranks_than_the_model_has_heads(recipe, tmp_path, monkeypatch):
    def refuse(layout, *_):
        raise SgpoError(f"{layout.replicas} replicas of {layout.tensor_parallel}")

    monkeypatch.setattr(WorkerGroup, "choose", lambda self: Layout(ranks=4, sampler="vllm", tensor_parallel=4))
    monkeypatch.setattr(remote, "Ranks", refuse)
    with pytest.raises(SgpoError, match="4 replicas of 1"):
        run(recipe, tmp_path, "resources.max_tensor_parallel=4", command="profile")
