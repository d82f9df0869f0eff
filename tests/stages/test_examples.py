"""The recipes in examples/, on a tiny model, and their reward functions on answers that we wrote."""

import json
from pathlib import Path

import pytest

from sgpo_core.commands.grade import grade_file
from sgpo_core.config.load import load_settings
from support.judges import judge_server
from support.runs import all_steps, run
from support.tiny import save_model

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _in_the_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)


@pytest.mark.parametrize("name", sorted(recipe.parent.name for recipe in ROOT.glob("examples/*/recipe.toml")))
def test_an_example_runs(name, tmp_path):
    model = save_model(tmp_path / "model", max_position_embeddings=1024)
    small = [f"model={model}", "data.limit=8", "eval.limit=2", "train.max_steps=1", "sampling.max_tokens=24"]
    # A random model names no team, so a profile would find nothing to learn from.
    small += ["plan.strategy=grpo", "plan.group_size=2"] * (name == "agent")
    with judge_server(lambda question: json.dumps({"score": len(question) % 4})) as server:
        result = run(f"examples/{name}/recipe.toml", tmp_path, *small, f"reward.judge.url={server.url}")
    assert all_steps(result).select("prompts", "grading_failures").rows() == [(8, 0)]
    assert bool(server.bodies) == (name == "judged")


def graded(name, rows, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return grade_file(str(tmp_path / "rows.jsonl"), load_settings(f"examples/{name}/recipe.toml").reward)


def test_countdown_pays_for_the_target_and_for_the_format(tmp_path):
    answers = ["hm</think><answer>(2+3)*4</answer>", "<answer>4*(3+2)</answer>", "hm</think><answer>20</answer>"]
    answers += ["<answer>2**3*4</answer>", "<answer>2(3)4</answer>"]
    result = graded("countdown", [{"nums": [2, 3, 4], "target": 20, "completion": text} for text in answers], tmp_path)
    assert (result["scores"], result["functions"]) == ([1, 1, 0, 0, 0], {"follows_format": [1, 0, 1, 0, 0]})


def test_extraction_pays_for_each_field(tmp_path):
    answers = ['{"a": 1, "b": "x"} Done.', '{"a": 1, "b": "y"}', '{"a": 1, "b": "x", "c": 0, "d": 0}', '{"a": 1', "7"]
    rows = [{"answer": {"a": 1, "b": "x"}, "completion": text} for text in answers]
    result = graded("extraction", rows + rows[:1], tmp_path)
    assert result["scores"] == [1, 0.5, 0.5, 0, 0, 1]
    assert len(set(result["answers"])) == 5 and result["answers"][0] == result["answers"][-1]
