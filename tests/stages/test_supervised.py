"""Fine-tuning on pairs, before or after reinforcement learning, and distillation."""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest
from tokenizers import Tokenizer

from sgpo_core.config.data import TrainSource
from sgpo_core.engines.local import LocalEngines
from sgpo_core.errors import InputError
from sgpo_core.problems import load_pairs
from support.plain import plain_logprobs, plain_model
from support.runs import Heard, all_steps, dry, final_weights, made, run, scores, sgpo_json, stage_path
from support.tiny import CHARACTERS, EOS, save_model

FAST = ["sft.lr=2e-3", "sft.batch_pairs=16"]


def save_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def save_pairs(path, answer=lambda n: n % 10):
    return save_rows(path, [{"prompt": f"?{n}", "completion": str(answer(n))} for n in range(101, 1000, 11)])


def chat(*turns):
    return [{"role": role, "content": text} for role, text in turns]


WORKED = "First 1 + 1.\n#### \\boxed{2}"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "completion": WORKED},
        {"Question": "Q", "Answer": WORKED},
        {"problem": "Q", "solution": WORKED, "answer": "2"},
        {"instruction": "Q", "input": "", "output": WORKED},
        {"messages": chat(("system", "S"), ("user", "Q"), ("assistant", WORKED))},
        {"prompt": chat(("user", "Q")), "completion": chat(("assistant", WORKED))},
    ],
)
def test_an_answer_is_read_whole(tmp_path, row):
    pl.DataFrame([row, row]).write_parquet(tmp_path / "pairs.parquet")
    for file in (save_rows(tmp_path / "pairs.jsonl", [row, row]), tmp_path / "pairs.parquet"):
        assert load_pairs(TrainSource(path=file)).problems.select("problem", "answer").rows() == [("Q", WORKED)]


EARLIER = chat(("system", "S"), ("user", "Q1"), ("assistant", "A1"))
TURNS = [*EARLIER, *chat(("user", "Q2"), ("assistant", "A2"))]


@pytest.mark.parametrize(
    ("row", "problem", "answer", "history"),
    [
        ({"prompt": "Q1", "messages": TURNS}, "Q2", "A2", EARLIER),
        ({"instruction": "Q2", "output": "A2", "system": "S", "history": [["Q1", "A1"]]}, "Q2", "A2", EARLIER),
        ({"question": "Q2", "response": "A2", "history": EARLIER}, "Q2", "A2", EARLIER),
        ({"prompt": json.dumps(TURNS[:-1]), "completion": json.dumps(TURNS[-1:])}, "Q2", "A2", EARLIER),
        ({"question": "Prime?", "choices": ["4", "7", "9"], "answer": 1}, "Prime?\n\nA. 4\nB. 7\nC. 9", "B", None),
        (
            {"prompt": "def f(x):", "completion": "    y = x\n    return y\n"},
            "def f(x):",
            "    y = x\n    return y",
            None,
        ),
        ({"prompt": "As JSON", "completion": '[{"a": 1}]'}, "As JSON", '[{"a": 1}]', None),
    ],
)
def test_an_answer_keeps_what_it_depends_on(tmp_path, row, problem, answer, history):
    pl.DataFrame([row]).write_parquet(tmp_path / "pairs.parquet")
    for file in (save_rows(tmp_path / "pairs.jsonl", [row]), tmp_path / "pairs.parquet"):
        [found] = load_pairs(TrainSource(path=file)).problems.to_dicts()
        assert (found["problem"], found["answer"]) == (problem, answer)
        assert json.loads(found["history"] or "null") == history


def test_a_tools_output_is_no_answer(tmp_path):
    rows = [{"messages": TURNS}, {"messages": [*TURNS, *chat(("tool", "42"))]}]
    found = load_pairs(TrainSource(path=save_rows(tmp_path / "a.jsonl", rows)))
    assert found.dropped.select("row", "reason").rows() == [(2, "answer calls a tool")]


def test_the_limit_on_prompts_is_in_the_key_of_the_pairs(recipe, finished, tmp_path):
    warm = f"sft.before={save_pairs(tmp_path / 'pairs.jsonl')}"
    run(recipe, finished, warm, command="profile")
    assert "problems-pairs-before" in made(dry(recipe, finished, warm, "data.max_prompt_tokens=10"))


def test_a_prompt_may_have_several_answers_and_bad_rows_are_named(tmp_path):
    rows = [{"prompt": "Q", "response": answer} for answer in ("a", "b", "")]
    found = load_pairs(TrainSource(path=save_rows(tmp_path / "a.jsonl", rows)))
    assert (found.problems["answer"].to_list(), found.dropped.select("row", "reason").rows()) == (
        ["a", "b"],
        [(3, "empty answer")],
    )
    with pytest.raises(InputError, match="1: response and output compete"):
        load_pairs(TrainSource(path=save_rows(tmp_path / "b.jsonl", [{"prompt": "Q", "response": "a", "output": "b"}])))
    with pytest.raises(InputError, match=r"no column looks like the answer.*answer_column"):
        load_pairs(TrainSource(path=save_rows(tmp_path / "c.jsonl", [{"prompt": "Q", "reply": "a"}])))


