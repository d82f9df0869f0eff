"""Finding a run again, and working with it without its recipe."""

import io
import json
import shutil
from pathlib import Path

import polars as pl
import pytest
from transformers import AutoModelForCausalLM

from sgpo_core.commands.evaluate import evaluate_model, evaluate_run
from sgpo_core.config.data import Source
from sgpo_core.config.load import load_settings
from sgpo_core.config.titles import title_of
from sgpo_core.engines.local import LocalEngines
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.evaluation.moves import moves
from sgpo_core.problems import load_problems
from sgpo_core.problems.problem_set import problem_id
from sgpo_core.results.runs import all_runs, find_run
from sgpo_core.store.store import Store
from support.runs import Heard, all_steps, final_weights, made, run, scores, session, sgpo_json, stage_path
from support.tiny import save_problems, tokenizer

GRPO = ("plan.strategy=grpo", "plan.group_size=4")


def test_a_run_is_listed_exported_and_reported_after_its_files_are_gone(recipe, finished, sgpo, tmp_path):
    own = shutil.copytree(recipe.parent, tmp_path / "own")
    (own / "judge.py").write_text("def judge(completion, gold):\n    return completion == gold\n")
    files = [f"model={own / 'model'}", f"data.train={own / 'train.jsonl'}", f"reward.verifier={own / 'judge.py'}:judge"]
    result = run(recipe, finished, "name=first <b>try", "reward.length_weight=0.1", *files)
    shutil.rmtree(own)
    unnamed, named = sgpo("runs")["runs"]
    assert (unnamed["name"], named["name"], named["finished"]) == (None, "first <b>try", True)
    assert (named["scores"], named["model"]) == (result["scores"], result["model"])

    for number, wanted in enumerate((named["name"], named["id"], named["id"][-6:])):
        exported = sgpo("export", "--run", wanted, "--to", tmp_path / str(number))
        assert final_weights({"model": exported["path"]}) == final_weights(result)
    card = (tmp_path / "0/README.md").read_text()
    assert "| reward.verifier | judge.py:judge |" in card and "| reward.length\\_weight | 0.1 |" in card
    assert str(tmp_path) not in card.replace("\\", "")
    assert sgpo("export", "--run", named["id"], "--what", "table", "--to", tmp_path / "table.parquet")["rows"] == 82

    page = Path(result["report"]).read_text()
    assert "<h1>first &lt;b&gt;try: sgpo on" in page and f"weights/{Path(result['model']).name}" in page
    shutil.rmtree(finished / "report")
    again = sgpo("report", "--run", named["name"])
    assert again["report"] == result["report"] and (again["gains"], again["moves"]) == (
        result["gains"],
        result["moves"],
    )
    assert (
        Path(again["report"]).read_text().count('<pre class="completion">')
        == page.count('<pre class="completion">')
        > 6
    )


def test_a_name_changes_no_result_and_a_repeat_is_no_new_run(recipe, finished, sgpo):
    [first] = sgpo("runs")["runs"]
    assert made(run(recipe, finished, "name=a")) == {"report"}
    run(recipe, finished)
    assert [(own["name"], own["id"] == first["id"]) for own in sgpo("runs")["runs"]] == [(None, True), ("a", False)]
    assert "Did you mean 'a'?" in sgpo("rollouts", "aa", status=2)
    assert "2 runs have an id" in sgpo("rollouts", first["id"][:2], status=2)
    assert "either a recipe or --run" in sgpo("report", recipe, "--run", "a", status=2)
    assert "--set does not apply" in sgpo("report", "--run", "a", "--set", "seed=1", status=2)


def test_a_failed_run_hides_no_finished_one_and_slips_are_named(recipe, finished, sgpo):
    run(recipe, finished, "name=a")
    with pytest.raises(InputError, match="cut off"):
        run(recipe, finished, "name=a", "sampling.max_tokens=1")
    assert sgpo("report", "--run", "a")["scores"] and "after --run" in sgpo("report", "a", status=2)
    found = find_run(Store(finished), "a")
    with pytest.raises(InputError, match="`train` cannot be changed"):
        evaluate_run(session(finished), load_settings(found.settings, ["train.lr=1"]), found)
    run(recipe, finished, "name=b", "eval.temperature=0.3")
    assert "scored with different eval.temperature" in sgpo("compare", "a", "b", status=0)


