"""Whole runs with drafts, on a model whose answers are long and alike."""

from unittest.mock import patch

import polars as pl
import pytest

from sgpo_core.commands.estimate import brief_estimate
from sgpo_core.config.load import load_settings
from sgpo_core.engines.layout import Layout
from sgpo_core.engines.local import LocalEngines
from sgpo_core.errors import InputError
from sgpo_core.rollout.drafts import unspelled
from sgpo_core.rollout.torch_sampler import TorchSampler
from sgpo_core.store.store import Store
from support.runs import Heard, all_steps, final_weights, made, run, scores, taken_steps

OFF = "resources.draft_tokens=0"


@pytest.fixture(scope="module")
def long(once, tiny):
    def save(folder):
        folder.mkdir()
        (folder / "even.py").write_text("def passes(completion, gold):\n    return sum(completion.encode()) % 2 == 0\n")

    verifier = f"reward.verifier={once('even', save) / 'even.py'}:passes", "reward.grade_cut_off=true"
    sampling = "sampling.max_tokens=20", "sampling.temperature=0.3", "eval.temperature=0.3"
    sizes = "data.limit=8", "train.batch_prompts=2", "plan.epochs=2", "eval.limit=3", "eval.samples=2"
    return f"model={tiny('qwen2')}", *verifier, *sampling, *sizes, "train.lr=1e-5"


@pytest.fixture
def asked(monkeypatch):
    """Each request's prompt, its number of samples, and the earlier answers that it carried."""
    requests, add = [], TorchSampler.add

    def noted(self, numbered, decoding):
        requests.extend((tuple(own.prompt), len(own.seeds), unspelled(own.earlier)) for own in numbered.values())
        add(self, numbered, decoding)

    monkeypatch.setattr(TorchSampler, "add", noted)
    return requests


def ledger(result):
    return {part["part"]: part for part in result["ledger"]}


def test_a_run_takes_fewer_passes_to_the_same_end_and_pays_for_rejected_drafts(recipe, long, tmp_path):
    plain, drafted = run(recipe, tmp_path / "a", *long, OFF), run(recipe, tmp_path / "b", *long)
    before, after = all_steps(plain), all_steps(drafted)
    assert scores(plain) == scores(drafted) and before["reward", "tokens"].equals(after["reward", "tokens"])
    assert after["decode_passes"].sum() < before["decode_passes"].sum()
    assert after["tokens_per_pass"].min() > 1 and set(before["tokens_per_pass"]) == {1}
    for part in ("profile", "train", "evaluate"):
        own = ledger(drafted)[part]
        assert own["executed"] - own["rejected"] == ledger(plain)[part]["executed"]
    assert ledger(drafted)["train"]["rejected"] > 0 < ledger(drafted)["evaluate"]["rejected"]
    assert made(run(recipe, tmp_path / "a", *long)) <= {"report"}, "the setting is in no key"

    gains = brief_estimate(load_settings(str(recipe), long), Store(tmp_path / "b"))["tokens_per_pass"]
    assert gains["known"] == pytest.approx(before["decode_passes"].sum() / after["decode_passes"].sum(), rel=0.15)

    budget = f"train.max_flops={ledger(plain)['profile']['executed'] + before['flops_executed'][:4].sum() - 1}"
    assert [len(all_steps(run(recipe, tmp_path / own, *long, budget))) for own in "ab"] == [4, 4]


def test_the_estimate_replays_a_profile_of_some_of_the_problems(recipe, long, tmp_path):
    settings = load_settings(str(recipe), own := [*long, "plan.strategy=online", "data.limit=40", "train.max_steps=1"])
    run(recipe, tmp_path, *own)
    estimate = brief_estimate(settings, Store(tmp_path))
    assert not estimate["profile_cached"] and not any("Drafts" in line for line in estimate["assumptions"])
    assert 1 < estimate["tokens_per_pass"]["known"] < 1.5, "a random model's answers are hard to foresee"


