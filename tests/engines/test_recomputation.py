"""How a learner spends a device's spare memory on layers that keep their activations."""

import random
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

from sgpo_core.training import learner as learners
from sgpo_core.training.options import MemoryOptions
from support.learners import make_learner, state
from support.memory import CountedMemory
from support.plain import group
from support.tiny import EOS, save_model

LAYERS = 4
SPENDING = MemoryOptions(1024, True, spend_spare_memory=True)


def answers(length, prompt=4):
    rng = random.Random(length)
    completions = [[first, *rng.choices(range(EOS), k=length)] for first in range(4)]
    return [group(rng.choices(range(EOS), k=prompt), completions, [1, 0, 1, 0])]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=LAYERS)


@contextmanager
def learning(model, capacity, memory=SPENDING, **options):
    with CountedMemory(capacity) as device, patch.object(learners, "GpuMemory", lambda _: device):
        yield make_learner(model, memory, **options), device


def kept_layers(learner, steps):
    """In each step, by the work that it counted."""

    def kept(groups):
        work = learner.update(groups, learner.updates + 1).work
        return round(LAYERS * (4 - work.tokens / learner._policy.work.tokens))

    return [kept(groups) for groups in steps]


def test_more_memory_keeps_more_layers_and_changes_no_weight(model):
    steps, found = [answers(60)] * 3, []
    with learning(model, 0, MemoryOptions(1024, True)) as (safe, device):
        assert kept_layers(safe, steps) == [0, 0, 0]
    for capacity in (share * device.peak for share in (1.1, 1.5, 3)):
        with learning(model, capacity) as (learner, counted):
            *first, last = kept_layers(learner, steps)
        assert first == [0, 0] and counted.peak <= max(device.peak, 0.85 * capacity)
        torch.testing.assert_close(state(learner), state(safe), atol=0, rtol=0)
        found.append(last)
    assert 0 == found[0] < found[1] < found[2] == LAYERS


@pytest.mark.parametrize("larger", [answers(40), answers(5, prompt=70)], ids=["longer answers", "a longer prompt"])
def test_an_update_that_outgrows_the_measured_one_is_measured_first(model, larger):
    with learning(model, 10**9) as (learner, _):
        assert kept_layers(learner, [answers(22)] * 3 + [larger] * 2) == [0, 0, LAYERS, 0, LAYERS]


def test_memory_that_another_program_takes_is_given_up(model):
    with learning(model, 10**9) as (learner, device):
        assert kept_layers(learner, [answers(20)] * 3)[-1] == LAYERS
        device.capacity = device.in_tensors()
        assert kept_layers(learner, [answers(20)]) == [0]


def test_a_padded_model_recomputes_every_layer(tiny):
    with learning(tiny("gemma2"), 10**9) as (learner, _):
        assert kept_layers(learner, [answers(5)] * 3) == [0, 0, 0]
