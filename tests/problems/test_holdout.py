import json
import random

import polars as pl
import pytest

from sgpo_core.config.load import load_settings
from sgpo_core.config.settings import Settings
from sgpo_core.errors import InputError
from sgpo_core.problems import fingerprint, load_problems, messages_for
from sgpo_core.problems.cleaning.holdout import held_out, trained_on
from sgpo_core.problems.sources.builtin import generate


def sides(file, *overrides):
    data = load_settings("svamp", [f"data.train={file}", "data.eval=holdout:0.2", *overrides]).data
    sources = data.train_sources()[0], *data.eval_sources()
    return [load_problems(source, data.seed, lambda golds: [True] * len(golds)).problems for source in sources]


def is_near(count, share, total):
    """Within three standard errors."""
    return abs(count - share * total) < 3 * (total * share * (1 - share)) ** 0.5


def stories(path, count=30, opening=""):
    """Each story is told four times, with other numbers and another question."""
    rng, rows = random.Random(0), []
    for story in range(count):
        name, thing, place, verb = ("".join(rng.choices("abcdefgh", k=7)) for _ in range(4))
        for question in ("How many are left?", "How many in all?", "How many more?", "What did they have at first?"):
            text = f"{name} has {rng.randrange(99)} {thing} at the {place}, and {verb} {rng.randrange(99)}. {question}"
            rows.append({"question": opening.format(question) + text, "answer": "1", "plot_id": story})
    path.write_text(json.dumps(rows))
    return path


@pytest.mark.parametrize("opening", ["", "You are a careful tutor who helps a child. ", "{} Here is the whole story. "])
def test_no_opening_skews_the_draw_and_no_story_is_on_both_sides(tmp_path, opening):
    train, benchmark = sides(stories(tmp_path / "stories.json", 100, opening))
    told = [{json.loads(columns)["plot_id"] for columns in side["columns"]} for side in (train, benchmark)]
    assert is_near(len(benchmark), 0.2, 400)
    assert told[0] == set(range(100)) - told[1]


@pytest.mark.parametrize("opening", ["", "You are a careful tutor who helps a child. "])
def test_more_rows_or_a_larger_share_only_add_to_a_holdout(tmp_path, opening):
    few = sides(stories(tmp_path / "few.json", 20, opening))
    more = sides(file := stories(tmp_path / "more.json", 100, opening))
    assert all(set(old["problem_id"]) <= set(new["problem_id"]) for old, new in zip(few, more, strict=True))
    assert set(sides(file, "data.eval=holdout:0.1")[1]["problem_id"]) < set(more[1]["problem_id"])


def test_every_subject_of_an_exam_has_its_share(tmp_path):
    rng, subjects = random.Random(0), ["Anatomy", "Biology", "Chemistry", "Law", *"ABCDEFGH"]
    texts = [
        f"{subject} exam question, answer briefly: {''.join(rng.choices('abcdefgh ', k=80))}?"
        for subject in subjects
        for _ in range(100)
    ]
    (file := tmp_path / "exam.json").write_text(json.dumps([{"problem": text, "answer": 1} for text in texts]))
    held = sides(file)[1]["problem"]
    assert all(is_near(held.str.starts_with(f"{subject} ").sum(), 0.2, 100) for subject in subjects)


def test_dapo_s_holdout_is_a_fair_and_steady_sample(dapo):
    problems = dapo.problems
    held, lengths = held_out(problems, 0.05, 0), problems["problem"].str.len_chars()
    assert abs(held.mean() - 0.05) < 3 * (0.05 * 0.95 / len(held)) ** 0.5
    assert abs(lengths.filter(held).mean() - lengths.mean()) < 3 * lengths.std() / held.sum() ** 0.5
    assert held_out(problems.gather_every(7).reverse(), 0.05, 0).reverse().equals(held.gather_every(7))
    assert trained_on(problems, held).mean() > 0.8


def test_an_environment_s_rows_are_drawn_one_by_one():
    problems = pl.DataFrame({"problem_id": map(str, range(400)), "problem": "Play."})
    held = held_out(problems, 0.2, 0)
    assert is_near(held.sum(), 0.2, 400) and trained_on(problems, held, by_text=False).equals(~held)


def test_a_holdout_is_never_empty(tmp_path):
    with pytest.raises(InputError, match="leaves one side empty"):
        sides(stories(tmp_path / "stories.json", 1), "data.eval=holdout:0.001")


def test_the_seed_and_the_side_are_in_the_fingerprint(tmp_path):
    data = load_settings("svamp", [f"data.train={stories(tmp_path / 'stories.json')}"]).data
    prints = [
        fingerprint(source, seed) for source in (data.train_sources()[0], *data.eval_sources()) for seed in (0, 1)
    ]
    assert len(set(map(json.dumps, prints))) == 4


def test_a_benchmark_of_ones_own_leaves_all_problems_to_training(tmp_path):
    train, benchmark = sides(stories(tmp_path / "stories.json"), "data.eval=builtin:arithmetic-test")
    assert (len(train), len(benchmark)) == (120, 256)


@pytest.mark.parametrize("count", [40, 400])
def test_distinct_sums_test_each_other(tmp_path, count):
    rows = [{"problem": f"What is {n // 20} + {n % 20}?", "answer": n // 20 + n % 20} for n in range(count)]
    (file := tmp_path / "sums.json").write_text(json.dumps(rows))
    train, benchmark = sides(file, "data.eval=holdout:0.1")
    assert len(train) + len(benchmark) == count and is_near(len(benchmark), 0.1, count)


def test_a_share_that_leaves_few_stories_to_train_on_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"so alike .* Hold out a smaller share"):
        sides(stories(tmp_path / "stories.json", 100), "data.eval=holdout:0.7")


@pytest.mark.parametrize("name", ["holdout:20", "holdout:0", "holdout:", '["holdout:0.1", "holdout:0.2"]'])
def test_a_bad_share(name):
    with pytest.raises(InputError, match="holdout:"):
        load_settings("svamp", [f"data.eval={name}"])


@pytest.mark.parametrize("seed", range(3))
def test_svamps_retold_stories_do_not_leak(seed, public_sets):
    recipe = load_settings("svamp", []).data
    train, benchmark = sides(public_sets / "svamp.json", f"data.seed={seed}", f"data.eval={recipe.eval[0]}")
    assert len(train) >= recipe.limit and is_near(len(benchmark), 0.07, 1000)
    for word in ("Buckingham", "typhoon", "push-ups", "junk mail", "Paco", "balloons", "grasshopper", "bird families"):
        assert not (train["problem"].str.contains(word).any() and benchmark["problem"].str.contains(word).any())


def test_examples_are_earlier_turns_under_the_same_template():
    example = 'prompt.examples=[{problem = "1+1", answer = 2}, {problem = "2+2", answer = "4"}]'
    prompt = load_settings(Settings(), [example, "prompt.template=Q: {problem}"]).prompt
    chat = messages_for("3+3", json.dumps([{"role": "system", "content": "Be brief."}]), prompt)
    assert [message["content"] for message in chat] == ["Be brief.", "Q: 1+1", "2", "Q: 2+2", "4", "Q: 3+3"]


def test_the_extremes_benchmark_shares_no_numbers_with_training():
    def numbers(row):
        return frozenset(int(word.strip(",?")) for word in row["problem"].split() if word[0].isdigit())

    train, test = (generate(f"builtin:extremes{part}", 0) for part in ("", "-test"))
    assert len({numbers(row) for row in train + test}) == 768
    for row in train + test:
        assert int(row["answer"]) == (min if "smallest" in row["problem"] else max)(numbers(row))
