"""The default strategy through the pipeline."""

from pathlib import Path

import polars as pl
import pytest

from sgpo_core.commands.export import cached_run, export
from sgpo_core.config.load import builtin_recipes, load_settings
from sgpo_core.engines.local import LocalEngines
from sgpo_core.errors import InputError
from sgpo_core.rollout.torch_sampler import TorchSampler
from support.runs import all_steps, dry, made, run, scores, session, stage_path

ONLINE = "plan.strategy=online"


def table_of(result, name):
    return pl.read_parquet(stage_path(result, name) / "difficulty.parquet")


def new_rollouts(result):
    return {part["part"]: part["new"]["rollouts"] for part in result["ledger"]}


def test_it_is_the_default_and_the_papers_recipes_and_ablations_name_theirs():
    assert {load_settings(own).plan.strategy for own in ("demo", "quickstart")} == {"online"}
    assert {load_settings(own).plan.strategy for own in builtin_recipes() if own.startswith("paper")} == {"sgpo"}
    assert {load_settings("demo", [f"plan.curriculum={own}"]).plan.strategy for own in ("true", "false")} == {"sgpo"}


def test_it_learns_from_a_small_profile_and_shows_how_the_problems_moved(recipe, tmp_path, monkeypatch):
    temperatures, add = set(), TorchSampler.add
    monkeypatch.setattr(TorchSampler, "add", lambda *own: (temperatures.add(own[2].temperature), add(*own)))
    assert not any(stage["cached"] for stage in dry(recipe, tmp_path, ONLINE)["stages"])
    result = run(recipe, tmp_path, ONLINE, "plan.epochs=4")
    assert scores(result)["final"] > scores(result)["base"] + 0.2 and temperatures == {1, 0.7}
    assert (new_rollouts(result)["profile"], all_steps(result)["prompts"].sum()) == (32 * 8, 4 * 82)
    before, after = table_of(result, "profile-table"), table_of(result, "table-after-training")
    assert (len(before), len(after)) == (32, 82) and after["pass_rate"].mean() > before["pass_rate"].mean() + 0.1
    moved = {row["bucket"]: row["now"] for row in result["training_moves"]}
    assert moved["unsolved"]["learnable"] and moved["learnable"]["trivial"] > moved["trivial"]["learnable"]
    assert "How the training problems moved" in Path(result["report"]).read_text() and "collapse" not in result
    assert all_steps(result)["logprob_gap"].is_null().all(), "no gap was measured"
    assert all(stage["cached"] for stage in dry(recipe, tmp_path, ONLINE, "plan.epochs=4")["stages"])
    other = run(recipe, tmp_path, ONLINE, "plan.alpha=1")
    assert new_rollouts(other)["profile"] == 0
    assert all_steps(other)["reward"].to_list() != all_steps(result)["reward"].to_list()[:11]


def test_single_stages_go_on_from_a_whole_profile(recipe, finished, tmp_path):
    assert not made(run(recipe, finished, ONLINE, command="profile"))
    assert run(recipe, finished, ONLINE, command="plan")["plan"]["profiled"] == 32
    trained = run(recipe, finished, ONLINE, "train.lora_rank=2", command="train")
    assert new_rollouts(trained)["profile"] == 0 and made(trained) == {"train-epoch1-g4", "table-after-training"}
    settings = load_settings(str(recipe), [ONLINE])
    assert export(cached_run(session(finished), settings, "table"), "table", tmp_path / "table.csv")["rows"] == 82


def test_without_a_whole_profile_the_table_that_training_left_is_exported(recipe, tmp_path):
    own = [ONLINE, "data.eval=[]"]
    left = table_of(run(recipe, tmp_path / "store", *own), "table-after-training")
    opened = cached_run(session(tmp_path / "store"), load_settings(str(recipe), own), "table")
    assert export(opened, "table", tmp_path / "table.parquet")["rows"] == len(left) > 32


def test_it_starts_from_a_table_of_the_users(recipe, finished, tmp_path, monkeypatch):
    ids = table_of(run(recipe, finished, command="profile"), "profile-table")["problem_id"][:40]
    pl.DataFrame({"problem_id": ids, "successes": [0] * 32 + [50] * 8, "samples": 100}).write_csv(tmp_path / "own.csv")
    result = run(recipe, finished, ONLINE, f"plan.table={tmp_path / 'own.csv'}", "plan.alpha=0.01")
    grades = pl.read_parquet(stage_path(result, "train-epoch1-g4") / "grades.parquet")
    assert set(grades.filter(step=1)["problem_id"]) == set(ids[32:]) and set(grades["problem_id"]) <= set(ids)
    assert "profile" not in new_rollouts(result)


def test_wrong_answers_reach_the_learner_once_imitation_is_over(recipe, finished, monkeypatch):
    wrong, update = {}, LocalEngines.update

    def noted(self, groups, step, progress):
        wrong[step] = sum(bool(group.rollouts[1].tokens) for group in groups)
        return update(self, groups, step, progress)

    monkeypatch.setattr(LocalEngines, "update", noted)
    run(recipe, finished, ONLINE, "plan.epochs=3", "train.batch_prompts=2", "train.lr=1e-6", "data.eval=[]")
    assert not any(wrong[step] for step in range(1, 101)) and any(wrong[step] for step in range(101, 124))


@pytest.mark.parametrize(("verdict", "cause"), [(False, "32 problems were never solved"), (True, "already solved")])
def test_a_profile_without_a_signal_stops_the_run(recipe, finished, tmp_path, verdict, cause):
    (tmp_path / "judge.py").write_text(f"def judge(completion, gold):\n    return {verdict}\n")
    with pytest.raises(InputError, match=f"nothing to learn from in the 32 problems that were profiled: .*{cause}"):
        run(recipe, finished, ONLINE, f"reward.verifier={tmp_path / 'judge.py'}:judge", "reward.grade_cut_off=true")


@pytest.mark.parametrize("objective", ["ppo", "m2po"])
def test_an_objective_that_needs_the_policys_own_samples_turns_the_cooling_off(objective):
    assert load_settings("demo", [f"train.objective={objective}"]).plan.cooling == 1
    with pytest.raises(InputError, match=r"unset plan\.cooling"):
        load_settings("demo", [f"train.objective={objective}", "plan.cooling=0.5"])
