"""The disk that a run is said to need is the most that it takes."""

import shutil
from contextlib import suppress

import pytest

from sgpo_core.commands.compare import Comparison
from sgpo_core.config.load import load_settings
from sgpo_core.engines.local import LocalEngines
from sgpo_core.errors import SgpoError
from sgpo_core.pipeline.disk import peak_bytes, peak_disk
from sgpo_core.pipeline.setup import Setup
from sgpo_core.report.variants import load_variants
from sgpo_core.stages.model_source import ModelSource
from sgpo_core.store.store import Store
from support.runs import made, run, session, taken_steps

EVERY_STEP = ("plan.epochs=2", "checkpoints.every_seconds=0", "data.limit=40", "eval.limit=4", "eval.samples=2")
CRITIC = ("train.objective=ppo", "train.critic={}")


def tensor_bytes(store):
    while True:
        with suppress(FileNotFoundError):  # A state is published or evicted in the background.
            return sum(file.stat().st_size for file in store.rglob("*.safetensors"))


def with_a_disk_of(size, store, monkeypatch):
    usage = shutil.disk_usage(store.parent)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=int(size - tensor_bytes(store))))


@pytest.mark.parametrize(
    "own", [(), ("checkpoints.keep=epochs",), ("checkpoints.keep=all",), ("eval.every=1",), CRITIC]
)
def test_a_run_peaks_at_what_it_asks_for(recipe, tmp_path, monkeypatch, own):
    own = [each.format(recipe.with_name("model")) for each in own]
    needed, sizes, publish = peak_disk(Setup(load_settings(str(recipe), [*EVERY_STEP, *own]))), [], Store.publish

    def measured(self, draft, manifest):
        if manifest.kind in ("weights", "optimizer"):
            sizes.append(tensor_bytes(self.root))
        return publish(self, draft, manifest)

    monkeypatch.setattr(Store, "publish", measured)
    with_a_disk_of(1.05 * needed, tmp_path, monkeypatch)
    run(recipe, tmp_path, *EVERY_STEP, *own)
    # The files' headers make up the difference.
    assert 0.85 * needed < max(sizes) < 1.02 * needed


def test_too_small_a_disk_is_refused_before_any_sampling_or_download(recipe, tmp_path, monkeypatch):
    with_a_disk_of(0.99 * peak_disk(Setup(load_settings(str(recipe)))), tmp_path, monkeypatch)
    monkeypatch.setattr(ModelSource, "with_weights", None)
    with pytest.raises(SgpoError, match=r"Training needs about .* Run `sgpo artifacts gc`"):
        run(recipe, tmp_path)
    assert not Store(tmp_path).keys("problems")


def test_a_resume_counts_its_own_state_as_room(recipe, tmp_path, monkeypatch):
    with_a_disk_of(1.05 * peak_disk(Setup(load_settings(str(recipe), EVERY_STEP))), tmp_path, monkeypatch)
    update = LocalEngines.update
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(LocalEngines, "update", lambda self, *own: update(self, *own) if own[1] < 4 else 1 / 0)
        run(recipe, tmp_path, *EVERY_STEP)
    with taken_steps() as steps:
        run(recipe, tmp_path, *EVERY_STEP)
    assert steps[0] == 4 and [len(list((tmp_path / part).iterdir())) for part in ("weights", "optimizer")] == [1, 1]


def test_a_state_on_another_path_is_no_room(recipe, tmp_path, monkeypatch):
    with_a_disk_of(1.05 * peak_disk(Setup(load_settings(str(recipe), EVERY_STEP))), tmp_path, monkeypatch)
    monkeypatch.setattr(
        LocalEngines, "update", lambda *own, real=LocalEngines.update: real(*own) if own[2] < 3 else 1 / 0
    )
    with pytest.raises(ZeroDivisionError):
        run(recipe, tmp_path, *EVERY_STEP)
    with pytest.raises(SgpoError, match="Training needs about"):
        run(recipe, tmp_path, *EVERY_STEP, redo="train")


def test_a_run_whose_training_is_stored_needs_no_room_for_it(recipe, finished, monkeypatch):
    with_a_disk_of(1.1 * tensor_bytes(finished), finished, monkeypatch)
    assert "evaluate-final-test" in made(run(recipe, finished, "eval.seed=5"))


def test_a_comparison_and_a_student_are_refused_at_the_start(recipe, tmp_path, monkeypatch):
    with_a_disk_of(1.05 * peak_disk(Setup(load_settings(str(recipe)))), tmp_path, monkeypatch)
    with pytest.raises(SgpoError, match="Keeping the comparison's models needs"):
        Comparison(session(tmp_path), load_variants(str(recipe), [], "sgpo,grpo", [], 2)).__enter__()
    with_a_disk_of(1000, tmp_path, monkeypatch)
    with pytest.raises(SgpoError, match="Training the student needs"):
        run(recipe, tmp_path, "distill.teacher=base", command="distill")
    assert not Store(tmp_path).keys("shard")


def test_every_phase_looks_for_disk_space_before_it_trains(recipe, finished, monkeypatch):
    usage, update, sizes = shutil.disk_usage(finished), LocalEngines.update, set()

    def noted_update(self, groups, step, progress):
        sizes.update(len(group.rollouts) for group in groups)
        return update(self, groups, step, progress)

    monkeypatch.setattr(LocalEngines, "update", noted_update)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0) if sizes else usage)
    with pytest.raises(SgpoError, match="GB of disk space"):
        run(recipe, finished, "train.lr=1e-3")
    assert sizes == {2}


def test_the_papers_recipe_and_its_download_fit_200_gb():
    parameters = 7_615_616_512
    assert 1.01 * (peak_bytes(load_settings("paper-7b"), parameters, 3) + 2 * parameters) < 200e9
