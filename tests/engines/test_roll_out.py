"""roll_out on the real sampler, with episodes of several turns."""

import asyncio
import threading
from dataclasses import replace
from time import sleep

import pytest

from sgpo_core.episodes.threads import portal
from sgpo_core.modeling.model import ModelSpec, load_model
from sgpo_core.rollout.sample_queue import LocalQueue
from sgpo_core.rollout.torch_sampler import TorchSampler
from support.episodes import chat_tokenizer, check_log_probs, playing
from support.ranks import engines_for
from support.runs import wait_until
from support.tiny import save_model


@pytest.fixture
def queue(caller):
    return LocalQueue(TorchSampler(load_model(ModelSpec(str(caller / "model"), "cpu", "float32")), 32))


def test_the_learners_log_probs_are_the_samplers_over_several_turns(caller, tmp_path):
    with engines_for(caller / "model", tmp_path) as engines:
        check_log_probs(engines, caller)


def test_the_result_does_not_depend_on_how_long_a_tool_takes(queue):
    def played(seconds):
        def look(text: str):
            sleep(seconds * (int(text) % 3 if text.isdigit() else 0))
            return text

        found = playing(queue, chat_tokenizer(), ["?417", "?235", "?123"], 4, tools={"look": look})
        return sorted(found, key=lambda each: (each.problem.id, each.index))

    slow, quick = played(0.05), played(0)
    assert sum(each.episode.tool_calls for each in slow) > 4
    # A turn starts as soon as it can, so its neighbours in the batch, and with them its rounding, may differ.
    for one, other in zip(slow, quick, strict=True):
        assert replace(one, logprobs=(), work=None) == replace(other, logprobs=(), work=None)
        assert one.logprobs == pytest.approx(other.logprobs, abs=1e-5)


def test_a_slow_tool_holds_up_no_other_episode(queue):
    released, first = threading.Event(), threading.Lock()

    def look(text: str):
        return text if not first.acquire(blocking=False) or released.wait(60) else "never released"

    found = playing(queue, chat_tokenizer(), ["?417", "?235"], 8, tools={"look": look})
    assert sum(next(found).episode.tool_calls for _ in range(15)) > 4
    released.set()
    [held] = found
    assert held.episode.tool_calls and "never" not in held.episode.transcript


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_a_turn_gets_only_the_room_that_its_prompt_leaves(architecture, tmp_path):
    own = chat_tokenizer()
    folder = save_model(tmp_path, architecture, vocab_size=len(own))
    queue = LocalQueue(TorchSampler(load_model(ModelSpec(str(folder), "cpu", "float32"))))
    found = list(playing(queue, own, ["?1", "?1234"], 6, context=12, controllers="direct"))
    assert {len(each.problem.prompt) + each.length for each in found if not each.finished} == {12}
    assert {each.problem.id for each in found if not each.finished} == {"?1", "?1234"}


def test_the_samplers_failure_is_raised_and_never_scored(queue, monkeypatch):
    monkeypatch.setattr(TorchSampler, "step", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        list(playing(queue, chat_tokenizer(), ["?417"], controllers="vote"))
    wait_until(lambda: len(portal().call(asyncio.all_tasks)) == 2, "the episodes to end", 30)  # Its own, and this call.
