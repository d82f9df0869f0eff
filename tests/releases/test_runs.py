"""Today's code makes the runs that a release made, and takes over the stores that it left."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest
from releases.cases import CASES, EVERY_STEP, FLOW_CASES, KILLED
from releases.differences import assert_reused, assert_same, computed, fields_of

from sgpo_core.commands.export import export, export_results
from sgpo_core.commands.report import record_of
from sgpo_core.commands.rollouts import find_rollouts
from sgpo_core.commands.run import only, report_run, run_command
from sgpo_core.commands.runs import find_run
from sgpo_core.config.load import load_settings
from sgpo_core.problems import load_problems
from sgpo_core.rewards.grader import Grader
from sgpo_core.rewards.verifier import RULES
from sgpo_core.stages.dag import Pipeline
from sgpo_core.stages.stage import make
from sgpo_core.store.store import Store
from sgpo_core.store.upkeep import collect_garbage
from support.runs import Heard, all_steps, final_weights, made, run, sgpo_json, stage_path

RECIPE = "tiny.toml"
RUN_CASES = [case for case in CASES if case not in FLOW_CASES]


def today(case, store, *more, command=None):
    """The result as `--json` would give it."""
    pipeline = Pipeline(load_settings(RECIPE, [*CASES[case].settings, *more]), Store(store), Heard())
    return json.loads(json.dumps(run_command(pipeline, command or CASES[case].command)))


def new_rollouts(result, part):
    return sum(row["new"]["rollouts"] for row in result["ledger"] if row["part"] == part)


@pytest.fixture
def old_store(release, tmp_path):
    return shutil.copytree(release.folder / "store", tmp_path / "store")


@pytest.fixture
def new_math_rules(monkeypatch):
    monkeypatch.setitem(RULES, "math", RULES["math"] + 1)


@pytest.mark.parametrize("case", RUN_CASES)
def test_a_run_is_the_same_to_the_bit(release, once, case):
    assert_same(release, case, today(case, once(f"today-beside-{release.commit}", Path.mkdir)))


@pytest.mark.parametrize("case", RUN_CASES)
def test_a_store_is_reused_whole(release, old_store, case):
    assert_reused(release, case, today(case, old_store), old_store)


def test_a_store_is_sound_and_gc_keeps_what_its_runs_need(release, old_store):
    artifacts = sorted(old_store.glob("*/*/manifest.json"))
    verified = sgpo_json("artifacts", "verify", "--store", old_store)
    assert (verified["damaged"], verified["checked"]) == ([], len(artifacts))
    assert sgpo_json("artifacts", "gc", "--store", old_store)["removed"] == []
    assert sorted(old_store.glob("*/*/manifest.json")) == artifacts

    today("sgpo", old_store)
    assert sgpo_json("artifacts", "gc", "--keep-runs", 1, "--store", old_store)["removed"]
    assert made(today("sgpo", old_store)) == set()


@pytest.mark.parametrize("case", ["sgpo", "lora", "math"])
def test_a_stored_model_is_exported_even_under_new_rules(release, old_store, new_math_rules, tmp_path, case):
    settings, executor = load_settings(RECIPE, CASES[case].settings), only("export", RECIPE, make)
    exported = export(Pipeline(settings, Store(old_store), Heard(), executor), "model", tmp_path / "model")
    assert exported["scored"] and computed(old_store) == computed(release.folder / "store")
    assert final_weights({"model": exported["path"]}) == final_weights(release.record["results"][case]) != []


def test_every_stored_run_is_listed_and_opens_by_its_id(release, old_store, tmp_path):
    # The driver has `evaluate` train too, which spares it a report. For a user, only `run` does both.
    for record in old_store.glob("runs/*.json"):
        record.write_text(record.read_text().replace('"command": "evaluate"', '"command": "run"'))
    rows, results = sgpo_json("runs", "--store", old_store)["runs"], release.record["results"]
    ids = {}
    for case in (case for case in results if CASES[case].command in ("run", "train", "evaluate")):
        own, wanted = results[case], [(score["policy"], score["avg"]) for score in results[case].get("scores", ())]
        alike = [row for row in rows if Path(row["model"] or "").name == Path(own["model"]).name]
        ids[case] = next(
            row["id"]
            for row in alike
            if not wanted or [(score["policy"], score["avg"]) for score in row["scores"]] == wanted
        )
        with find_run(Store(old_store), ids[case]).opened("check", Heard()) as stored:
            assert record_of(stored).result["flops"] == own["flops"], case
    assert len(ids) > 20
    found = find_run(Store(old_store), ids["sgpo"])
    exported = export_results(found.opened("export model", Heard()), "model", tmp_path / "model", best=False)
    assert final_weights({"model": exported["path"]}) == final_weights(release.record["results"]["sgpo"])
    assert find_rollouts(found, Heard(), 1, None, None, 0) and Path(report_run(found, Heard())["report"]).is_file()


@pytest.mark.parametrize("case", ["sgpo", "lora"])
def test_a_stored_run_takes_another_epoch_from_its_last_state(release, old_store, once, case):
    stores = old_store, once(f"longer-beside-{release.commit}", Path.mkdir)
    continued, whole = (today(case, store, "plan.epochs=2", command="train") for store in stores)
    trained = {name for name in made(continued) if name.startswith("train")}
    assert trained == {name for name in made(whole) if name.startswith("train-epoch2")} != set()
    assert final_weights(continued) == final_weights(whole)


@pytest.mark.parametrize("case", ["math", "choice", "sgpo"])
def test_new_math_rules_grade_math_again_and_nothing_else(release, old_store, new_math_rules, case):
    result = today(case, old_store)
    assert_reused(release, case, result, old_store)
    assert case != "math" or {"profile-table", "evaluate-base-test", "evaluate-final-test"} <= made(result)


def test_new_verdicts_change_the_plan_but_draw_no_sample_again(release, old_store, new_math_rules, monkeypatch):
    # These rules no longer pay for a 7.
    submit = Grader.submit
    monkeypatch.setattr(
        Grader, "submit", lambda self, a: submit(self, replace(a, completion="") if a.completion == "7" else a)
    )
    result = today("math", old_store)
    assert result["histogram"] != release.record["results"]["math"]["histogram"]
    assert new_rollouts(result, "profile") == 0 < new_rollouts(result, "train")
    assert {name for name in made(result) if name.endswith("samples")} == {"evaluate-final-test-samples"}


def test_a_file_that_the_release_misread_is_read_again(release, old_store, monkeypatch):
    def with_other_golds(*arguments):
        found = load_problems(*arguments)
        return replace(found, problems=found.problems.with_columns(answer=pl.lit("7")))

    monkeypatch.setattr("sgpo_core.stages.problems.load_problems", with_other_golds)
    result = today("sgpo", old_store, command="profile")
    assert made(result) == {"problems-train", "profile-table"}
    assert result["histogram"] != release.record["results"]["sgpo"]["histogram"]
    assert made(today("sgpo", old_store, command="profile")) == set()


def test_stored_samples_are_graded_again_by_another_verifier(release, old_store):
    """The release stored their text, and no token ids."""
    before = computed(old_store)
    result = run(RECIPE, old_store, "reward.verifier=verifier.py:high", command="profile")
    assert made(result) == {"profile-table"} and computed(old_store) == before

    policy = json.loads((stage_path(result, "profile-samples") / "manifest.json").read_text())["inputs"]["policy"]
    manifests = {path.parent: json.loads(path.read_text()) for path in old_store.glob("shard/*/manifest.json")}
    shards = [
        path for path, m in manifests.items() if (m["stage"], m["inputs"]["policy"]) == ("profile-samples", policy)
    ]
    samples = pl.read_parquet([shard / "samples.parquet" for shard in shards])
    right = samples.group_by("problem_id").agg((pl.col("text").is_in(["7", "8", "9"]) & pl.col("finished")).sum())
    table = pl.read_parquet(stage_path(result, "profile-table") / "difficulty.parquet")
    assert dict(table.select("problem_id", "successes").rows()) == dict(right.rows())
    assert table["successes"].sum() > 0


@pytest.mark.parametrize("killed", KILLED)
def test_a_killed_run_goes_on_from_where_it_stopped(release, tmp_path, killed):
    (case, part), store = KILLED[killed], shutil.copytree(release.folder / killed, tmp_path / "store")
    whole = release.record["results"][case]
    if part == "profile":
        [shard] = store.glob("shard/*/samples.parquet")
        remaining = fields_of(whole)["ledger/profile/rollouts"] - len(pl.read_parquet(shard))
    else:
        [checkpoint] = store.glob("checkpoint/*/state.json")
        remaining = (
            all_steps(whole).filter(pl.col("step") > json.loads(checkpoint.read_text())["step"])["rollouts"].sum()
        )
    assert collect_garbage(Store(store), keep_runs=1, dry_run=False)["unfinished_runs"] != []
    result = today(case, store, EVERY_STEP)
    assert new_rollouts(result, part) == remaining > 0
    assert_same(release, case, result)
    assert collect_garbage(Store(store), keep_runs=1, dry_run=False)["unfinished_runs"] == []
