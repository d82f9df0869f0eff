"""A finished run as the start of another."""

import io
import shutil
from pathlib import Path

import polars as pl
import pytest
from transformers import AutoModelForCausalLM

from sgpo_core.commands.evaluate import evaluate_model, evaluate_run
from sgpo_core.commands.run import going_on
from sgpo_core.commands.run import run as run_settings
from sgpo_core.config.load import chosen, load_settings, settings_from
from sgpo_core.errors import InputError
from sgpo_core.results.named_runs import settings_of
from sgpo_core.results.runs import all_runs, find_run
from sgpo_core.stages.step_log import StepLog
from sgpo_core.store.garbage import collect_garbage
from sgpo_core.store.store import Store
from support.runs import final_weights, made, run, scores, session, sgpo_json, stage_path
from support.tiny import save_problems, tokenizer

GRPO = ("plan.strategy=grpo", "plan.group_size=4", "data.limit=16", "eval.samples=2")


def go_on(store, earlier, *overrides):
    title, settings = going_on(earlier, overrides, session(store))
    return run_settings(session(store, title=title), settings)


def same_order(recipe, tmp_path):
    (file := tmp_path / "order.py").write_text(
        "import polars as pl\ndef rows(table):\n"
        "    return table.select('problem_id', group_size=pl.lit(4)).sort('problem_id').head(16)\n"
    )
    return f"plan.strategy={file}:rows", "data.limit=16", "profile.samples=2", "data.eval=[]"


@pytest.mark.parametrize("own", [[], ["train.lora_rank=4"], ["train.kl=0.5"], ["train.objective=ppo"]])
def test_an_epoch_and_its_continuation_are_two_epochs(recipe, tmp_path, own):
    own, store = [*same_order(recipe, tmp_path), "train.warmup_steps=3", *own], tmp_path / "store"
    first = run(recipe, store, *own, "name=a")
    continued = go_on(store, "a")
    whole = run(recipe, tmp_path / "other", *own, "plan.epochs=2")
    assert final_weights(continued) == final_weights(whole) != final_weights(first)
    assert [row["step"] for row in (*first["steps"], *continued["steps"])] == [row["step"] for row in whole["steps"]]


def test_a_continuation_has_its_own_limits_data_and_strategy(recipe, finished, tmp_path, prefect_api):
    first = run(recipe, finished, "plan.strategy=online", "train.max_steps=2", "name=a")
    arguments = "run", "--from", "a", "--store", finished, "--set", "train.lr=1e-4", "--set", "train.lr_schedule=linear"
    slower = sgpo_json(*arguments, env=prefect_api)
    assert [(row["step"], row["lr"]) for row in slower["steps"]] == [(3, 1e-4), (4, 5e-5)]
    assert scores(slower)["base"] == scores(first)["final"] and not {"evaluate-base-test-samples"} & made(slower)
    assert StepLog.read(stage_path(slower, "train-epoch1-g4")).source["steps"] == 4
    found = find_run(Store(finished), "from a: train.lr=1e-4 train.lr_schedule=linear")
    assert scores(evaluate_run(session(finished), found.settings, found)) == scores(slower)

    other = f"data.train={save_problems(tmp_path / 'new.jsonl', range(107, 400, 33))}"
    moved = go_on(finished, found.record.id, other, "plan.strategy=grpo", "name=b")
    assert moved["steps"][0]["step"] == 5 and moved["plan"]["phases"][0]["group_size"] == 8
    assert final_weights(first) and collect_garbage(Store(finished), 1, dry_run=False)["forgotten_runs"]
    found = find_run(Store(finished), "b")
    assert not made(run_settings(session(finished), found.settings)) - {"report"}


def test_a_continuation_takes_other_problems_and_remembers_the_earlier_ones(recipe, finished, sgpo, tmp_path):
    run(recipe, finished, "plan.strategy=grpo", "train.max_steps=2", "name=a")
    go_on(finished, "a", "name=b")
    first, second = ({row["problem_id"] for row in sgpo("rollouts", name, "--limit", 0)["rollouts"]} for name in "ab")
    assert len(first) == len(second) == 16 and len(first & second) < 12
    result = go_on(finished, "b", f"data.train={save_problems(tmp_path / 'new.jsonl', range(107, 400, 33))}", "name=c")
    sgpo("artifacts", "gc", "--keep-runs", 1)
    sgpo("export", "--run", "c", "--what", "run", "--to", tmp_path / "c")
    sgpo("import", tmp_path / "c", store=(theirs := tmp_path / "theirs"))
    shutil.rmtree(finished)
    found = find_run(Store(theirs), "c")
    assert scores(evaluate_run(session(theirs), found.settings, found)) == scores(result)
    with pytest.raises(InputError, match="trained on every problem"):
        evaluate_run(session(theirs), settings_of(found, [f"data.eval={recipe.with_name('train.jsonl')}"]), found)


