"""Duplicates, dropped rows, filters, subsets and the built-in problems."""

import operator

import polars as pl
import pytest
from pydantic import ValidationError

from sgpo_core.config.data import DataSettings, Source
from sgpo_core.config.prompt import PromptSettings
from sgpo_core.errors import InputError
from sgpo_core.problems import find_overlap, load_problems, take


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_every_row_is_accounted_for(suffix, save):
    rows = [("a b", "25"), ("a b", "25"), (" a  b", "025"), ("c", "1"), ("c", "2"), ("d", " "), ("", "3"), ("e", "?!")]
    file = save([{"id": 1, "problem": problem, "answer": answer} for problem, answer in [*rows, ("f", "0")]])
    if suffix == "parquet":
        pl.read_ndjson(file).write_parquet(file := file.with_suffix(".parquet"))
    found = load_problems(Source(path=file), 0, lambda golds: [gold != "?!" for gold in golds])
    assert found.problems.select("row", "problem", "answer").rows() == [(1, "a b", "25"), (9, "f", "0")]
    assert found.dropped.select("row", "reason").rows() == [
        (4, "conflicting golds"),
        (5, "conflicting golds"),
        (6, "empty gold"),
        (7, "empty problem"),
        (8, "gold does not accept itself"),
    ]
    assert (found.read, found.duplicates, found.filtered) == (9, 2, 0)


def test_an_id_depends_on_the_text_alone(save, load):
    one = load(save([{"problem": "abc", "answer": 1}])).problems["problem_id"][0]
    other = load(save("id,question,target\n7,abc,2\n", "other.csv")).problems["problem_id"][0]
    assert one == other == "ba7816bf8f01cfea"


def test_filters(save, load, pairs):
    rows = [("a", "L1", "Biology"), ("b", "L3", "Physics"), ("c 中", "L3", "Biology"), ("a", "L3", "Biology")]
    file = save([{"question": q, "answer": 1, "details": {"level": level}, "domain": d} for q, level, d in rows])
    data = DataSettings(train=file, where={"details": {"level": "L3"}, "domain": ["biology"]}, exclude=r"\p{Han}")
    found = load(data.train_sources()[0])
    assert (found.problems["row"].to_list(), found.filtered) == ([4], 3)
    assert pairs(file, include="^[bc]", strip=[" 中$"]) == [("b", "1"), ("c", "1")]
    with pytest.raises(InputError, match=r"'details\.level' holds values such as 'L1', 'L3'"):
        load(file, where={"details.level": 3})
    with pytest.raises(InputError, match="no column 'subject'"):
        load(file, where={"subject": "x"})
    with pytest.raises(InputError, match="not a valid regular expression"):
        load(file, include="(")


def test_a_range_keeps_the_numbers_after_its_prefix(save, pairs):
    names = ["T/9", "T/10", "t/100", "T/101", "U/50", "50", "T/10..100"]
    file = save([{"question": f"q{name}", "answer": 1, "id": name} for name in names])
    assert [text[1:] for text, _ in pairs(file, where={"id": "T/10..100"})] == ["T/10", "t/100", "T/10..100"]
    assert pairs(file, where={"id": "1..50"}) == [("q50", "1")]


def test_the_paper_s_training_set(dapo, public_sets, load):
    found = dapo
    assert (found.read, found.problems.height, found.reasons) == (17_917, 13_997, {"conflicting golds": 22})
    assert not found.problems["problem"].str.contains("Answer:|Solve the following math").any()
    math500 = load(public_sets / "math500.jsonl").problems["problem"].to_list()
    # MATH-500 has this problem with other spacing, and the arrangements only of another word.
    alike = found.problems.filter(pl.col("problem").str.contains_any(["3m + 4n = 100", "letters of the word"]))
    leaked = alike.filter(pl.col("problem_id").is_in(find_overlap(alike, math500)))
    assert alike.height > 3
    assert leaked["problem"].str.contains("3m + 4n = 100", literal=True).to_list() == [True]


def test_a_larger_limit_only_adds_problems():
    problems = pl.DataFrame({"problem_id": [str(index) for index in range(50)]})
    few, more = (take(problems, limit, 0)["problem_id"].to_list() for limit in (3, 20))
    assert few == ["15", "44", "46"]
    assert set(few) < set(more)
    assert set(take(problems.reverse(), 3, 0)["problem_id"]) == set(few) != set(take(problems, 3, 1)["problem_id"])
    assert take(problems, None, 0).equals(problems)


def test_built_in_arithmetic(pairs):
    train, test = dict(pairs("builtin:arithmetic")), dict(pairs("builtin:arithmetic-test"))
    assert (len(train), len(test), len(train | test)) == (512, 256, 768)
    assert next(iter(train)) == "What is 49 * 44?"
    for problems in (train, test):
        terms = [problem[len("What is ") : -1].split() for problem in problems]
        apply = {"+": operator.add, "-": operator.sub, "*": operator.mul}
        assert [str(apply[sign](int(a), int(b))) for a, sign, b in terms] == list(problems.values())
        # Three standard errors. A quarter of the draws have two small operands, and some of those repeat.
        margin = 3 * (0.25 / len(terms)) ** 0.5
        assert sum(sign == "*" for _, sign, _ in terms) / len(terms) == pytest.approx(1 / 3, abs=margin)
        assert sum(len(a + b) == 2 for a, _, b in terms) / len(terms) == pytest.approx(0.2, abs=margin)
    reseeded = load_problems(Source(path="builtin:arithmetic-test"), 1, lambda golds: [True] * len(golds))
    assert set(reseeded.problems["problem"]) != set(test)
    with pytest.raises(InputError, match="builtin:arithmetic-test"):
        pairs("builtin:algebra")


def test_settings():
    data = DataSettings(train="a.csv", strip="x", eval=["b.csv", {"path": "c/d", "split": "dev"}])
    assert DataSettings.model_validate_json(data.model_dump_json()) == data
    assert data.train_sources()[0].strip == ("x",)
    assert [(each.path, each.split, each.strip) for each in data.eval_sources()] == [
        ("b.csv", None, False),
        ("c/d", "dev", False),
    ]
    assert DataSettings(eval="b.csv").eval == ("b.csv",)
    for template, message in [("Solve it.", "must contain"), ("{problem} \boxed{}", "backspace")]:
        with pytest.raises(ValidationError, match=message):
            PromptSettings(template=template)
