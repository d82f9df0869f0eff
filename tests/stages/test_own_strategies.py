"""A user's own strategy, and their own difficulty table."""

import re
from pathlib import Path

import polars as pl
import pytest

from sgpo_core.commands.compare import Comparison
from sgpo_core.engines.local import LocalEngines
from sgpo_core.errors import InputError
from sgpo_core.report.variants import load_variants
from sgpo_core.store.store import Store
from support.runs import Heard, all_steps, dry, final_weights, made, run, session, sgpo_json, stage_path

DOCUMENTED = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/method.md").read_text(), re.DOTALL)


def strategy(folder, code, name="mine"):
    (folder / "mine.py").write_text(f"import polars as pl\n{code}")
    return f"plan.strategy={folder / 'mine.py'}:{name}"


def plan_of(result):
    return pl.read_parquet(stage_path(result, "plan") / "plan.parquet")


def table_of(result):
    return pl.read_parquet(stage_path(result, "profile-table") / "difficulty.parquet")


def test_the_documented_function_plans_from_the_cached_profile(recipe, finished, tmp_path):
    result = run(recipe, finished, own := strategy(tmp_path, DOCUMENTED[0], "hard_last"))
    rows = plan_of(result).join(table_of(result), on="problem_id")
    assert set(rows.select("phase", "group_size", pl.col("pass_rate") >= 0.5).rows()) == {(1, 4, True), (2, 8, False)}
    assert all_steps(result)["rollouts"].sum() == rows["group_size"].sum() and "profile-samples" not in made(result)
    strategy(tmp_path, DOCUMENTED[0] + "# Nothing that changes the rows.")
    assert made(run(recipe, finished, own)) == {"plan", "report"}


def test_phases_of_mixed_sizes_are_all_trained_in_their_order(recipe, finished, tmp_path):
    rows = "table.head(4).with_columns(group_size=pl.Series([2, 3, 4, 2]), phase=pl.Series([7, 7, 0, 0]))"
    steps = all_steps(run(recipe, finished, strategy(tmp_path, f"def mine(table): return {rows}")))
    assert steps.select("stage", "rollouts").rows() == [
        ("train-epoch1-mixed-part1", 6),
        ("train-epoch1-mixed-part2", 5),
    ]


def test_a_strategy_gets_the_module_that_is_now_beside_it(recipe, finished, tmp_path):
    for folder, size in ((tmp_path / "a", 2), (tmp_path / "b", 6), (tmp_path / "a", 3)):
        folder.mkdir(exist_ok=True)
        own = strategy(folder, "from my_size import SIZE\ndef mine(table): return table.with_columns(group_size=SIZE)")
        (folder / "my_size.py").write_text(f"SIZE = {size}")
        assert set(plan_of(run(recipe, finished, own, command="plan"))["group_size"]) == {size}


def test_the_documented_class_reacts_to_rewards_and_resumes_exactly(recipe, finished, tmp_path, monkeypatch):
    own = [strategy(tmp_path, DOCUMENTED[1], "SkipSolved"), "plan.epochs=2", "plan.group_size=2", "data.eval=[]"]
    update = LocalEngines.update
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(LocalEngines, "update", lambda self, *own: update(self, *own) if own[1] < 6 else 1 / 0)
        run(recipe, finished, *own, "checkpoints.every_seconds=0")
    resumed, whole = run(recipe, finished, *own), run(recipe, tmp_path / "whole", *own)
    assert final_weights(resumed) == final_weights(whole) and "profile-samples" not in made(whole)
    first, second = all_steps(whole).partition_by("stage")
    right, mixed = (first["accuracy"] * first["rollouts"]).sum(), (first["mixed_groups"] * first["prompts"]).sum()
    assert second["prompts"].sum() == 82 - round(right - mixed) // 2 < 82
    strategy(tmp_path, DOCUMENTED[1] + "# An edit.")
    assert "train-epoch1-g2" in made(run(recipe, finished, *own))


