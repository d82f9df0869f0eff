"""Graded rewards, added functions and several sources, through the whole pipeline."""

import json
from pathlib import Path

import polars as pl
import pytest

from sgpo.flows.cli import main
from sgpo_core.commands.doctor import examine
from sgpo_core.config.load import load_settings
from sgpo_core.errors import InputError
from sgpo_core.rl.trajectory import Problem, Trajectory, group_of
from support.runs import (
    STEADY_GAIN,
    Heard,
    all_steps,
    final_weights,
    made,
    run,
    scores,
    session,
    stage_path,
)
from support.tiny import save_problems

FUNCTIONS = """
def closeness(completion, gold):
    return 0.9 - abs(int(completion) - int(gold)) / 10 if len(completion) == 1 and completion.isdigit() else 0

def exact(completions, answer, **kwargs):
    return [float(text == str(gold)) for text, gold in zip(completions, answer)]

def by_position(text, gold):
    return text == gold

def signed(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": 1 if solution_str == ground_truth else -1}

def seven(completions, **kwargs):
    return [text == "7" for text in completions]

def last_digit(*, completion, question):
    return completion == question[-1]

def odd_only(*, completion, gold):
    return completion == gold if int(gold) % 2 else None

def even_only(*, completion, gold):
    return None if int(gold) % 2 else completion == gold

def half(completion):
    return 0.5

def never(completion):
    return False

def nan(completion):
    return float("nan")

def wants_text(*, completion, ground_truth):
    return isinstance(ground_truth, str)

def flaky(completions, question, trainer_state, **kwargs):
    return [1 / (trainer_state.global_step != 1 or index) for index, _ in enumerate(completions)]
"""
GRPO = ("plan.strategy=grpo", "train.max_steps=3")


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    return lambda name: f"{tmp_path / 'mine.py'}:{name}"


def table_of(result):
    return pl.read_parquet(stage_path(result, "profile-table") / "difficulty.parquet")


def options(store, *overrides):
    return [f"--store={store}", *(f"--set={override}" for override in overrides)]


def added(*functions):
    return f"reward.functions=[{', '.join(functions)}]"


def test_a_binary_reward_gives_the_same_run_in_every_form(recipe, finished, mine):
    first, second = (run(recipe, finished, f"reward.verifier={mine(name)}") for name in ("by_position", "exact"))
    assert "profile-samples" not in made(second) and "profile-table" in made(second)
    assert final_weights(first) == final_weights(second) and first["scores"] == second["scores"]
    assert table_of(first).equals(table_of(second)) and "partial_credit" not in table_of(second).columns
    signed = run(recipe, finished, f"reward.verifier={mine('signed')}", events=(heard := Heard()))
    assert table_of(signed).equals(table_of(first)) and any("outside reward.score_range" in m for m in heard.messages)
    steps = all_steps(signed)
    # A cut-off answer earns no more than a wrong one.
    assert steps["reward"].to_list() == pytest.approx((2 * steps["accuracy"] - 1).to_list())


@pytest.mark.parametrize("strategy", ["sgpo", "dapo", "frugal", "online", "knapsack", "greso"])
def test_every_strategy_learns_from_partial_credit_alone(recipe, finished, mine, strategy):
    overrides = [
        f"reward.verifier={mine('closeness')}",
        f"plan.strategy={strategy}",
        "plan.epochs=3",
        "plan.threshold=0.89",
    ]
    # The objective that the docs advise for graded rewards, unless the strategy has its own.
    result = run(recipe, finished, *overrides, *([] if strategy == "frugal" else ["train.objective=dr_grpo"]))
    assert scores(result)["final"] > scores(result)["base"] + 0.03
    assert {score["pass_at"]["16"] for score in result["scores"]} == {0}


def test_the_table_the_buckets_and_the_score_follow_the_mean_credit(recipe, finished, mine):
    result = run(recipe, finished, f"reward.verifier={mine('closeness')}", "train.max_steps=1")
    table = table_of(result)
    assert table["successes"].sum() == 0
    assert table["pass_rate"].to_list() == pytest.approx((table["partial_credit"] / 8).to_list())
    assert 0 < result["plan"]["trivial"] == (table["pass_rate"] > 0.75 + 1e-9).sum()
    assert result["plan"]["unsolved"] == 0
    grades = pl.read_parquet(stage_path(result, "evaluate-base-test") / "grades.parquet")
    assert scores(result)["base"] == pytest.approx(grades["partial_credit"].mean())


