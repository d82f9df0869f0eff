"""What failed in a way that may pass is tried again, and `--redo` makes anything again."""

import json
from collections import Counter
from pathlib import Path

import pytest

from sgpo_core.commands.evaluate import evaluate_model
from sgpo_core.config.load import load_settings
from sgpo_core.engines.local import LocalEngines
from sgpo_core.errors import InputError
from support.judges import judge_server
from support.runs import dry, final_weights, made, run, scores, session, taken_steps

PHASES = {"train-epoch1-g2", "train-epoch1-g4", "train-epoch1-g8"}
FINAL = {"evaluate-final-test-samples", "evaluate-final-test", "report"}
BASE = {"evaluate-base-test-samples", "evaluate-base-test"}
FLAKY = """
import time
from pathlib import Path

HERE = Path(__file__).parent

def called(what):
    with (HERE / "calls").open("a") as calls:
        print(what, file=calls)
    return (HERE / "down").exists()

def slow(completion, gold):
    if called(completion) and (completion, gold) == ("7", "7"):
        time.sleep(60)
    return completion == gold

def erring(completion, gold):
    if called(completion) and (completion, gold) == ("7", "7"):
        raise ConnectionError
    return completion == gold

class Game:
    def reset(self, problem, answer):
        self.gold = answer
        if called(problem) and answer == "7":
            raise ConnectionError

    def get_reward(self):
        return float(self.gold in "79")
"""


@pytest.fixture
def flaky(tmp_path):
    """Its functions fail on some sevens while the file `down` is beside them."""
    (tmp_path / "down").touch()
    (tmp_path / "flaky.py").write_text(FLAKY)
    return tmp_path / "flaky.py"


def base_score(recipe, store, *overrides):
    own = ["eval.samples=2", "reward.max_failure_share=1", *overrides]
    return evaluate_model(session(store), load_settings(str(recipe), own))


def calls_since(flaky):
    (file := flaky.with_name("calls")).touch()
    calls = file.read_text().splitlines()
    file.unlink()
    return calls


@pytest.mark.parametrize("function", ["slow", "erring"])
def test_a_time_out_or_an_error_is_graded_again_and_nothing_else(recipe, finished, flaky, tmp_path, function):
    own = f"reward.verifier={flaky}:{function}", "reward.timeout_seconds=0.5"
    spoiled = base_score(recipe, finished, *own)
    flaky.with_name("down").unlink()
    calls_since(flaky)
    mended = base_score(recipe, finished, *own)
    assert set(calls_since(flaky)) == {"7"} and made(mended) == {"evaluate-base-test"}
    assert scores(spoiled)["base"] < scores(mended)["base"] == scores(base_score(recipe, tmp_path / "fresh"))["base"]
    assert not made(base_score(recipe, finished, *own)) and not calls_since(flaky)


def test_a_judges_refusal_is_asked_again_and_nothing_else(recipe, finished):
    refusing, asked = True, Counter()

    def reply(rubric):
        asked[rubric] += 1
        return 429 if refusing and rubric == "7 7" else f"Score: {int(len(set(rubric.split())) == 1)}"

    with judge_server(reply) as server:
        judge = f"url='{server.url}', model='m', rubric='{{completion}} {{gold}}', scale=1, retries=0"
        own = "reward.verifier=judge", f"reward.judge={{{judge}}}"
        spoiled, refusing = base_score(recipe, finished, *own), False
        asked.clear()
        mended = base_score(recipe, finished, *own)
    assert set(asked) == {"7 7"} and scores(spoiled) != scores(mended) == scores(base_score(recipe, finished))


def test_a_failed_episode_is_played_again_and_no_other(recipe, finished, flaky, tmp_path):
    own = f"environment.factory={flaky}:Game"
    spoiled = base_score(recipe, finished, own)
    still_down = base_score(recipe, finished, own)
    assert not made(still_down) and scores(still_down) == scores(spoiled)
    flaky.with_name("down").unlink()
    calls_since(flaky)
    mended = base_score(recipe, finished, own)
    # A trial before the run plays the first four problems twice.
    sevens = [row["problem"] for row in map(json.loads, recipe.with_name("test.jsonl").open()) if row["answer"] == "7"]
    assert len(calls_since(flaky)) == 2 * len(sevens) + 8 and mended["ledger"][0]["rollouts"] == 2 * 28
    assert (
        scores(spoiled) != scores(mended) and mended["scores"] == base_score(recipe, tmp_path / "fresh", own)["scores"]
    )


def test_a_failure_that_stays_costs_no_training_and_neither_does_a_resume(recipe, finished, flaky, monkeypatch):
    own = f"reward.verifier={flaky}:erring", "reward.max_failure_share=1", "data.eval=[]", "checkpoints.every_seconds=0"
    update = LocalEngines.update
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(LocalEngines, "update", lambda self, *own: update(self, *own) if own[1] < 4 else 1 / 0)
        run(recipe, finished, *own)
    flaky.with_name("down").rename(flaky.with_name("up"))
    with taken_steps() as steps:
        assert "profile-table" not in made(run(recipe, finished, *own))
    flaky.with_name("up").rename(flaky.with_name("down"))
    assert steps[0] == 4 and not made(run(recipe, finished, *own))
    [table] = (stage for stage in dry(recipe, finished, *own)["stages"] if stage["name"] == "profile-table")
    assert "tried again" in table["why"][0]


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        ("profile", {"profile-samples", "profile-table", "plan"} | PHASES | FINAL),
        ("train", PHASES | FINAL),
        ("evaluate", BASE | FINAL),
        ("evaluate-final-test", FINAL - {"evaluate-final-test-samples"}),
    ],
)
def test_redo_makes_a_stage_and_what_follows_and_spares_the_earlier_run(recipe, finished, stage, expected):
    before = run(recipe, finished)
    assert made(dry(recipe, finished, redo=stage)) == expected
    again = run(recipe, finished, redo=stage)
    assert made(again) == expected and all(Path(own["path"]).is_dir() for own in before["stages"])
    assert (again["model"] != before["model"]) == (expected > PHASES) and final_weights(again) == final_weights(before)
    assert again["ledger"][0]["new"]["rollouts"] == (82 * 8 if stage == "profile" else 0)
    later = run(recipe, finished)
    assert not made(later) and later["model"] == again["model"]


def test_redo_names_the_stages_that_there_are(recipe, finished):
    with pytest.raises(
        InputError, match=r"no stage 'trian' to redo\. Give one of problems, profile, plan, train, eval"
    ):
        run(recipe, finished, redo="trian")
