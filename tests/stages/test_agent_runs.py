"""Whole runs with an agent."""

import json
from pathlib import Path

import pytest

from sgpo_core.commands.doctor import examine
from sgpo_core.commands.rollouts import find_rollouts
from sgpo_core.config.load import load_settings
from sgpo_core.errors import InputError
from sgpo_core.results.runs import find_run
from support.runs import all_steps, made, run, session

CLIENTS = Path(__file__).parents[1] / "episodes/clients"
SMALL = ("environment.tools=[]", "data.limit=6", "eval.limit=2", "eval.samples=2", "profile.samples=4")


def agent(name, file="bare"):
    return *SMALL, f"environment.agent={CLIENTS / file}.py:{name}"


def test_an_agent_is_profiled_trained_on_its_own_tokens_cached_and_shown(caller, tmp_path):
    own = *agent("looks", "with_openai"), "name=looker", "plan.strategy=online", "plan.cooling=1"
    result = run(caller / "caller.toml", tmp_path, *own)
    steps = all_steps(result)
    assert steps["tool_calls"].sum() > 0 and steps["trained_tokens"].sum() > 0 and steps["logprob_gap"].max() < 1e-4
    assert steps["grading_failures"].sum() == 0 and steps["tokens_per_pass"].max() > 1
    assert not made(run(caller / "caller.toml", tmp_path, *own))
    assert any(
        "<tool>" in row["text"]
        for row in find_rollouts(find_run(session(tmp_path).store, "looker"), None, None, None, 0)
    )


def test_a_number_is_the_reward_and_all_of_a_row_is_in_the_key(caller, tmp_path):
    rows, ran = tmp_path / "rows.jsonl", []
    for note in "ab":
        rows.write_text("".join(json.dumps({"problem": f"?10{n}", "note": note}) + "\n" for n in range(4)))
        ran.append(
            run(caller / "caller.toml", tmp_path / "store", *agent("scores"), f"data.train={rows}", command="profile")
        )
        assert "profile-samples" in made(ran[-1])
    assert any(0 < own["successes"] < own["samples"] for own in ran[0]["histogram"])
    with pytest.raises(InputError, match="has no gold"):
        run(caller / "caller.toml", tmp_path / "store", *agent("answers"), f"data.train={rows}", command="profile")


@pytest.mark.parametrize(
    ("overrides", "is_ok", "detail"),
    [
        (agent("scores"), True, "turns: 1"),
        (agent("counts"), False, "Return an answer as text"),
        ((*agent("scores"), "reward.verifier=choice"), False, "grades text"),
    ],
)
def test_doctor_plays_an_episode(caller, tmp_path, overrides, is_ok, detail):
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"problem": "?101"} | ({} if is_ok else {"answer": "A"})))
    settings = load_settings(str(caller / "caller.toml"), [*overrides, f"data.train={rows}", "data.eval=[]"])
    *others, episode = examine(session(tmp_path / "store"), settings)
    assert all(own["ok"] for own in others) and episode["ok"] == is_ok and detail in episode["detail"]