def test_an_added_function_is_weighted_logged_and_learned_from(recipe, finished, mine):
    functions = added(
        f'{{function="{mine("seven")}", weight=3}}', f'{{function="{mine("odd_only")}", weight=0, name="odd"}}'
    )
    result = run(recipe, finished, *STEADY_GAIN, functions)
    steps = all_steps(result)
    assert steps["reward"].to_list() == pytest.approx((steps["accuracy"] + 3 * steps["reward/seven"]).to_list())
    assert "evaluate-base-test" not in made(result)
    sevens, odd = result["rewards"]
    assert sevens["last"] > sevens["first"] + 0.1 and odd["name"] == "reward/odd"
    assert "reward/seven" in Path(result["report"]).read_text()
    assert not made(run(recipe, finished, *STEADY_GAIN, functions))


def test_none_leaves_a_problem_to_the_other_functions(recipe, finished, mine):
    verifier = f"reward.verifier={mine('odd_only')}"
    profiled = run(recipe, finished, verifier, command="profile")
    assert len(table_of(profiled)) == 41
    shared = run(recipe, finished, *GRPO, verifier, added(f'"{mine("even_only")}"'), command="run")
    whole = run(recipe, finished, *GRPO, f"reward.verifier={mine('exact')}", command="run")
    assert final_weights(shared) == final_weights(whole)


def test_a_rollout_on_which_an_added_function_fails_is_left_out(recipe, finished, mine):
    overrides = [*GRPO, added(f'"{mine("flaky")}"')]
    with pytest.raises(Exception, match=r"Grading failed.*flaky failed on .*train\.jsonl, row \d+.*ZeroDivisionError"):
        run(recipe, finished, *overrides)
    steps = all_steps(run(recipe, finished, *overrides, "reward.max_failure_share=1"))
    assert steps["grading_failures"].to_list() == [0, 64, 0]
    assert steps["grad_norm"].is_null().to_list() == [False, True, False]


@pytest.mark.parametrize("setting", ["reward.verifier={}", 'reward.functions=["{}"]'])
def test_a_bad_function_is_found_before_anything_is_sampled(recipe, tmp_path, mine, setting):
    with pytest.raises(InputError, match=r"mine\.py:nan failed on .*train\.jsonl, row \d+, '\?\d+': it returned nan"):
        run(recipe, tmp_path / "store", setting.format(mine("nan")))
    assert "profile-samples" in made(run(recipe, tmp_path / "store", command="profile"))


@pytest.mark.parametrize(
    ("verifier", "more", "cause"),
    [("never", "train.entropy=0.1", "every answer was wrong"), ("never", "train.objective=pos_neg", "was wrong"),
     ("half", "reward.grade_cut_off=true", "the same reward"),
     ("exact", "sampling.max_tokens=1", "were cut off")],
)  # fmt: skip
def test_a_run_without_any_signal_says_so_and_why(recipe, finished, mine, verifier, more, cause):
    heard = Heard()
    result = run(recipe, finished, "plan.strategy=grpo", f"reward.verifier={mine(verifier)}", more, events=heard)
    assert cause in result["no_signal"] and result["no_signal"] in heard.messages
    assert any("first 10 steps" in message for message in heard.messages)
    assert "has learned nothing" in Path(result["report"]).read_text()
    assert "no_signal" not in run(recipe, finished)


@pytest.mark.parametrize("name", ["questions.jsonl", "questions.csv", "questions.parquet"])
def test_a_task_needs_no_gold(recipe, finished, mine, tmp_path, name):
    rows = pl.read_ndjson(recipe.with_name("train.jsonl")).select("problem")
    getattr(rows, f"write_{name.split('.')[1].replace('jsonl', 'ndjson')}")(tmp_path / name)
    overrides = [f"reward.verifier={mine('last_digit')}", f"data.train={tmp_path / name}"]
    with_gold = run(recipe, finished, f"reward.verifier={mine('exact')}", command="profile")
    assert table_of(run(recipe, finished, *overrides, command="profile")).equals(table_of(with_gold))


def test_the_gold_as_the_file_holds_it_is_in_the_key(recipe, finished, mine, tmp_path):
    rates = []
    for gold in ("7", 7):
        (tmp_path / "one.jsonl").write_text(json.dumps({"problem": "?417", "answer": gold}))
        overrides = [
            f"reward.verifier={mine('wants_text')}",
            f"data.train={tmp_path / 'one.jsonl'}",
            "reward.grade_cut_off=true",
        ]
        rates.append(table_of(run(recipe, finished, *overrides, command="profile"))["pass_rate"].item())
    assert rates == [1, 0]


@pytest.fixture
def sources(tmp_path, mine):
    """The second asks for a 7 whatever the gold, has its own prompt, and shares ten problems with the first."""
    first, second = (
        save_problems(tmp_path / "a.jsonl", range(100, 140)),
        save_problems(tmp_path / "b.jsonl", range(130, 150)),
    )
    own = f'reward.verifier = "{mine("seven")}", prompt.template = " {{problem}}"'
    return lambda a=1, b=1: f'data.train=[{{path="{first}", weight={a}}}, {{path="{second}", weight={b}, {own}}}]'