def test_a_title_says_what_differs_from_the_recipe():
    assert (
        title_of("demo", ["train.lr=2e-5", "plan.alpha=0.3", "model=/models/mine"]) == "demo plan.alpha=0.3 model=mine"
    )
    assert title_of("demo", ["plan.alpha=0.3", "name=mine"]) == "mine"
    assert (
        title_of("demo", ["train.lr=fast", "plan.alpha=0.3", "model=https://me:hunter2@x"])
        == "demo train.lr=fast plan.alpha=0.3"
    )
    shared = ["train.weight_decay=0.01", "train.warmup_steps=3", "sampling.temperature=0.9", "profile.samples=4"]
    assert title_of("demo", [*shared, "plan.alpha=0.3"]).startswith("demo plan.alpha=0.3 profile.samples=4")
    first, second = (title_of("demo", [f"prompt.system={'a' * 200}{own}{'z' * 200}"]) for own in "xy")
    assert first != second and len(first) < 80


def test_every_rollout_is_kept_and_can_be_filtered(recipe, finished, sgpo):
    steps, [own] = all_steps(run(recipe, finished)), sgpo("runs")["runs"]
    assert sgpo("artifacts", "gc")["removed"] == []
    rows = pl.DataFrame(sgpo("rollouts", own["id"], "--limit", 0)["rollouts"])
    by_step = rows.group_by("step", maintain_order=True).agg(pl.len(), pl.mean("reward"))
    assert by_step.rows() == [pytest.approx(row) for row in steps["step", "rollouts", "reward"].rows()]
    one = rows.filter(step=3, verdict="right").row(0, named=True)
    assert one["text"] == one["gold"] == one["problem"][-1]
    for problem in (one["problem_id"], one["problem"]):
        found = sgpo("rollouts", own["id"], "--step", 3, "--verdict", "right", "--problem", problem)["rollouts"]
        assert found == rows.filter(step=3, verdict="right", problem=one["problem"]).to_dicts()
    assert sgpo("rollouts", own["id"], "--limit", 2)["rollouts"] == rows.head(2).to_dicts()
    assert f"  │ {rows['text'][0]}\n" in sgpo("rollouts", own["id"], status=0)
    run(recipe, finished, *GRPO, "train.max_steps=2", "log.rollout_groups=1", "name=few", command="run")
    assert len(sgpo("rollouts", "few")["rollouts"]) == 2 * 4


def test_rollouts_are_read_during_a_run_and_a_resume_repeats_none(recipe, finished, sgpo, monkeypatch):
    own, update, seen = [*GRPO, "name=long", "train.max_steps=5"], LocalEngines.update, []
    monkeypatch.setattr("sgpo_core.stages.rollouts._SECONDS_BETWEEN_PARTS", 0)

    def failing(self, groups, step, *more):
        if step == 4 and not seen:
            seen.extend([sgpo("runs")["runs"][-1]["state"], sgpo("rollouts", "long", "--step", 1, "--limit", 0)])
            raise SgpoError("broken")
        return update(self, groups, step, *more)

    monkeypatch.setattr(LocalEngines, "update", failing)
    with pytest.raises(SgpoError, match="broken"):
        run(recipe, finished, *own)
    broken = sgpo("runs")["runs"][-1]
    assert (seen[0], len(seen[1]["rollouts"])) == ("running", 32)
    assert "has not finished" in sgpo("report", "--run", "long", status=2)
    monkeypatch.setattr("sgpo_core.stages.rollouts._SECONDS_BETWEEN_PARTS", 999)
    run(recipe, finished, *own)
    assert [row["step"] for row in sgpo("rollouts", broken["id"], "--limit", 0)["rollouts"]] == sorted(
        [1, 2, 3, 4, 5] * 32
    )


