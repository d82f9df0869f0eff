"""The commands that show why a run went as it did."""

import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import polars as pl
import pytest

from sgpo_core.errors import InputError
from support.runs import Heard, dry, run, scores, stage_path

SHORT = ("plan.strategy=grpo", "plan.group_size=4", "train.max_steps=2")


def test_the_profile_is_shown_when_there_was_nothing_to_learn_from(recipe, finished, sgpo):
    with pytest.raises(InputError, match="`sgpo rollouts --stage profile`"):
        run(recipe, finished, "name=a", "sampling.max_tokens=1")
    for arguments in (["--stage", "profile"], ["a"]):
        rows = sgpo("rollouts", *arguments, "--limit", 0)["rollouts"]
        assert len(rows) == 82 * 8 and {row["tokens"] for row in rows} == {1}
    assert all(row["problem"].startswith("?") and row["gold"] for row in rows)
    assert "  cut_off, reward 0\n" in sgpo("rollouts", "a", "--verdict", "cut_off", status=0)


def test_evaluations_are_shown_with_the_verdicts_that_gave_their_scores(recipe, finished, sgpo):
    result = run(recipe, finished, "name=a")
    rows = pl.DataFrame(sgpo("rollouts", "a", "--stage", "evaluate", "--limit", 0)["rollouts"])
    assert dict(rows.group_by("policy").agg(pl.mean("reward")).rows()) == pytest.approx(scores(result))
    assert (rows["reward"] == (rows["finished"] & (rows["text"] == rows["gold"]))).all()
    assert sgpo("rollouts", "a", "--stage", "evaluate", status=0).startswith("The final model on test, problem")
    base = sgpo("rollouts", "a", "--stage", "evaluate", "--step", 0, "--problem", rows["problem"][0])["rollouts"]
    assert {(row["policy"], row["problem"]) for row in base} == {("base", rows["problem"][0])}


def test_a_rollout_has_each_score_its_columns_and_its_cut(recipe, finished, sgpo, tmp_path):
    (code := tmp_path / "mine.py").write_text("def size(*, completion, level):\n    return len(completion) * level\n")
    pl.read_ndjson(recipe.with_name("train.jsonl")).with_columns(level=2).write_ndjson(file := tmp_path / "rows.jsonl")
    added = f"reward.functions=[{{function='{code}:size', weight=0.5}}]"
    run(recipe, finished, *SHORT, added, f"data.train={file}", "reward.grade_cut_off=true", "sampling.max_tokens=1")
    rows = sgpo("rollouts", "--limit", 0)["rollouts"]
    assert rows and all(
        row["functions"] == {"size": 2 * len(row["text"])} and row["columns"] == {"level": 2} for row in rows
    )
    assert all(row["reward"] == row["score"] + row["functions"]["size"] / 2 for row in rows)
    shown = sgpo("rollouts", "--limit", 0, status=0)
    assert "  level = 2\n" in shown and "  wrong, cut off, reward 1 (verifier 0, size 2)\n" in shown


def test_data_shows_what_a_recipes_run_uses(recipe, finished, sgpo, tmp_path):
    rows = [recipe.with_name(f"{name}.jsonl").read_text().strip() for name in ("train", "test")]
    (file := tmp_path / "rows.jsonl").write_text(
        "\n".join([*rows, json.dumps({"problem": "?" + "1" * 30, "answer": 1})])
    )
    own = [f"data.train={file}", "data.limit=60", "data.max_prompt_tokens=8", "eval.limit=5", "prompt.prefill=1"]
    shown = sgpo("data", recipe, *(f"--set={each}" for each in own), store=tmp_path / "none")
    result = run(recipe, finished, *own, *SHORT)
    planned = pl.read_parquet(stage_path(result, "plan") / "plan.parquet")["problem_id"]
    scored = pl.read_parquet(stage_path(result, "evaluate-base-test") / "grades.parquet")["problem_id"]
    assert {row["id"] for row in shown["problems"]} == set(planned) and shown["in_a_benchmark"] == 60 - len(planned) > 0
    assert {row["id"] for row in shown["benchmarks"][0]["problems"]} == set(scored) and shown["dropped"] == 1
    assert re.fullmatch(r"\?\d{3}\s+1", shown["prompts"][0]["text"]) and not (tmp_path / "none").exists()
    assert "Benchmark test, from" in sgpo("data", recipe, status=0)