def a_class(sizes="[2] * len(rows)", observe="pass"):
    return f"class mine:\n def group_sizes(self, rows): return {sizes}\n def observe(self, id, rewards): {observe}"


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def other(table): pass", "loading mine raised AttributeError"),
        ("mine = 3", "neither a function nor a class"),
        ("def mine(table): return table['rate']", r"mine raised ColumnNotFoundError(?s:.*)mine\.py, line 2"),
        ("def mine(table): return [1]", r"must return a polars DataFrame, not \[1\]"),
        ("def mine(table): return table", "no column group_size"),
        ("def mine(table): return table.with_columns(group_size=2.5)", "row 1 of mine.*not whole"),
        ("def mine(table): return table.with_columns(group_size=1)", "below 2"),
        ("def mine(table): return table.with_columns(group_size=8 // pl.col('successes'))", "empty value"),
        ("def mine(table): return table.with_columns(group_size=2, phase=pl.lit('a'))", "String in phase"),
        ("def mine(table): return pl.DataFrame({'problem_id': ['x'], 'group_size': [2]})", "not in the table"),
        (a_class("[2]"), "a list of 8 sizes"),
        (a_class("[-1] * len(rows)"), "gave -1 for the problem"),
        (a_class(observe="1 / sum(rewards)"), r"observe raised ZeroDivisionError.*mine\.py, line 4"),
        (a_class(observe="self.seen = {id}"), r"self\.seen holds the set"),
        (a_class(observe="self.seen = {1: 2}"), r"self\.seen holds the dict"),
        (a_class("[1] * len(rows)"), "gave 1 .* from 2 on"),
        ("class mine: solved = {}", "solved belongs to the class"),
        ("class mine: pass", "group_sizes raised AttributeError"),
    ],
)
def test_a_fault_is_named_before_anything_is_sampled(recipe, tmp_path, code, message):
    with pytest.raises(InputError, match=message):
        run(recipe, tmp_path / "store", strategy(tmp_path, code))
    assert not Store(tmp_path / "store").keys("shard")


def test_an_epoch_that_is_skipped_whole_keeps_the_state_and_shows_in_prefect(recipe, finished, tmp_path, prefect_api):
    once = a_class("[0 if row[0] in vars(self) else 2 for row in rows]", "setattr(self, id, True)")
    own = [strategy(tmp_path, once), "plan.epochs=3", "data.limit=16"]
    result = sgpo_json("run", recipe, "--store", finished, *(f"--set={each}" for each in own), env=prefect_api)
    assert all_steps(result)["stage"].to_list() == ["train-epoch1-g8"] * 2


def test_a_rehearsal_leaves_nothing_in_the_module(recipe, finished, tmp_path):
    code = "SEEN = set()\n" + a_class("[0 if row[0] in SEEN else 2 for row in rows]", "SEEN.add(id)")
    assert all_steps(run(recipe, finished, strategy(tmp_path, code), "data.limit=16"))["prompts"].sum() == 16


def test_a_comparison_tries_every_strategy_first(recipe, tmp_path):
    bad = strategy(tmp_path, "def mine(table): return 3").removeprefix("plan.strategy=")
    variants = load_variants(str(recipe), [], f"grpo,{bad}", (), 1)
    with pytest.raises(InputError, match="must return a polars"), Comparison(session(tmp_path / "s"), variants):
        pass


def test_a_table_in_any_form_trains_as_its_profile_does(recipe, finished, tmp_path):
    table = table_of(profiled := run(recipe, finished))
    table.write_parquet(tmp_path / "t.parquet")
    table.reverse().write_csv(tmp_path / "t.csv", separator=";", include_bom=True, line_terminator="\r\n")
    table.write_ndjson(tmp_path / "t.jsonl")
    (tmp_path / "t.tsv").write_text(
        table.rename({"problem_id": "Problem Id"}).write_csv(separator="\t") + "\n", encoding="utf-16"
    )
    for file in tmp_path.glob("t.*"):
        result = run(recipe, finished, f"plan.table={file}")
        assert made(result) == {"plan", "report"} and result["model"] == profiled["model"]


def test_an_edited_table_is_trained_on_with_no_profile(recipe, finished, tmp_path):
    edited = table_of(run(recipe, finished)).head(10).with_columns(successes=2, worth=3)
    edited.write_csv(file := tmp_path / "edited.csv")
    result = run(recipe, tmp_path / "store", f"plan.table={file}", events=(heard := Heard()))
    assert all_steps(result)["rollouts"].sum() == 10 * 4 and "profile-samples" not in made(result)
    estimate = dry(recipe, tmp_path / "store", f"plan.table={file}")["estimate"]
    assert estimate["stages"][0]["rollouts"] == 10 * 4
    assert "72 training problems are not in plan.table, and stay out of the plan." in heard.messages
    own = strategy(tmp_path, "def mine(table): return table.with_columns(group_size='worth')")
    assert set(plan_of(run(recipe, finished, own, f"plan.table={file}", command="plan"))["group_size"]) == {3}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1.2E+15,1,8", r"row 2: no training problem has the id '1\.2E\+15'"),
        ("ID,two,8", "row 2: successes must be a whole number, not 'two'"),
        ("ID,,8", "row 2, has an empty value"),
        ("ID,9,8", "row 2, needs 0 <= successes <= samples"),
        ("ID,2,8", "row 2, repeats a problem_id"),
    ],
)
def test_a_bad_row_is_named_before_anything_is_sampled(recipe, finished, tmp_path, row, message):
    known = table_of(run(recipe, finished))["problem_id"][0]
    (file := tmp_path / "t.csv").write_text(f"problem_id,successes,samples\nID,1,8\n{row}\n".replace("ID", known))
    with pytest.raises(InputError, match=message):
        run(recipe, tmp_path / "store", f"plan.table={file}")
    assert not Store(tmp_path / "store").keys("shard")
