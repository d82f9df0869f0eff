"""`gc` and `verify` on the stores of real runs."""

import json
import shutil
from pathlib import Path

import pytest

from sgpo_core.commands.export import export
from sgpo_core.errors import SgpoError
from sgpo_core.results.runs import all_runs
from sgpo_core.store.garbage import collect_garbage
from sgpo_core.store.lease import Lease
from sgpo_core.store.store import Store
from sgpo_core.store.upkeep import damage
from support.judges import answer_and_gold, judge_server
from support.runs import Heard, all_steps, made, run, session

SHORT = ("plan.strategy=grpo", "train.max_steps=1", "eval.limit=2", "eval.samples=2")


def files(store):
    return {path for path in store.rglob("*") if path.is_file() and path.parent.name != "locks"}


def faults(store):
    return [name for name, fault in damage(Store(store)) if fault]


def test_gc_spares_what_kept_and_running_runs_need(recipe, finished):
    store, first, second = Store(finished), run(recipe, finished), run(recipe, finished, "plan.alpha=0.5")
    running = Lease(store, "run", {})
    running.claim("weights", Path(first["model"]).name)
    draft = running.draft()
    assert collect_garbage(store, None, False)["removed"] == []
    before, planned = files(finished), collect_garbage(store, 1, dry_run=True)
    assert files(finished) == before
    assert collect_garbage(store, 1, dry_run=False)["removed"] == planned["removed"]
    assert {"plan", "phase", "optimizer"} <= {row["name"].split("/")[0] for row in planned["removed"]}
    assert Path(first["model"]).exists() and draft.exists() and Path(second["model"]).exists()
    assert made(run(recipe, finished, "plan.alpha=0.5")) == set()
    running.close(finished=False)


def test_gc_keeps_exactly_the_newest_runs_that_are_listed(recipe, finished, tmp_path):
    store, older = Store(finished), run(recipe, finished, *SHORT, "seed=1")
    for command in ("plan", "train", "run"):
        newer = run(recipe, finished, *SHORT, "seed=2", command=command)
    oldest, *kept = all_runs(store, listed=True)
    model = Path(oldest.row()["model"])
    export(oldest.opened("export"), "model", tmp_path / "exported")
    collect_garbage(store, 2, dry_run=False)
    assert [own.record.id for own in all_runs(store, listed=True)] == [own.record.id for own in kept]
    assert [path.exists() for path in (model, Path(older["model"]), Path(newer["model"]))] == [False, True, True]
    collect_garbage(store, 1, dry_run=False)
    assert [path.name for path in finished.glob("optimizer/*")] == [Path(newer["model"]).name]


@pytest.mark.parametrize("left", [0, 100])
def test_a_record_that_is_cut_short_costs_no_model(recipe, finished, left):
    [record], [model] = finished.glob("runs/*.json"), finished.glob("weights/*")
    record.write_bytes(record.read_bytes()[:left])
    shutil.rmtree(finished / "locks")
    run(recipe, finished, "plan.epochs=2", "data.eval=[]")
    before = files(finished)
    with pytest.raises(SgpoError, match="is damaged, so nothing was removed"):
        collect_garbage(Store(finished), 1, dry_run=False)
    assert files(finished) == before and model.is_dir() and faults(finished) == [f"runs/{record.name}"]
    assert len(all_runs(session(finished, heard := Heard()).store)) == 1 and record.name in heard.messages[0]


def test_a_judges_verdicts_are_verified_survive_damage_and_go_with_their_runs(recipe, finished):
    with judge_server(lambda rubric: json.dumps({"score": int(len(set(answer_and_gold(rubric))) == 1)})) as server:
        judge = f"url='{server.url}', model='m', rubric='{{completion}} {{gold}}', scale=1"
        own = *SHORT, "reward.verifier=judge", f"reward.judge={{{judge}}}"
        run(recipe, finished, *own)
        [file] = finished.glob("verdicts/*/*.jsonl")
        file.write_bytes(b'["torn\n\xff\x00\n' + file.read_bytes())
        assert faults(finished) == [file.relative_to(finished).as_posix()]
        run(recipe, finished, *own, "seed=1")
    assert not collect_garbage(Store(finished), 1, dry_run=True)["spared"] and file.exists()
    assert not any(row["name"].startswith("verdicts") for row in collect_garbage(Store(finished), 1, False)["removed"])
    run(recipe, finished, *SHORT)
    collect_garbage(Store(finished), 1, dry_run=False)
    assert not list(finished.glob("verdicts/*"))


def test_the_stores_of_a_comparison_of_resources_are_covered(finished, tmp_path):
    inner = shutil.copytree(finished, tmp_path / "inner").rename(tmp_path / "0123abcd")
    (finished / "resources").mkdir()
    inner = inner.rename(finished / "resources" / inner.name)
    [plan] = inner.glob("plan/*/plan.parquet")
    plan.write_bytes(b"")
    assert faults(finished) == [plan.parent.relative_to(finished).as_posix()]
    next(inner.glob("runs/*.json")).unlink()
    assert collect_garbage(Store(finished), None, dry_run=False)["removed"] and not list(
        inner.glob("*/*/manifest.json")
    )


def test_a_run_that_ends_with_a_phase_stays_listed_beside_a_longer_one(recipe, finished):
    first_phase = all_steps(run(recipe, finished))["stage"].rle().struct.field("len")[0]
    for steps in (first_phase, first_phase + 1):
        run(recipe, finished, "train.lr=1e-3", f"train.max_steps={steps}", command="train")
    assert len({own.row()["model"] for own in all_runs(Store(finished), listed=True)}) == 3