def test_every_later_request_carries_the_newest_answers_to_its_problem(recipe, long, tmp_path, asked):
    run(recipe, tmp_path, *long, "plan.reprofile=true")
    visits = {}
    for prompt, samples, earlier in asked:
        visits.setdefault(prompt, []).append((samples, earlier))
    benchmark = [own[-2:] for own in visits.values() if all(samples == 2 for samples, _ in own)]
    assert [[len(earlier) for _, earlier in own] for own in benchmark] == [[0, 2]] * 3
    trained = next(own for own in visits.values() if [samples for samples, _ in own[-4:]] == [8, 2, 8, 2])
    profile, first, second_profile, second = (earlier for _, earlier in trained[-4:])
    assert not profile and len(first) == 8 and second_profile == first
    assert second[:6] == first[2:] and len(second) == 8


@pytest.mark.parametrize("schedule", [(), ("train.max_staleness=1", "resources.samplers=0")])
def test_a_resumed_run_drafts_as_an_unbroken_one_does(recipe, long, tmp_path, asked, schedule):
    own = *long, *schedule, "plan.strategy=grpo", "plan.group_size=4", "checkpoints.every_seconds=0"
    whole, update = run(recipe, tmp_path / "a", *own), LocalEngines.update
    last_requests = asked[-7:]
    crash = patch.object(LocalEngines, "update", lambda *given: update(*given) if given[2] < 3 else 1 / 0)
    with crash, pytest.raises(ZeroDivisionError):
        run(recipe, tmp_path / "b", *own)
    with taken_steps() as steps:
        resumed = run(recipe, tmp_path / "b", *own)
    assert steps[0] == 3 and asked[-7:] == last_requests and final_weights(resumed) == final_weights(whole)
    assert all_steps(resumed)["tokens_per_pass"].equals(all_steps(whole)["tokens_per_pass"])


def test_episodes_have_the_same_turns_with_drafts(caller, tmp_path, asked):
    own = "plan.strategy=grpo", "plan.epochs=2", "data.limit=4", "train.batch_prompts=2", "eval.limit=2"
    plain, drafted = (
        run(caller / "caller.toml", tmp_path / str(most), *own, f"resources.draft_tokens={most}") for most in (0, 5)
    )
    before, after = (all_steps(own) for own in (plain, drafted))
    assert before["reward", "tokens", "turns"].equals(after["reward", "tokens", "turns"])
    assert scores(plain) == scores(drafted) and after["turns"].min() > 1
    assert after.select(pl.mean("tokens_per_pass")).item() > 1.3
    assert len({len(prompt) for prompt, _, earlier in asked if earlier}) > 1, "later turns carry them too"


@pytest.mark.parametrize("trial", [lambda _: "they were slow", lambda _: (_ for _ in ()).throw(RuntimeError("slow"))])
def test_a_run_goes_on_without_drafts_that_fail_their_trial(recipe, long, tmp_path, monkeypatch, trial):
    monkeypatch.setattr(Layout, "tries_drafts", property(lambda layout: bool(layout.draft_tokens)))
    monkeypatch.setattr(LocalEngines, "fault_of_drafts", trial)
    result = run(recipe, tmp_path, *long, "train.max_steps=2", events=(heard := Heard()))
    [said] = [message for message in heard.messages if "without drafts" in message]
    assert "slow" in said and set(all_steps(result)["tokens_per_pass"]) == {1}


@pytest.mark.parametrize("other", ["resources.server=http://127.0.0.1:1", "resources.vllm.speculative_config.method=x"])
def test_drafts_give_way_to_a_sampler_that_has_its_own(other):
    assert load_settings("demo", [other]).resources.drafts_on(vllm_on_a_cpu=False) == 0
    with pytest.raises(InputError, match=r"resources\.draft_tokens"):
        load_settings("demo", [other, "resources.draft_tokens=3"])