def test_a_warm_start_is_not_trained_again(recipe, tmp_path):
    own = [*same_order(recipe, tmp_path), f"sft.before={recipe.with_name('train.jsonl')}", "train.lora_rank=4"]
    run(recipe, tmp_path / "store", *own, "name=a")
    continued = go_on(tmp_path / "store", "a")
    assert "train-sft-before" not in [stage["name"] for stage in continued["stages"]]
    assert final_weights(continued) == final_weights(run(recipe, tmp_path / "store", *own, "plan.epochs=2"))


def test_what_a_state_does_not_fit_is_refused(recipe, finished, tiny):
    key = Path(run(recipe, finished, "name=a")["model"]).name
    refused = {"train.lora_rank=4": "another train.lora_rank", "train.objective=ppo": "another train.objective"}
    for override, why in (refused | {f"model={tiny()}": "not the one", "name=a": "replace it"}).items():
        with pytest.raises(InputError, match=why):
            go_on(finished, "a", override)
    shutil.rmtree(finished / "optimizer" / key)
    with pytest.raises(InputError, match="give a recipe with --set model="):
        go_on(finished, "a")


@pytest.mark.parametrize("own", [[], ["teacher.model=a/b"], ["plan.strategy=frugal"], ["train.objective=ppo"]])
@pytest.mark.parametrize("name", ["demo", "paper-7b", "mbpp"])
def test_the_chosen_values_give_the_same_settings(name, own):
    settings = load_settings(name, own)
    assert settings_from(chosen(settings)).model_dump() == settings.model_dump()
    assert "weight_decay" not in chosen(load_settings("demo", own))["train"]


def test_a_runs_name_works_wherever_a_model_does(recipe, finished, sgpo, tmp_path):
    model = run(recipe, finished, "name=a")["model"]
    opened, keys = session(finished, recipe=str(recipe)), ("model", "teacher.model", "merge.tuned", "distill.student")
    named, by_folder = ([f"{key}={own}" for key in (*keys, "train.critic", "reward.model")] for own in ("a", model))
    assert opened.settings([*named, "train.objective=ppo"]) == opened.settings([*by_folder, "train.objective=ppo"])
    found = find_run(Store(finished), "a")
    assert scores(evaluate_model(opened, opened.settings(["model=a"])))["base"] == found.row()["scores"][1]["avg"]
    with pytest.raises(InputError, match="replace it"):
        opened.settings(["model=a", "name=a"])
    small = "--set=sampling.max_tokens=3", "--set=prompt.template={problem}", "--set=teacher.model=a"
    sgpo("init", recipe.with_name("train.jsonl"), "--model", "a", *small, "--to", tmp_path / "new.toml")
    assert (tmp_path / "new.toml").read_text().count(model) == 2
    run(recipe, finished, "name=us/tiny")
    assert opened.settings([f"model={find_run(Store(finished), 'us/tiny').record.id}"]).model == model
    assert opened.settings(["model=us/tiny"]).model == "us/tiny"


def test_the_best_checkpoint_can_be_scored_and_asked(recipe, finished, sgpo, monkeypatch):
    # At this rate the model gets worse.
    result = run(recipe, finished, *GRPO, "eval.every=1", "train.lr=0.1", "name=a")
    best, found = max(result["curve"], key=lambda own: own["avg"]), find_run(Store(finished), "a")
    assert best["avg"] > scores(result)["final"]
    scored = evaluate_run(session(finished), found.settings, found, "best")
    assert scores(scored) == {"base": scores(result)["base"], "best": best["avg"]} and scored["gains"]
    assert scored["model"].endswith(f"-{best['step']:08}")
    assert find_run(Store(finished), "a").row()["scores"] == result["scores"]
    monkeypatch.setattr("sys.stdin", io.StringIO("?123"))
    assert f"after step {best['step']}." in sgpo("chat", "a", "--checkpoint", "best", status=0)
    assert "name that run" in sgpo("evaluate", recipe, "--checkpoint", "best", status=2)


def test_greedy_scores_are_those_of_transformers(recipe, finished):
    [found] = all_runs(Store(finished))
    result = evaluate_run(session(finished), settings_of(found, ["eval.temperature=0"]), found)
    problems = pl.read_parquet(stage_path(result, "problems-eval-test") / "problems.parquet")
    prompts = tokenizer()(problems["prompt"].to_list(), return_tensors="pt")["input_ids"]
    tokens = AutoModelForCausalLM.from_pretrained(result["model"]).generate(prompts, max_new_tokens=3, do_sample=False)
    answers = tokenizer().batch_decode(tokens[:, prompts.shape[1] :], skip_special_tokens=True)
    assert {own["k"] for own in result["scores"]} == {1}
    assert scores(result)["final"] == pytest.approx((problems["answer"] == pl.Series(answers)).mean())
