"""Whole runs with tools, an environment and controllers."""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest
import torch

from sgpo_core.engines.local import LocalEngines
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.rollout.batch import DecodeBatch
from sgpo_core.stages.model_source import find_model
from sgpo_core.stages.shards import ShardWriter
from support.plain import plain_model
from support.runs import all_steps, made, run, scores, stage_path

GRPO = ("plan.strategy=grpo", "plan.group_size=4")


@pytest.fixture
def recipe(caller):
    return caller / "caller.toml"


def test_a_model_learns_to_call_its_tool(recipe, tmp_path):
    result = run(recipe, tmp_path, "plan.strategy=grpo", "plan.epochs=4")
    steps = all_steps(result)
    assert scores(result)["final"] > scores(result)["base"] + 0.15
    assert steps["tool_calls"].tail(4).mean() > steps["tool_calls"].head(2).mean() and steps["logprob_gap"].max() < 1e-5
    texts = pl.read_parquet(Path(result["model"]).parents[1] / "rollouts/*/rollouts.parquet")["text"]
    assert texts.str.contains("</tool_call><eos><tool>").any()


@pytest.mark.parametrize(
    "own",
    [
        ["plan.strategy=sgpo"],
        ["plan.strategy=online", "environment.controllers=vote"],
        ["plan.strategy=online", "plan.group_size=8", "train.objective=ppo", "environment.controllers=vote"],
        ["plan.strategy=dapo", "train.max_staleness=2", "train.continuous=true"],
    ],
    ids=" ".join,
)
def test_every_kind_of_strategy_trains_on_episodes(own, recipe, tmp_path):
    steps = all_steps(run(recipe, tmp_path, "data.eval=[]", *own))
    assert steps["turns"].mean() > 1 and 0 < steps["trained_tokens"].sum() <= steps["tokens"].sum()
    assert not made(run(recipe, tmp_path, "data.eval=[]", *own))


def test_evaluation_uses_controllers_that_training_never_saw(recipe, caller, tmp_path):
    own = [*GRPO, "train.max_steps=1", f"environment.controllers=['direct', '{caller / 'tools.py'}:twice']"]
    first = run(recipe, tmp_path, *own)
    assert [score["benchmark"] for score in first["scores"]] == ["test-direct", "test-twice"] * 2
    later = run(recipe, tmp_path, *own, "environment.eval_controllers=['direct', 'vote']")
    assert made(later) - {"report"} == {
        f"evaluate-{when}-test-vote{part}" for when in ("base", "final") for part in ("", "-samples")
    }
    assert "test-vote" in Path(later["report"]).read_text()


def test_an_environment_pays_and_its_rows_may_share_one_text(recipe, caller, tmp_path):
    rows = (json.dumps({"problem": "?417", "answer": str(n % 10), "level": n}) for n in range(30))
    (file := tmp_path / "rows.jsonl").write_text("\n".join(rows))
    own = [
        f"data.train={file}",
        "data.eval=holdout:0.2",
        "environment.tools=[]",
        f"environment.factory={caller / 'tools.py'}:Game",
    ]
    result = run(recipe, tmp_path, *own, "plan.strategy=frugal")
    steps = all_steps(result)
    held_out = pl.read_parquet(stage_path(result, "problems-eval-holdout") / "problems.parquet")
    assert 3 <= len(held_out) == 30 - steps["prompts"].sum() and 0 < steps["accuracy"].mean() < 1
    # From the stored outcomes alone.
    again = run(recipe, tmp_path, *own, "plan.strategy=frugal", "reward.score_range=[0, 2]")
    assert "evaluate-base-holdout-samples" not in made(again)
    assert scores(again)["base"] == pytest.approx(scores(result)["base"] / 2)


def test_a_trajectory_counts_every_pass_of_every_turn(recipe, caller, tmp_path, monkeypatch):
    fed, forward = [], DecodeBatch._forward

    def counting(self, *rows):
        hook = self._model.get_input_embeddings().register_forward_hook(lambda _, ids, __: fed.append(ids[0].numel()))
        with hook:
            return forward(self, *rows)

    monkeypatch.setattr("sgpo_core.commands.checks.try_rewards", lambda *_: None)
    monkeypatch.setattr(DecodeBatch, "_forward", counting)
    counted, add = [], ShardWriter.add
    monkeypatch.setattr(ShardWriter, "add", lambda self, own, *more: (counted.append(own), add(self, own, *more)))
    monkeypatch.setattr(type(find_model(str(caller / "model")).shape), "flops", lambda _, work: work.logits)
    result = run(recipe, tmp_path, "environment.controllers=revise", "data.limit=4", command="profile")
    assert sum(own.work.tokens + own.drafted.rejected.tokens for own in counted) == sum(fed)
    assert result["flops"]["executed"] == sum(own.length + own.drafted.rejected.logits for own in counted)


