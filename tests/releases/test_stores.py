"""What a release stored opens whole."""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest
from releases.cases import EVERY_STEP, RELEASES

from sgpo_core.commands.compare import compare_runs
from sgpo_core.commands.evaluate import evaluate_run
from sgpo_core.commands.export import export
from sgpo_core.commands.report import report_run
from sgpo_core.commands.rollouts import find_rollouts
from sgpo_core.errors import InputError
from sgpo_core.results.report import record_of
from sgpo_core.results.runs import all_runs, find_run
from sgpo_core.store import migrations
from sgpo_core.store.garbage import collect_garbage
from sgpo_core.store.migrations import open_store
from sgpo_core.store.store import Store
from sgpo_core.store.upkeep import damage
from support.runs import final_weights, run, scores, session, stage_path

RECIPE = "tiny.toml"


def stored_runs(release, store):
    """By case."""
    rows, found = [(own.row(), own) for own in all_runs(open_store(store))], {}
    for case, own in RELEASES[release.commit].items():
        if own.command in ("run", "train"):
            result = release.result(case)
            wanted = Path(result["model"]).name, scores(result) if "scores" in result else {}
            found[case] = next(run for row, run in rows if (Path(row["model"] or "").name, scores(row)) == wanted)
    return found


def new_rollouts(result, part):
    return sum(row["new"]["rollouts"] for row in result["ledger"] if row["part"] == part)


def test_every_run_is_listed_exported_and_reported(release, old_store, tmp_path):
    runs = stored_runs(release, old_store)
    assert len(runs) > 20
    for case, found in runs.items():
        then = release.result(case)
        with found.opened("check") as results:
            record = record_of(results)
        assert record.result["flops"] == then["flops"] and len(record.curve) >= len(then.get("curve", ())), case
        assert bool(record.examples and record.examples[0].completions) == ("scores" in then), case
        exported = export(found.opened("export"), "model", tmp_path / case)
        assert final_weights({"model": exported["path"]}) == final_weights(then) != [], case
        assert export(found.opened("export"), "plan", tmp_path / f"{case}.parquet")["rows"], case
        assert find_rollouts(found, 1, None, None, 0), case
    assert Path(report_run(session(old_store), runs["sgpo"])["report"]).is_file()
    assert compare_runs(session(old_store), [runs[case].record.id for case in ("sgpo", "lora")], None)["differences"]
    if "best" in runs:
        best = max(release.result("best")["curve"], key=lambda own: own["avg"])
        assert export(runs["best"].opened("export"), "model", tmp_path / "chosen", "best")["step"] == best["step"]


def test_no_sample_is_drawn_again(release, old_store):
    cases, runs = RELEASES[release.commit], stored_runs(release, old_store)
    for case in ("sgpo", "math", "choice"):
        result = run(RECIPE, old_store, *cases[case].settings, command="profile")
        assert new_rollouts(result, "profile") == 0 and result["histogram"] == release.result(case)["histogram"], case
    for case in ("sgpo", "lora", "sft", "choice"):
        result = evaluate_run(session(old_store), runs[case].settings, runs[case])
        assert new_rollouts(result, "evaluate") == 0 and scores(result) == scores(release.result(case)), case


def test_stored_samples_are_graded_again_by_another_verifier(release, old_store):
    result = run(RECIPE, old_store, "reward.verifier=verifier.py:high", command="profile")
    shards = json.loads((stage_path(result, "profile-samples") / "manifest.json").read_text())["facts"]["shards"]
    samples = pl.concat(pl.read_parquet(old_store / "shard" / key / "samples.parquet") for key in shards)
    right = samples.group_by("problem_id").agg((pl.col("text").is_in(["7", "8", "9"]) & pl.col("finished")).sum())
    table = pl.read_parquet(stage_path(result, "profile-table") / "difficulty.parquet")
    assert dict(table.select("problem_id", "successes").rows()) == dict(right.rows())
    assert table["successes"].sum() > 0 == new_rollouts(result, "profile")


def test_a_store_is_sound_and_gc_keeps_what_its_runs_need(release, old_store):
    before = [path.parts[-3] for path in sorted(old_store.glob("*/*/manifest.json")) if path.parts[-3] != "rollouts"]
    store = open_store(old_store)
    assert not [name for name, fault in damage(store) if fault]
    assert collect_garbage(store, None, dry_run=False)["removed"] == []
    assert [own.manifest.kind for own in store.listing(*sorted(set(before)))] == before
    newest = all_runs(store, listed=True)[-1].row()
    assert collect_garbage(store, 1, dry_run=False)["removed"] and Path(newest["model"]).is_dir()


@pytest.mark.parametrize("killed", ["in-profile", "in-training"])
def test_a_killed_run_keeps_its_samples(release, tmp_path, killed):
    store = open_store(shutil.copytree(release.folder / killed, tmp_path / "store"))
    profiled = [own for own in store.listing("shard") if own.manifest.stage == "profile-samples"]
    assert profiled and collect_garbage(store, keep_runs=1, dry_run=False)["unfinished_runs"]
    result = run(RECIPE, store.root, "plan.strategy=sgpo", EVERY_STEP)
    assert new_rollouts(result, "profile") == 40 * 8 - sum(own.facts["samples"] for own in profiled)
    assert not collect_garbage(store, keep_runs=1, dry_run=False)["unfinished_runs"] and not store.keys("checkpoint")


@pytest.mark.parametrize(("step", "calls"), [("_copy_shard", 5), ("_rewrite", 40), ("_record", 9)])
def test_a_migration_that_was_broken_off_ends_as_a_whole_one(unpacked, tmp_path, monkeypatch, step, calls):
    def content(store):
        records = [json.loads(file.read_text()) for file in sorted(store.root.glob("runs/*.json"))]
        return records, [(own.name, own.facts, own.manifest.inputs) for own in store.listing()]

    def breaking(*arguments, real=getattr(migrations, step), count=iter(range(calls))):  # noqa: B008
        if next(count, None) is None:
            raise KeyboardInterrupt
        return real(*arguments)

    whole, broken = (shutil.copytree(unpacked("d0ce4de").folder / "store", tmp_path / name) for name in "ab")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(migrations, step, breaking)
        open_store(broken)
    assert Store(broken).format == 1 and content(open_store(broken)) == content(open_store(whole))


def test_a_store_is_not_migrated_under_a_running_release(release, old_store):
    [running, *_] = old_store.glob("runs/*.json")
    with Store(old_store).lock(f"run-{running.stem}"), pytest.raises(InputError, match="earlier release is using"):
        open_store(old_store)


def test_a_secret_that_a_release_stored_is_removed(unpacked, tmp_path):
    store = shutil.copytree(unpacked("17ae40e").folder / "store", tmp_path / "store")
    [file] = (file for file in store.glob("runs/*.json") if '"name": "best"' in file.read_text())
    record = json.loads(file.read_text())
    record["settings"]["reward"]["judge"]["options"] = {"api_key": "hunter2"}
    file.write_text(json.dumps(record))
    assert find_run(open_store(store), "best").row()["scores"] and "hunter2" not in file.read_text()