def test_scores_are_told_as_they_come_and_the_best_step_is_exported(recipe, finished, sgpo, tmp_path):
    """At this rate the model ends worse than it was along the way."""

    class Log(Heard):
        def progress(self, stage, done, total, note=""):
            self.messages.append(f"{stage} {done}/{total} {note}")

    own, log = [*GRPO, "train.lr=1e-2", "train.objective=pos_neg", "eval.samples=4"], Log()
    result = run(recipe, finished, *own, "eval.every=2", "name=up", events=log)
    place = {
        text: next(n for n, said in enumerate(log.messages) if text in said) for text in ("Step 2: held", "step 3: ")
    }
    assert place["Step 2: held"] < place["step 3: "]
    whole = [int(said.split()[1].partition("/")[0]) for said in log.messages if said.startswith("training ")]
    assert whole == sorted(whole) and whole[0] < 15 and whole[-1] == 100
    best = max(result["curve"], key=lambda score: score["avg"])
    assert best["avg"] > scores(result)["final"] and len(list(finished.glob("weights/*-*"))) == 1
    run(recipe, finished, *own, "eval.every=2", "name=up")
    assert sgpo("artifacts", "gc")["removed"] == []
    exported = sgpo("export", "--run", "up", "--checkpoint", "best", "--to", tmp_path / "best")
    stopped = run(recipe, finished, *own, f"train.max_steps={best['step']}", "name=short")
    assert exported["step"] == best["step"] and final_weights({"model": exported["path"]}) == final_weights(stopped)
    card = (tmp_path / "best/README.md").read_text()
    assert f"| final | {best['avg']:.3f}" in card and f"| final | {scores(result)['final']:.3f}" not in card
    run(recipe, finished, *own, f"eval.every={best['step'] + 1}", "name=up")
    assert sgpo("export", "--run", "up", "--checkpoint", "best", "--to", tmp_path / "again")["step"] == best["step"]
    unscored = [part for setting in own for part in ("--set", setting)]
    assert sgpo("export", recipe, *unscored, "--checkpoint", "best", "--to", tmp_path / "b")["step"] == best["step"]
    assert "Train with eval.every" in sgpo(
        "export", "--run", "short", "--checkpoint", "best", "--to", tmp_path / "a", status=2
    )


def test_finished_runs_are_compared_without_training(recipe, finished, sgpo, monkeypatch):
    results = [run(recipe, finished, f"name={name}", f"plan.alpha={alpha}") for name, alpha in (("a", 0.1), ("b", 0.9))]
    monkeypatch.setattr(LocalEngines, "__init__", None)
    compared = sgpo("compare", "a", "b")
    assert compared["settings"] == {"plan.alpha": [0.1, 0.9]} and made(compared) == {"report-comparison"}
    [difference] = compared["differences"]
    assert difference["difference"] == pytest.approx(scores(results[1])["final"] - scores(results[0])["final"])
    assert difference["interval"][0] < difference["difference"] < difference["interval"][1]
    shown = sgpo("compare", "--run", "a", "--run", "b", "--target", 0.01, status=0)
    assert "takes no training" in " ".join(shown.split()) and "Settings that differ" in shown
    assert "two or more runs" in sgpo("compare", "a", "a", status=2)


def test_any_model_and_any_run_can_be_scored(recipe, finished, tmp_path, prefect_api):
    result = run(recipe, finished, "name=a")
    alone = sgpo_json("evaluate", recipe, "--model", result["model"], "--store", tmp_path / "empty", env=prefect_api)
    assert made(alone) == {"problems-eval-test", "evaluate-base-test-samples", "evaluate-base-test"}
    assert [score["avg"] for score in alone["scores"]] == [scores(result)["final"]]
    assert scores(evaluate_model(session(finished), load_settings(str(recipe)))) == {"base": scores(result)["base"]}

    found = find_run(Store(finished), "a")
    assert (
        not made(same := evaluate_run(session(finished), found.settings, found)) and same["scores"] == result["scores"]
    )
    other = f"data.eval={save_problems(tmp_path / 'other.jsonl', range(107, 400, 33))}"
    elsewhere = sgpo_json("evaluate", "--run", "a", "--set", other, "--store", finished, env=prefect_api)
    assert [(score["benchmark"], score["policy"]) for score in elsewhere["scores"]] == [
        ("other", "base"),
        ("other", "final"),
    ]


