"""What failed in a way that may pass is tried again, and `--redo` makes anything again."""

import json
from collections import Counter
from pathlib import Path

import pytest

from sgpo_core.commands.evaluate import evaluate_model
from sgpo_core.config.load import load_settings
from sgpo_core.engines.local import LocalEngines
from sgpo_core.errors import InputError
from sgpo_core.results.runs import all_runs
from sgpo_core.stages.samples import SamplesStage
from sgpo_core.store.store import Store
from support.judges import answer_and_gold, judge_server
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
        asked[pair := answer_and_gold(rubric)] += 1
        return 429 if refusing and pair == ("7", "7") else json.dumps({"score": int(len(set(pair)) == 1)})

    with judge_server(reply) as server:
        judge = f"url='{server.url}', model='m', rubric='{{completion}} {{gold}}', scale=1, retries=0"
        own = "reward.verifier=judge", f"reward.judge={{{judge}}}"
        spoiled, refusing = base_score(recipe, finished, *own), False
        asked.clear()
        mended = base_score(recipe, finished, *own)
    assert set(asked) == {("7", "7")} and scores(spoiled) != scores(mended) == scores(base_score(recipe, finished))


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


def interrupted(step, monkeypatch, *arguments, **options):
    update = LocalEngines.update
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(LocalEngines, "update", lambda self, *own: update(self, *own) if own[1] < step else 1 / 0)
        run(*arguments, **options)


def test_a_run_that_goes_on_keeps_its_profile_and_a_repeat_mends_it(recipe, finished, flaky, monkeypatch):
    own = f"reward.verifier={flaky}:erring", "reward.max_failure_share=1", "data.eval=[]", "checkpoints.every_seconds=0"
    interrupted(3, monkeypatch, recipe, finished, *own, "train.max_steps=4")
    flaky.with_name("down").unlink()
    mended = run(recipe, finished, *own, command="profile")
    with taken_steps() as steps:
        results = [run(recipe, finished, *own, f"train.max_steps={limit}") for limit in (4, 5)]
    assert steps == [3, 4, 5] and results[0]["histogram"] == results[1]["histogram"] != mended["histogram"]
    assert run(recipe, finished, *own, "train.max_steps=5")["histogram"] == mended["histogram"]


def test_a_failure_that_stays_costs_no_training(recipe, finished, flaky):
    own = f"reward.verifier={flaky}:erring", "reward.max_failure_share=1", "data.eval=[]", "train.max_steps=1"
    assert made(run(recipe, finished, *own)) and not made(run(recipe, finished, *own))
    [table] = (stage for stage in dry(recipe, finished, *own)["stages"] if stage["name"] == "profile-table")
    assert "tried again" in table["why"][0]


@pytest.mark.parametrize("command", ["evaluate", "run"])
def test_a_mended_score_is_the_runs_own(recipe, finished, flaky, command):
    own = f"reward.verifier={flaky}:erring", "reward.max_failure_share=1", "plan.strategy=grpo", "train.max_steps=1"
    spoiled = run(recipe, finished, *own)
    flaky.with_name("down").unlink()
    mended = run(recipe, finished, *own, command=command)
    _, listed = all_runs(Store(finished), listed=True)
    assert scores(listed.row()) == scores(mended) != scores(spoiled)


def test_an_interrupted_redo_goes_on_to_its_end(recipe, finished, monkeypatch):
    sample = SamplesStage._sample
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(SamplesStage, "_sample", lambda *own: sample(*own) or 1 / 0)
        run(recipe, finished, redo="evaluate")
    resumed = run(recipe, finished)
    assert (
        made(resumed) == BASE | FINAL
        and resumed["ledger"][-1]["new"]["rollouts"] * 2 == resumed["ledger"][-1]["rollouts"]
    )
    assert not made(run(recipe, finished))


def test_patience_counts_the_scores_of_the_redone_training(recipe, finished):
    again = run(recipe, finished, "eval.every=1", "eval.patience=3", "eval.limit=4", "eval.samples=2", redo="train")
    assert "train-epoch1-g2" in made(again) and len(again["curve"]) > 3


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
    # Without the plan, a dry run does not know the phases.
    assert made(dry(recipe, finished, redo=stage)) == (
        expected - PHASES | {"train"} if "plan" in expected else expected
    )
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
