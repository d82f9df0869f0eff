"""What is noticed early, and what never makes a run wait or grow."""

import threading
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest

from sgpo_core.commands.doctor import examine
from sgpo_core.config.load import load_settings
from sgpo_core.config.reward import VerifierSettings
from sgpo_core.engines.group import WorkerGroup
from sgpo_core.engines.layout import Layout
from sgpo_core.engines.local import LocalEngines
from sgpo_core.engines.ray.remote import RemoteEngines
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.estimate import cluster
from sgpo_core.estimate.cluster import PRESETS
from sgpo_core.rewards.grade import Grade, Verdict
from sgpo_core.rewards.health import Health
from sgpo_core.stages import states
from sgpo_core.stages.shelf import Shelf
from sgpo_core.store.garbage import collect_garbage
from sgpo_core.store.store import Store
from support.runs import made, run, session, stage_path


def test_a_verifier_that_always_hangs_is_given_up_after_a_few_answers(recipe, tmp_path):
    calls = tmp_path / "calls"
    (tmp_path / "judge.py").write_text(
        "import time\ndef judge(completion, gold):\n"
        f"    print(file=open({str(calls)!r}, 'a'), flush=True)\n    time.sleep(600)\n"
    )
    hanging = [
        f"reward.verifier={tmp_path / 'judge.py'}:judge",
        "reward.timeout_seconds=0.2",
        "resources.grading_workers=1",
    ]
    with pytest.raises(SgpoError, match="has not returned once"):
        run(recipe, tmp_path / "store", *hanging)
    assert len(calls.read_text()) <= 17, "of 656 samples"


def test_failures_are_counted_over_all_batches_without_reading_one_twice():
    health, batch = Health(VerifierSettings()), [Grade(Verdict.RIGHT, "1")] * 19 + [Grade(Verdict.TIMEOUT, None)]
    for _ in range(5):
        health.check(iter(batch))
    with pytest.raises(SgpoError, match="6 of 101 answers"):
        health.check(batch[-1:])


def test_a_verifiers_error_is_neither_right_nor_wrong(recipe, finished, tmp_path):
    (tmp_path / "judge.py").write_text("def judge(completion, gold):\n    return completion == gold or 1 / 0\n")
    faulty = [
        f"reward.verifier={tmp_path / 'judge.py'}:judge",
        "reward.max_failure_share=1",
        "reward.grade_cut_off=true",
    ]
    result = run(recipe, finished, *faulty, command="profile")
    table = pl.read_parquet(stage_path(result, "profile-table") / "difficulty.parquet")
    assert set(table["pass_rate"]) == {1.0} and table["errors"].sum() > 100


def test_training_that_cannot_fit_the_gpus_is_refused_before_profiling(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "local_gpus", lambda: [replace(PRESETS["h100"], memory=1e6)])
    monkeypatch.setattr(WorkerGroup, "choose", lambda self: Layout(gpus=(0,)))
    monkeypatch.setattr(WorkerGroup, "reserve", lambda self: Layout())
    monkeypatch.setattr(WorkerGroup, "_placement", None, raising=False)
    with pytest.raises(InputError, match=r"one-gpu.*resources\.check_memory=false"):
        run(recipe, tmp_path, "resources.gpus=1")
    assert not Store(tmp_path).keys("shard")
    assert "profile-samples" in made(run(recipe, tmp_path, "resources.gpus=1", command="profile"))
    assert "train-epoch1-g2" in made(run(recipe, tmp_path, "resources.gpus=1", "resources.check_memory=false"))


def test_the_weight_sync_is_rehearsed_before_profiling(recipe, tmp_path, monkeypatch):
    def refuse(self):
        raise SgpoError("these weights have other names")

    monkeypatch.setattr(LocalEngines, "rehearse_sync", refuse)
    with pytest.raises(SgpoError, match="other names"):
        run(recipe, tmp_path)
    assert not Store(tmp_path).keys("shard")


def test_a_phase_begins_while_the_state_before_it_is_being_written(recipe, finished, monkeypatch):
    written, publish, update, pending = threading.Event(), Shelf.publish, LocalEngines.update, []

    def slow_publish(self, draft, manifest):
        if (manifest.kind, manifest.stage) == ("optimizer", "train-epoch1-g2"):
            pending.append(manifest)
            assert written.wait(60), "the next phase waited"
        return publish(self, draft, manifest)

    def noted_update(self, groups, step, progress):
        if max(len(group.rollouts) for group in groups) == 4:
            written.set()
        return update(self, groups, step, progress)

    monkeypatch.setattr(Shelf, "publish", slow_publish)
    monkeypatch.setattr(LocalEngines, "update", noted_update)
    run(recipe, finished, "train.lr=1e-3")
    assert len(pending) == 1


@pytest.mark.parametrize(("free", "in_background"), [(10**12, True), (1000, False)])
def test_a_state_is_copied_only_if_the_container_has_room(recipe, finished, monkeypatch, free, in_background):
    save, asked = LocalEngines.save, set()

    def noted_save(self, weights, optimizer, copied):
        asked.add(copied)
        return save(self, weights, optimizer, copied)

    monkeypatch.setattr(LocalEngines, "save", noted_save)
    monkeypatch.setattr(states, "available_memory", lambda: free)
    run(recipe, finished, "train.lr=1e-3", "train.max_steps=1", command="train")
    assert asked == {in_background}


def test_gc_keeps_the_stored_weights_that_a_kept_run_started_from(recipe, finished):
    start = Path(run(recipe, finished)["model"])
    further = [f"model={start}", "plan.strategy=grpo", "train.max_steps=1"]
    run(recipe, finished, *further)
    assert collect_garbage(Store(finished), 1, dry_run=False)["forgotten_runs"]
    assert not made(run(recipe, finished, *further))


def test_the_smoke_test_fills_a_micro_batch(recipe, tmp_path, monkeypatch):
    update, tokens = LocalEngines.update, []

    def counted(self, groups, step, progress=0.0):
        tokens.append(sum(len(rollout.tokens) for group in groups for rollout in group.rollouts))
        return update(self, groups, step, progress)

    monkeypatch.setattr(LocalEngines, "update", counted)
    settings = load_settings(str(recipe), ["resources.micro_batch_tokens=600"])
    assert all(check["ok"] for check in examine(session(tmp_path), settings, smoke=True))
    assert max(tokens) >= 600


def test_a_failed_smoke_test_keeps_the_ranks_logs(recipe, tmp_path, monkeypatch, ray):
    def fail(self, groups, step, progress):
        raise SgpoError("no update")

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(RemoteEngines, "update", fail)
    settings = load_settings(str(recipe), ["resources.learner=deepspeed"])
    *_, smoke = examine(session(tmp_path / "store"), settings, smoke=True)
    assert not smoke["ok"] and "no update" in smoke["detail"]
    assert Path(smoke["detail"].rpartition(" ")[2].rstrip("."), "rank-0.log").is_file()