def test_a_later_evaluation_gives_a_trained_run_its_scores(recipe, finished):
    own = [*GRPO, "train.max_steps=1", "name=later"]
    for command in ("plan", "train"):
        run(recipe, finished, *own, command=command)
    found = find_run(Store(finished), "later")
    assert found.row()["scores"] == []
    result = evaluate_run(session(finished), found.settings, found)
    assert all_runs(Store(finished))[-1].row()["scores"] == result["scores"] != []


def test_evaluating_too_early_names_the_setting_that_differs(recipe, finished):
    run(recipe, finished, "plan.alpha=0.9", command="plan")
    with pytest.raises(InputError, match=r"differs in plan\.alpha: 0\.1 → 0\.9\.$"):
        run(recipe, finished, "plan.alpha=0.9", command="evaluate")


def test_the_chat_asks_under_the_training_prompt(recipe, finished, sgpo, monkeypatch):
    (file := finished.with_name("bare.jsonl")).write_text(recipe.with_name("train.jsonl").read_text().replace("?", ""))
    own = [f"data.train={file}", "data.eval=[]", "prompt.template=?{problem}", *GRPO, "plan.epochs=3"]
    trained, questions = run(recipe, finished, *own)["model"], [*map(str, range(100, 1000, 37))]

    def greedy(folder, template):
        prompts = tokenizer()([*map(template.format, questions)], return_tensors="pt")["input_ids"]
        tokens = AutoModelForCausalLM.from_pretrained(folder).generate(prompts, max_new_tokens=3, do_sample=False)
        return tokenizer().batch_decode(tokens[:, prompts.shape[1] :], skip_special_tokens=True)

    monkeypatch.setattr("sys.stdin", io.StringIO("\n\n".join(questions)))
    turns = sgpo("chat", "--set", "eval.temperature=0")["turns"]
    assert [turn["question"] for turn in turns] == questions and all(turn["finished"] for turn in turns)
    assert [turn["answer"] for turn in turns] == greedy(trained, "?{}")
    assert greedy(trained, "{}") != greedy(trained, "?{}") != greedy(recipe.with_name("model"), "?{}")


def test_the_parts_of_the_gain_add_up():
    def grades(*verdicts):
        return pl.DataFrame(
            [(str(n), {"r": "right", "w": "wrong"}[v]) for n, own in enumerate(verdicts) for v in own],
            ["problem_id", "verdict"],
            orient="row",
        )

    rows = moves(grades("ww", "ww", "rw", "rr"), grades("ww", "rr", "rr", "rw"), 0.75)
    assert [(row["problems"], *row["now"].values(), row["gain"]) for row in rows] == [
        (2, 1, 0, 1, 0.25), (1, 0, 0, 1, 0.125), (1, 0, 1, 0, -0.125),
    ]  # fmt: skip


def test_what_a_run_trained_on_is_never_scored_as_held_out(recipe, finished, tmp_path):
    def scored(*overrides):
        result = evaluate_run(session(finished, heard := Heard()), load_settings(found.settings, overrides), found)
        return set(pl.read_parquet(stage_path(result, "evaluate-final-mixed") / "grades.parquet")["problem_id"]), heard

    result = run(recipe, finished, *GRPO, "data.limit=16", "train.max_steps=2", "name=a")
    found, planned = find_run(Store(finished), "a"), pl.read_parquet(stage_path(result, "plan") / "plan.parquet")
    mixed = f"data.eval={shutil.copy(recipe.with_name('train.jsonl'), tmp_path / 'mixed.jsonl')}"
    # Another seed and another file would have trained on other problems.
    ids, heard = scored(mixed, "data.seed=1", f"data.train={recipe.with_name('test.jsonl')}", "eval.samples=2")
    assert len(ids) == 82 - 16 and not ids & set(planned["problem_id"])
    assert any("trained on 16 of the 82" in message for message in heard.messages)
    assert len(scored(mixed, "data.keep_overlap=true", "eval.samples=2")[0]) == 82


