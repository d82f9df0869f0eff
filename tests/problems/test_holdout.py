import json
import random

import polars as pl
import pytest

from sgpo_core.config.load import load_settings
from sgpo_core.errors import InputError
from sgpo_core.problems import fingerprint, load_problems, messages_for
from sgpo_core.problems.cleaning.holdout import held_out, trained_on
from sgpo_core.problems.sources.builtin import generate


def sides(file, *overrides):
    data = load_settings("svamp", [f"data.train={file}", *overrides]).data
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


@pytest.mark.parametrize("seed", range(3))
def test_a_story_stays_on_one_side(tmp_path, seed):
    train, benchmark = sides(stories(tmp_path / "stories.json", 100), f"data.seed={seed}")
    told = [{json.loads(columns)["plot_id"] for columns in side["columns"]} for side in (train, benchmark)]
    assert len(train) + len(benchmark) == 400 and is_near(len(told[1]), 0.2, 100)
    assert not told[0] & told[1]


@pytest.mark.parametrize("opening", ["You are a careful tutor who helps a child. ", "{} Here is the whole story. "])
def test_a_stock_opening_neither_skews_the_draw_nor_leaks_a_story(tmp_path, opening):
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


def test_dapo_s_holdout_is_a_fair_and_steady_sample(dapo):
    problems = dapo.problems
    held, lengths = held_out(problems, 0.05, 0), problems["problem"].str.len_chars()
    # Problems that open alike are drawn together, which makes the standard errors about 1.7 times as large.
    assert abs(held.mean() - 0.05) < 3 * 1.7 * (0.05 * 0.95 / len(held)) ** 0.5
    assert abs(lengths.filter(held).mean() - lengths.mean()) < 3 * 1.7 * lengths.std() / held.sum() ** 0.5
    assert held_out(problems.gather_every(7).reverse(), 0.05, 0).reverse().equals(held.gather_every(7))
    assert trained_on(problems, held).mean() > 0.8


def test_an_environment_s_rows_are_drawn_one_by_one():
    problems = pl.DataFrame({"problem_id": map(str, range(400)), "problem": "Play."})
    held = held_out(problems, 0.2, 0, by_text=False)
    assert is_near(held.sum(), 0.2, 400) and trained_on(problems, held, by_text=False).equals(~held)


def test_a_holdout_is_never_empty(tmp_path):
    with pytest.raises(InputError, match="leaves one side empty"):
        sides(stories(tmp_path / "stories.json", 1))


def test_the_seed_and_the_side_are_in_the_fingerprint(tmp_path):
    data = load_settings("svamp", [f"data.train={stories(tmp_path / 'stories.json')}"]).data
    prints = [
        fingerprint(source, seed) for source in (data.train_sources()[0], *data.eval_sources()) for seed in (0, 1)
    ]
    assert len(set(map(json.dumps, prints))) == 4


def test_a_benchmark_of_ones_own_leaves_all_problems_to_training(tmp_path):
    train, benchmark = sides(stories(tmp_path / "stories.json"), "data.eval=builtin:arithmetic-test")
    assert (len(train), len(benchmark)) == (120, 256)


def test_problems_that_are_all_twins_cannot_be_split():
    with pytest.raises(InputError, match="so alike that only 0 of 512"):
        sides("builtin:arithmetic")


@pytest.mark.parametrize("name", ["holdout:20", "holdout:0", "holdout:", '["holdout:0.1", "holdout:0.2"]'])
def test_a_bad_share(name):
    with pytest.raises(InputError, match="holdout:"):
        load_settings("svamp", [f"data.eval={name}"])


@pytest.mark.parametrize("seed", range(3))
def test_svamps_retold_stories_do_not_leak(seed, public_sets):
    train, benchmark = sides(public_sets / "svamp.json", f"data.seed={seed}")
    assert len(train) >= load_settings("svamp", []).data.limit and 100 < len(benchmark) < 300
    for word in ("Buckingham", "typhoon", "push-ups", "junk mail", "Paco", "balloons", "grasshopper", "bird families"):
        assert not (train["problem"].str.contains(word).any() and benchmark["problem"].str.contains(word).any())


def test_examples_are_earlier_turns_under_the_same_template():
    example = 'prompt.examples=[{problem = "1+1", answer = 2}, {problem = "2+2", answer = "4"}]'
    prompt = load_settings(None, [example, "prompt.template=Q: {problem}"]).prompt
    chat = messages_for("3+3", json.dumps([{"role": "system", "content": "Be brief."}]), prompt)
    assert [message["content"] for message in chat] == ["Be brief.", "Q: 1+1", "2", "Q: 2+2", "4", "Q: 3+3"]


def test_the_extremes_benchmark_shares_no_numbers_with_training():
    def numbers(row):
        return frozenset(int(word.strip(",?")) for word in row["problem"].split() if word[0].isdigit())

    train, test = (generate(f"builtin:extremes{part}", 0) for part in ("", "-test"))
    assert len({numbers(row) for row in train + test}) == 768
    for row in train + test:
        assert int(row["answer"]) == (min if "smallest" in row["problem"] else max)(numbers(row))