def test_the_loss_is_on_the_answers_and_their_end_alone(recipe, finished, tmp_path):
    pairs = [("?12 + 3", "4 5"), ("?7", "8"), ("?105", "5"), ("?1", "1" * 600)]
    file = save_rows(tmp_path / "pairs.jsonl", [{"prompt": p, "completion": c} for p, c in pairs])
    result = run(recipe, finished, f"sft.before={file}", command="profile")
    model = plain_model(recipe.with_name("model"))
    ids = [([*map(CHARACTERS.index, p)], [*map(CHARACTERS.index, c), EOS]) for p, c in pairs[:2]]
    assert all_steps(result)["loss"].item() == pytest.approx(
        -sum(plain_logprobs(model, *each).sum().item() for each in ids) / 6, rel=1e-4
    )
    dropped = pl.read_parquet(stage_path(result, "problems-pairs-before") / "dropped.parquet")
    assert dropped.select("row", "reason").rows() == [(3, "in a benchmark"), (4, "pair too long")]


def test_a_warm_start_comes_before_the_profile_and_training_goes_on_from_it(recipe, finished, tmp_path):
    warm = [f"sft.before={save_pairs(tmp_path / 'pairs.jsonl')}", "sft.epochs=1", "sft.lr=1e-3", "train.kl=0.1"]
    cold = run(recipe, finished)
    assert {"train-sft-before", "profile-samples"} <= made(dry(recipe, finished, *warm))
    result = run(recipe, finished, *warm)
    assert scores(result)["base"] > scores(cold)["base"] + 0.02
    assert result["histogram"] != cold["histogram"]
    first = all_steps(result).filter(pl.col("stage") != "train-sft-before").row(0, named=True)
    assert first["logprob_gap"] < 1e-5 and first["kl"] < 1e-9, "sampler, learner and reference all start from it"
    assert not made(run(recipe, finished, *warm))
    assert not {"train-sft-before", "profile-samples"} & made(run(recipe, finished, *warm, "plan.alpha=0.5"))


@pytest.mark.parametrize("more", [[], ["resources.cpu_ranks=2", "sft.lora_rank=8", "sft.lr=5e-3"]])
def test_instruction_tuning_comes_after_the_cached_phases(recipe, finished, tmp_path, ray, more):
    result = run(
        recipe,
        finished,
        f"sft.after={save_pairs(tmp_path / 'sevens.jsonl', lambda n: 7)}",
        *FAST,
        "sft.epochs=3",
        *more,
    )
    assert {name for name in made(result) if name.startswith("train")} == {"train-sft-after"}
    grades = pl.read_parquet(stage_path(result, "evaluate-final-test") / "grades.parquet")
    assert (grades["answer"] == "7").mean() > 0.5
    assert Path(result["model"]).name == stage_path(result, "train-sft-after").name


def test_fine_tuning_resumes_to_the_same_weights(recipe, finished, tmp_path, monkeypatch):
    settings = [f"sft.after={save_pairs(tmp_path / 'pairs.jsonl')}", *FAST, "checkpoints.every_seconds=0"]
    whole, update = run(recipe, shutil.copytree(finished, tmp_path / "whole"), *settings), LocalEngines.update
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            LocalEngines, "update", lambda self, groups, step, _: update(self, groups, step) if step < 4 else 1 / 0
        )
        run(recipe, finished, *settings)
    heard = Heard()
    assert final_weights(run(recipe, finished, *settings, events=heard)) == final_weights(whole)
    assert "train-sft-after: going on from step 3." in heard.messages


def test_a_student_with_another_tokenizer_learns_the_shortest_right_answers(recipe, finished, tmp_path, prefect_api):
    student = save_model(tmp_path / "student", "qwen3", initializer_range=0.02)
    description = json.loads((student / "tokenizer.json").read_text())
    description["model"]["vocab"] |= {digit: 9 - int(digit) for digit in "0123456789"}
    Tokenizer.from_str(json.dumps(description)).save(str(student / "tokenizer.json"))
    arguments = ["distill", recipe, "--store", finished, "--student", student]
    arguments += [f"--set={setting}" for setting in (*FAST, "sft.epochs=25")]
    result = sgpo_json(*arguments, env=prefect_api)
    assert not any(name.startswith(("profile", "train-epoch", "evaluate-teacher")) for name in made(result))
    assert scores(result)["untaught"] < 0.1 and scores(result)["student"] > 0.6
    assert json.loads(Path(result["model"], "config.json").read_text())["model_type"] == "qwen3"

    folder = stage_path(result, "distill-answers")
    right = pl.read_parquet(folder / "grades.parquet").filter(verdict="right")
    shortest = right.group_by("problem_id").agg(pl.min("tokens")).sort("problem_id")
    assert pl.read_parquet(folder / "answers.parquet").select("problem_id", "tokens").equals(shortest)
    assert result["flops"]["executed"] == sum(p["executed"] for p in result["ledger"] if p["part"] != "evaluate")
    assert not made(run(recipe, finished, *FAST, "sft.epochs=25", f"distill.student={student}", command="distill"))