def test_a_broken_run_resumes_to_the_same_weights(recipe, tmp_path, monkeypatch):
    own, update = [*GRPO, "data.eval=[]", "checkpoints.every_seconds=0"], LocalEngines.update
    whole, steps = run(recipe, tmp_path / "whole", *own), []

    def failing(self, groups, step, *more):
        steps.append(step)
        if steps == [1, 2, 3]:
            raise SgpoError("broken")
        return update(self, groups, step, *more)

    monkeypatch.setattr(LocalEngines, "update", failing)
    with pytest.raises(SgpoError, match="broken"):
        run(recipe, tmp_path / "broken", *own)
    resumed = run(recipe, tmp_path / "broken", *own)
    assert steps == [1, 2, 3, 3, 4]
    assert all_steps(resumed)["reward", "tokens", "turns"].equals(all_steps(whole)["reward", "tokens", "turns"])
    torch.testing.assert_close(
        *(plain_model(each["model"]).state_dict() for each in (whole, resumed)), atol=1e-5, rtol=0
    )


def test_an_edited_tool_is_sampled_again_and_a_moved_one_is_not(recipe, caller, tmp_path):
    def profiled(*own):
        return made(run(recipe, tmp_path / "store", "data.limit=2", *own, command="profile"))

    moved = f"environment.tools={(file := Path(shutil.copy(caller / 'tools.py', tmp_path)))}:look"
    assert profiled() and not profiled(moved)
    file.write_text(file.read_text().replace("text[-1:]", "text[:1]"))
    assert "profile-samples" in profiled(moved)


BROKEN = """
def plain(generate, problem): ...
class NoReset: ...
class Fails:
    def reset(self, **row):
        return row["level"]
class PaysText:
    def reset(self): ...
    def get_reward(self):
        return "1"
"""


@pytest.mark.parametrize(
    ("own", "message"),
    [
        (["environment.tools=calc"], 'must be "calculator", "python"'),
        (["environment.tools=FILE:missing"], "cannot load .*missing"),
        (["environment.controllers=FILE:plain"], "must be `async def plain"),
        (["environment.controllers=vote", "environment.max_turns=2"], "vote takes 3 turns"),
        (["environment.controllers=vote", "prompt.prefill=1"], "cannot go with controllers"),
        (["environment.factory=FILE:NoReset"], "needs a method `reset"),
        (["environment.factory=FILE:Fails"], r"row \d+.*KeyError: 'level' \(.*broken.py, line 6\)"),
        (["environment.factory=FILE:PaysText"], "In a trial.*get_reward must return a finite number"),
        (["environment.factory=FILE:PaysText", "reward.verifier=choice"], "own reward is the verifier"),
        (["reward.verifier=environment"], "needs an environment.factory"),
    ],
)
def test_bad_input_is_named_before_any_long_work(own, message, recipe, tmp_path):
    (file := tmp_path / "broken.py").write_text(BROKEN)
    with pytest.raises(InputError, match=message):
        run(recipe, tmp_path / "store", *(each.replace("FILE", str(file)) for each in own))
    assert not list(tmp_path.glob("store/shard/*"))


def test_one_row_that_cannot_begin_is_left_out_of_a_run(recipe, tmp_path):
    (file := tmp_path / "one.py").write_text(
        "class Long:\n    def reset(self, problem): return '!' * 999 * (problem == '?129')"
    )
    own = [f"environment.factory={file}:Long", "reward.max_failure_share=0.3", "data.eval=[]", "plan.strategy=frugal"]
    assert all_steps(run(recipe, tmp_path / "store", *own))["grading_failures"].sum() == 4, "its one group"


def test_episodes_are_not_distilled_into_single_answers(recipe, tmp_path):
    with pytest.raises(InputError, match="single answers"):
        run(recipe, tmp_path, command="distill")