@pytest.mark.parametrize("strategy", ["grpo", "online", "frugal"])
def test_each_source_has_its_own_verifier_prompt_weight_and_scores(recipe, finished, tmp_path, sources, mine, strategy):
    overrides = [sources(0.5, 2.5), "data.keep_overlap=true", f"plan.strategy={strategy}", "plan.epochs=2"]
    overrides.append(added(f'{{function="{mine("half")}", sources=["b"]}}'))
    result = run(recipe, finished, *overrides)
    steps = all_steps(result)
    assert {row["name"] for row in result["rewards"]} == {"reward/half", "accuracy/a", "accuracy/b"}
    assert steps["reward/half"].is_null().equals(steps["accuracy/b"].is_null(), check_names=False)
    assert not main(
        ["export", f"{recipe}", "--what=plan", f"--to={tmp_path}/plan.parquet", *options(finished, *overrides)]
    )
    plan = pl.read_parquet(tmp_path / "plan.parquet")
    assert sorted(plan.group_by("epoch", "data_source").len().rows()) == [
        (1, "a", 20),
        (1, "b", 50),
        (2, "a", 20),
        (2, "b", 50),
    ]
    assert plan.filter(data_source="a")["problem_id"].n_unique() > 20
    assert {(row["data_source"], row["prompt"][0]["content"][0]) for row in plan.to_dicts()} == {("a", "?"), ("b", " ")}


def test_sources_are_profiled_and_distilled_by_their_own_verifiers(recipe, finished, sources):
    result = run(recipe, finished, sources(), "data.keep_overlap=true")
    assert [(row["source"], row["problems"]) for row in result["sources"]] == [("a", 40), ("b", 20)]
    assert made(run(recipe, finished, sources(b=2), "data.keep_overlap=true", command="plan")) == {"plan"}
    overrides = [sources(), "data.keep_overlap=true", "distill.teacher=base", "distill.samples=32"]
    distilled = run(recipe, finished, *overrides, command="distill")
    pairs = pl.read_parquet(stage_path(distilled, "problems-pairs-student") / "pairs.parquet")
    assert set(pairs.filter(source="b").select("answer", pl.col("prompt").str.head(1)).rows()) == {("7", " ")}


def test_benchmarks_that_share_problems_keep_their_own_verifiers(recipe, tmp_path, mine):
    test = recipe.with_name("test.jsonl")
    both = f'data.eval=["{test}", {{path="{test}", name="none", reward.verifier="{mine("never")}"}}]'
    found = {row["benchmark"]: row["avg"] for row in run(recipe, tmp_path / "store", both, *GRPO)["scores"]}
    assert found["none"] == 0 < found["test"]


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ('data.train=[{path="a", prompt.templat="x"}]', "a: prompt.templat: a source has no such setting"),
        ('data.train=[{path="a", reward.verifier="judge"}]', "needs reward.judge.url"),
        ('data.train=[{path="a", weight=0}]', r"^Bad setting data\.train\.0\.weight = 0: [^\n]*$"),
        (
            'data.train=[{path="a", verifier="choice"}]',
            r"^Unknown setting data\.train\.0\.verifier\. Did you mean reward\.ver",
        ),
        ('reward.functions=["a.py:f", "b.py:f"]', "are called 'f'"),
        ('reward.functions=["judge"]', "needs reward.judge.url"),
        ("reward.score_range=[1, 0]", "lower score first"),
        ("prompt.columns=nums", "does not contain {nums}"),
        ("prompt.template_args.tokenize=true", "cannot hold tokenize"),
    ],
)
def test_bad_settings_are_named(override, cause):
    with pytest.raises(InputError, match=cause):
        load_settings(None, [override])


def test_the_smoke_test_takes_added_functions(recipe, tmp_path, mine):
    *_, smoke = examine(session(tmp_path / "store"), load_settings(str(recipe), [added(f'"{mine("half")}"')]), True)
    assert smoke["ok"], smoke


def test_patience_follows_a_benchmarks_own_verifier(recipe, finished, mine):
    for name, score in {"never": 0, "half": 0.5}.items():
        own = f'reward = {{verifier="{mine(name)}", grade_cut_off=true}}'
        benchmark = f'data.eval=[{{path="{recipe.with_name("test.jsonl")}", {own}}}]'
        result = run(recipe, finished, benchmark, "eval.every=1", "eval.patience=1")
        assert len(all_steps(result)) == 2 and [point["avg"] for point in result["curve"]] == [score, score]


def test_rewards_that_differ_only_by_rounding_are_equal():
    terms = ({"verifier": 0.1, "reward/a": 0.2}, {"verifier": 0.3, "reward/a": 0.0})
    group = group_of([Trajectory(Problem("p", [1]), rewards=own, scores={"a": 1.0}) for own in terms])
    assert group.rewards == [0.3, 0.3] and not group.mixed
