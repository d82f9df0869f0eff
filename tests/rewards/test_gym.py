"""reasoning-gym's tasks as a source, and their scorers."""

import json

import pytest

from sgpo_core.config.load import load_settings
from sgpo_core.errors import InputError
from sgpo_core.problems import Needs, load_problems
from sgpo_core.rewards.grade import Attempt, Origin
from sgpo_core.rewards.grader import Grader
from sgpo_core.rewards.verifier import Verifier
from support.runs import all_steps, run

EVALUATING = [
    "countdown", "puzzle24", "simple_integration", "intermediate_integration", "polynomial_multiplication", "n_queens",
    "binary_matrix", "spiral_matrix", "string_insertion", "number_sorting", "bitwise_arithmetic",
]  # fmt: skip


def problems_of(source):
    return load_problems(
        source, 0, lambda golds: [True] * len(golds), None, Needs(gold=False, whole_rows=True)
    ).problems


@pytest.fixture(scope="module")
def grader():
    with Grader(
        Verifier.find(load_settings(None, ["reward.verifier=gym", "reward.timeout_seconds=60"]).reward), 1
    ) as own:
        yield own


@pytest.mark.parametrize("task", [*EVALUATING, "basic_arithmetic", "word_sorting"])
def test_the_gold_is_right_and_neither_a_text_around_it_nor_code_is(grader, task, tmp_path):
    [source] = load_settings(None, [f"data.train=gym:{task}", "data.gym.size=3"]).data.train_sources()
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    for record in problems_of(source)["record"]:
        gold = json.loads(record)["gold"]
        answers = [gold, f"it is 12345 or {gold} or else", code, f"sin({code!r})", f"[{code}]"]
        grades = grader.grade(Attempt(f"<answer>{text}</answer>", "", origin=Origin(record=record)) for text in answers)
        assert [grade.reward for grade in grades] == [1, 0, 0, 0, 0]
    assert not list(tmp_path.iterdir())


def test_a_benchmark_has_other_problems_and_bad_options_are_named():
    data = load_settings(None, ["data.train=gym:word_sorting", "data.eval=gym:word_sorting"]).data
    train, test = (set(problems_of(source)["problem"]) for source in (*data.train_sources(), *data.eval_sources()))
    assert (len(train), len(test), train & test) == (1000, 200, set())
    for override, cause in {"data.train=gym:count_down": "mean countdown", "data.gym.colour=1": "'colour'"}.items():
        with pytest.raises(InputError, match=cause):
            problems_of(load_settings(None, ["data.train=gym:countdown", override]).data.train_sources()[0])


def test_a_run_on_a_generated_task(recipe, tiny, tmp_path):
    options = "size = 16, min_terms = 2, max_terms = 2, max_digits = 1"
    source = f'[{{path = "gym:chain_sum", gym = {{{options}}}}}]'
    overrides = [f"data.train={source}", f"data.eval={source}", "plan.strategy=grpo", "reward.grade_cut_off=true"]
    overrides += [f"model={tiny()}", "sampling.max_tokens=1", "plan.group_size=32"]
    assert all_steps(run(recipe, tmp_path, *overrides, "data.keep_overlap=true"))["accuracy"].max() > 0