def test_grade_takes_the_verifier_of_a_recipes_source(sgpo, tmp_path):
    (tmp_path / "mine.py").write_text("def size(*, completion):\n    return len(completion)\n")
    (recipe := tmp_path / "two.toml").write_text(
        "data.train = [{path = 'sums.jsonl'}, {path = 'quiz.csv', reward.extract = 'lenient'}]\ndata.eval = []\n"
        f"reward.functions = [{{function = '{tmp_path / 'mine.py'}:size', sources = ['quiz']}}]"
    )
    (file := tmp_path / "answers.jsonl").write_text('{"answer": "4", "completion": "It is 4"}')
    assert "one of: sums, quiz" in sgpo("grade", recipe, file, status=2)
    sums, quiz = (sgpo("grade", recipe, file, "--source", name) for name in ("sums", "quiz"))
    assert (sums["verdicts"], quiz["verdicts"]) == ([False], [True])
    assert (sums.get("functions"), quiz["functions"]) == (None, {"size": [7]})
    assert "Give one file" in sgpo("grade", recipe, status=2)


def test_grade_needs_to_be_told_how_an_agent_is_scored(sgpo, tmp_path):
    (tmp_path / "agent.py").write_text("def episode(base_url, api_key, row):\n    return '4'\n")
    (recipe := tmp_path / "agent.toml").write_text(f"environment.agent = '{tmp_path / 'agent.py'}:episode'")
    (file := tmp_path / "answers.jsonl").write_text('{"answer": "4", "completion": "Answer: 4"}')
    assert "add --set reward.verifier=math" in sgpo("grade", recipe, file, status=2)
    assert sgpo("grade", recipe, file, "--set", "reward.verifier=math")["verdicts"] == [True]


def test_a_comparison_shows_how_training_went(recipe, finished, sgpo):
    results = [run(recipe, finished, f"name={name}", f"train.lr={lr}") for name, lr in (("a", 1e-3), ("b", 0.03))]
    compared = sgpo("compare", "a", "b")
    for result, own in zip(results, compared["runs"], strict=True):
        for name in ("step", "reward", "entropy", "length", "mixed_groups", "grad_norm"):
            assert own["training"][name] == [row[name] for row in result["steps"]]
    assert "<h2>How training went</h2>" in Path(compared["report"]).read_text()
    assert re.search(r"reward +entropy +tokens per answer", sgpo("compare", "a", "b", status=0))


def test_a_dry_run_names_the_files_that_are_in_no_key(recipe, finished, tmp_path):
    for name in ("early.txt", "late.txt", "listed.txt", "added.txt"):
        (tmp_path / name).write_text("1")
    with closing(sqlite3.connect(tmp_path / "facts.db")) as database:
        database.execute("create table facts (a)")
    source = (
        "import json, pathlib, sqlite3, sympy\nHERE = pathlib.Path(__file__).parent\nSGPO_FILES = ['listed.txt']\n"
        "(HERE / 'early.txt').read_text(), (HERE / 'listed.txt').read_text()\n"
        "def judge(completion, gold):\n    sqlite3.connect(HERE / 'facts.db').close()\n"
        "    (HERE / 'log.txt').write_text(completion)\n    return completion == (HERE / 'late.txt').read_text()\n"
    )
    (code := tmp_path / "mine.py").write_text(source)
    (more := tmp_path / "more.py").write_text(
        f"def more(*, completion):\n    return len(open('{tmp_path}/added.txt').read())"
    )
    own = f"reward.verifier={code}:judge", f"reward.functions=['{more}:more']"
    found = dry(recipe, finished, *own, events=(heard := Heard()))["unkeyed_files"]
    assert [Path(file).name for file in found] == ["added.txt", "early.txt", "facts.db", "late.txt"]
    advice = re.search("`(SGPO_FILES.*?)`", next(own for own in heard.messages if own.startswith("judge read")))[1]
    code.write_text(source.replace("SGPO_FILES = ['listed.txt']", advice))
    assert dry(recipe, finished, own[0])["unkeyed_files"] == []
