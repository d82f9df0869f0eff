"""What a run says about its files."""

import json

import polars as pl

from sgpo_core.problems import columns
from sgpo_core.stages import problems
from support.runs import Heard, run, stage_path


def save(folder, **more):
    file = folder / "rows.jsonl"
    file.write_text("".join(json.dumps({"problem": f"?{n}", "answer": n} | more) + "\n" for n in range(3)))
    return f"data.train={file}"


def test_every_run_warns_of_an_unused_column(recipe, tmp_path):
    train = save(tmp_path, hint="1 + 1")
    for heard in (Heard(), Heard()):
        run(recipe, tmp_path / "store", train, command="profile", events=heard)
        assert sum('data.problem_column=["hint", "problem"]' in message for message in heard.messages) == 1


def test_a_new_version_of_the_reader_reads_again(recipe, tmp_path, monkeypatch):
    train = save(tmp_path, context="1")

    def first_problem():
        result = run(recipe, tmp_path / "store", train, command="profile")
        return pl.read_parquet(stage_path(result, "problems-train") / problems.PROBLEMS)["problem"][0]

    with monkeypatch.context() as earlier:
        earlier.setattr(problems.ProblemsStage, "version", 1)
        earlier.setattr(columns, "_BEFORE_THE_QUESTION", ())
        assert first_problem() == "?0"
    assert first_problem() == "1 ?0"