def test_another_holdout_is_scored_without_the_twins_of_trained_problems(recipe, finished, tmp_path):
    def ids(result, stage, name):
        return set(pl.read_parquet(stage_path(result, stage) / f"{name}.parquet")["problem_id"])

    texts = {f"{name * 3} ?{number}": name for name in "abcdefghijklmnopqrst" for number in range(3)}
    (file := tmp_path / "told.jsonl").write_text("\n".join(json.dumps({"problem": own, "answer": 1}) for own in texts))
    own = f"data.train={file}", "data.eval=holdout:0.2", "data.limit=12", "eval.samples=1", "train.max_steps=1"
    trained = ids(run(recipe, finished, *GRPO, *own, "name=a"), "plan", "plan")
    found, stories = find_run(Store(finished), "a"), {problem_id(text): name for text, name in texts.items()}
    result = evaluate_run(session(finished), load_settings(found.settings, ["data.seed=1"]), found)
    unseen = ids(result, "problems-eval-holdout", "problems") - trained
    untold = {own for own in unseen if stories[own] not in map(stories.get, trained)}
    assert ids(result, "evaluate-final-holdout", "grades") == untold < unseen


def test_rows_are_exported_in_the_format_that_the_name_asks_for(recipe, finished, sgpo, tmp_path):
    (file := tmp_path / "rows.jsonl").write_text(
        '{"problem": "=1+1", "answer": -2}\n{"problem": "?1", "answer": "-3/4"}'
    )
    own = [recipe, "--set", f"data.train={file}", "--what", "table", "--to"]
    run(recipe, finished, f"data.train={file}", command="profile")
    sgpo("export", *own, tmp_path / "table.csv")
    assert sorted(pl.read_csv(tmp_path / "table.csv")["problem", "answer"].rows()) == [("'=1+1", "-2"), ("?1", "'-3/4")]
    read_back = load_problems(Source(path=tmp_path / "table.csv"), 0, lambda golds: [True] * len(golds)).problems
    assert sorted(read_back["problem", "answer"].rows()) == [("=1+1", "-2"), ("?1", "-3/4")]
    sgpo("export", *own, tmp_path / "table.jsonl")
    assert sorted(pl.read_ndjson(tmp_path / "table.jsonl")["problem"]) == ["=1+1", "?1"]
    for suffix in (".xlsx", ".ndjson", ".md"):
        assert f"not as {suffix}" in sgpo("export", *own, tmp_path / f"table{suffix}", status=2)
    sgpo("export", recipe, "--what", "table", "--to", tmp_path / "whole.csv")
    assert made(run(recipe, finished, f"plan.table={tmp_path / 'whole.csv'}")) == {"plan", "report"}


def test_an_exported_model_has_the_users_usual_permissions(recipe, finished, sgpo, tmp_path):
    for file in finished.glob("weights/*/*"):
        file.chmod(0o600)
    sgpo("export", recipe, "--to", tmp_path / "model")
    (usual := tmp_path / "usual").mkdir()
    (usual / "file").touch()
    assert {file.stat().st_mode for file in (tmp_path / "model").iterdir()} == {(usual / "file").stat().st_mode}
    assert (tmp_path / "model").stat().st_mode == usual.stat().st_mode


def test_a_password_for_a_stored_run_is_refused_before_prefect_sees_it(recipe, finished, sgpo, monkeypatch):
    monkeypatch.setattr("sgpo.flows.launch.run_flow", None)
    [own] = sgpo("runs")["runs"]
    said = sgpo("evaluate", "--run", own["id"], "--set", "resources.server=http://me:hunter2@127.0.0.1:9", status=2)
    assert "VLLM_API_KEY" in said and "hunter2" not in said
