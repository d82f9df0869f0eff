"""Users' reward functions in each form that they are written in, with real processes."""

import json
from contextlib import contextmanager
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sgpo_core.config.reward import VerifierSettings
from sgpo_core.errors import InputError
from sgpo_core.rewards.chat_text import ChatText
from sgpo_core.rewards.grade import Attempt, Failure, Origin
from sgpo_core.rewards.grader import Grader
from sgpo_core.rewards.verifier import Verifier
from sgpo_core.rl.trajectory import EpisodeRecord, Problem

ROW = {"problem": "Q?", "answer": 4, "level": [1, 2], "extra_info": {"index": 9}}
MESSAGES = [{"role": "user", "content": "Q? Be brief."}]
RECORD = json.dumps({"columns": ROW, "gold": 4, "is_chat": False})
ORIGIN = Origin("stage", "sums", "a.jsonl, row 3", "So", RECORD, [*ROW, "hint"], MESSAGES, [5, 6])
RIGHT = Attempt("4", "4", True, '{"level": [1, 2]}', "Q?", ORIGIN, [7, 8])
WRONG = replace(RIGHT, completion="5")


@pytest.fixture
def grader(tmp_path):
    @contextmanager
    def load(source, is_added=False, **settings):
        (tmp_path / "mine.py").write_text(source)
        verifier = Verifier.find(VerifierSettings(verifier=f"{tmp_path / 'mine.py'}:f", **settings), is_added)
        with Grader(verifier, workers=1) as own:
            yield own

    return load


def scores(grader, attempts=(RIGHT, WRONG)):
    return [future.result() for future in grader.scores(attempts)]


@pytest.mark.parametrize(
    "parameters",
    [
        "text, expected",
        "completions, answer",
        "solution_str, ground_truth",
        "solution_str, answer, **kwargs",
        "a, b, /",
    ],
)
def test_a_verifier_of_two_parameters_gets_the_completion_and_the_gold(grader, parameters):
    first, second = parameters.split(", ")[:2]
    with grader(f"def f({parameters}): return ({first}, {second}) == ('5', '4')") as own:
        assert [grade.verdict for grade in own.grade([RIGHT, WRONG])] == ["wrong", "right"]


def test_a_third_parameter_gets_the_other_columns(grader):
    with grader("def f(c, g, row={}): return row == dict(level=[1, 2])") as own:
        assert scores(own) == [1, 1]


@pytest.mark.parametrize("parameters", ["gold, completion", "prompt, completion", "c, g, question"])
def test_a_name_that_contradicts_its_position_is_refused(grader, parameters):
    with grader(f"def f({parameters}): return 0") as own, pytest.raises(InputError, match="begin the parameters with"):
        own.verify_setup()


def test_an_exception_is_an_error_and_the_function_is_not_called_again(grader, tmp_path):
    source = f"""
import re
def f(completions, **kwargs):
    print(completions, file=open({str(tmp_path / "calls")!r}, "a"))
    return [float(re.search(r"\\d", c).group() == "4") if isinstance(c, str) else 0.0 for c in completions]
"""
    attempts = [replace(RIGHT, completion=text) for text in ("Answer: 4", "Answer: 4", "Answer: four")]
    with grader(source) as own:
        assert [grade.verdict for grade in own.grade(attempts)] == ["right", "right", "error"]
        assert all("AttributeError" in failure.message for failure in scores(own, attempts))
    assert len((tmp_path / "calls").read_text().splitlines()) == 4


def test_an_episode_is_passed_as_trl_and_verl_pass_it(grader):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
    results = [{"role": "tool", "name": "add", "content": text} for text in "24"]
    chat = ({"role": "assistant", "tool_calls": [call, call]}, *results, {"role": "assistant", "content": "4"})
    record = EpisodeRecord.load(EpisodeRecord("<call>4<eos>", 2, 2, [], None, chat, "<call>4").dump())
    attempts = [Problem("p", [5], "Q?", "4", origin=ORIGIN).attempt("4", True, [7], record), RIGHT]
    with grader(
        f"def f(prompts, completions, **kw): return [(prompts, completions) == {[MESSAGES], [[*chat]]}]"
    ) as own:
        assert [grade.score for grade in own.grade(attempts)] == [1, 0]
    source = "def f(solution_str, ground_truth, extra_info): return len(solution_str) + extra_info['num_turns'] / 10"
    with grader(source) as own:
        assert scores(own, attempts) == [7.4, 1.2]


def test_a_controllers_drafts_are_not_taken_for_its_answer():
    drafts = tuple({"role": "assistant", "content": text} for text in "545")
    dialogue = EpisodeRecord("545", 3, 0, [], None, drafts).dialogue("4")
    assert (dialogue.messages, dialogue.text) == ([drafts[1]], "4")


def test_the_trainers_state_has_the_steps_taken_and_planned(grader):
    source = "def f(completions, trainer_state, **kw): return [trainer_state.global_step / trainer_state.max_steps]"
    with grader(source, is_added=True) as own:
        assert scores(own, [RIGHT]) + scores(own, [replace(RIGHT, steps_taken=2, steps_planned=8)]) == [0, 0.25]


@given(st.text(max_size=4), st.integers(-5, 5))
def test_a_text_that_reads_as_a_chat_is_still_that_text(text, place):
    own = ChatText.of(text, [{"role": "assistant", "content": text}])
    assert (own, own[place:], list(own), json.dumps(own)) == (text, text[place:], list(text), json.dumps(text))
    assert own[0]["content"] == own[-1].get("content") == text
    assert not -len(text) <= place < len(text) or own[place] == text[place]


@pytest.mark.parametrize(
    "source",
    [
        "def f(completions, answer, **kwargs): return [c == str(a) for c, a in zip(completions, answer)]",
        "def f(prompts, completions, **kw): return [c[0]['content'] == '4' and p[0]['role'] == 'user' "
        "for p, c in zip(prompts, completions)]",
        "async def f(completions, **kwargs): return [c == str(a) for c, a in zip(completions, kwargs['answer'])]",
        "import numpy\ndef f(completions, **kwargs): return numpy.array(completions) == '4'",
        "class F:\n async def __call__(self, completions, **_): return tuple(c == '4' for c in completions)\nf = F()",
        "async def g(text): return text == '4'\nf = lambda *, completion: g(completion)",
        "import asyncio\nasync def g(c): return c == '4'\ndef f(c, gold): return asyncio.run(g(c))",
        "def f(data_source, solution_str, ground_truth, extra_info=None):\n"
        " assert (data_source, extra_info['index']) == ('sums', 9)\n"
        " return {'score': float(int(solution_str) == ground_truth), 'pred': solution_str}",
        "def f(solution_str, ground_truth, method='strict', score=1.0):\n"
        " assert method == 'strict'\n return score * (solution_str == str(ground_truth))",
        "def f(solution_str, ground_truth, **kw): return kw['data_source'] == 'sums' and solution_str == '4'",
        "def f(data_sources, solution_strs, ground_truths, extra_infos): return [c == '4' for c in solution_strs]",
        "import sympy\ndef f(text, gold): return abs(sympy.Integer(text) - 4) < 0.1",
        "def f(completion, /): return completion == '4'",
    ],
)
def test_functions_for_trl_and_verl_run_unchanged(grader, source):
    for is_added in (False, True):
        with grader(source, is_added) as own:
            assert scores(own) == [1, 0]


def test_trls_own_format_reward_takes_an_empty_answer():
    settings = VerifierSettings(verifier="trl.rewards:think_format_reward")
    with Grader(Verifier.find(settings, is_added=True), workers=1) as own:
        assert scores(own, [replace(RIGHT, completion=text) for text in ("", "<think>a</think>b")]) == [0, 1]


def test_the_shape_can_be_chosen(grader):
    with grader("def f(completions, **kwargs): return [isinstance(c, list) for c in completions]", chat=True) as own:
        assert scores(own) == [1, 1]


def test_an_async_call_does_not_time_out_for_the_work_of_others(grader):
    source = "import asyncio, time\nasync def f(completion):\n time.sleep(0.2)\n await asyncio.sleep(0.01)\n return 1"
    with grader(source, timeout_seconds=2) as own:
        assert {grade.verdict for grade in own.grade([RIGHT] * 17)} == {"right"}


def test_everything_is_offered_by_name(grader, tmp_path):
    names = "completion, question, messages, prompt_ids, completion_ids, prefill, gold, ground_truth, level, hint"
    names += ", columns, finished"
    source = f"import json\ndef f(*, {names}): open({str(tmp_path / 'got')!r}, 'w').write(json.dumps([{names}]))"
    with grader(source) as own:
        assert own.grade([RIGHT])[0].verdict == "not_applicable"
    expected = ["4", "Q?", MESSAGES, [5, 6], [7, 8], "So", "4", 4, [1, 2], None, ROW | {"hint": None}, True]
    assert json.loads((tmp_path / "got").read_text()) == expected


def test_a_chat_in_the_file_is_given_as_a_chat_and_plain_text_as_text(grader):
    chat = replace(RIGHT, origin=replace(ORIGIN, record=RECORD.replace("false", "true")))
    with grader("def f(completions, **kwargs): return [isinstance(c, list) for c in completions]") as own:
        assert scores(own, [RIGHT]) + scores(own, [chat]) == [0, 1]
    with grader("def f(completions, **kwargs): return [c.strip() == '4' for c in completions]") as own:
        system = replace(ORIGIN, messages=[{"role": "system", "content": "Hi."}, *MESSAGES])
        assert scores(own, [replace(RIGHT, origin=system)]) == [1]
        assert "reward.chat=false" in scores(own, [chat])[0].message


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def f(completion): return float('nan')", "returned nan"),
        ("def f(completion): return float('inf')", "returned inf"),
        ("def f(completion): return '1'", "returned '1'"),
        ("def f(completion): return {'acc': 1}", "returned {'acc': 1}"),
        ("def f(completions, **kwargs): return [1.0]", "a list of 1 for 2 completions"),
        ("def f(completions, **kwargs): return 1.0", "returned 1.0 for 2 completions"),
        ("def f(completions, **kwargs): return ['a', 'b']", "returned 'a'"),
        ("def f(completions, **kwargs):\n raise KeyError('level 9')", "mine.py, line 2"),
        ("async def f(completion): raise TimeoutError('theirs')", "TimeoutError: theirs"),
        ("def f(completion, reference=None): ...", "nothing is called 'reference'"),
        ("def f(completions, solution, **kwargs): ...", "nothing is called 'solution'"),
    ],
)
def test_a_bad_result_names_the_function_the_problem_and_the_cause(grader, source, cause):
    with grader(source, is_added=True) as own:
        failure, _ = scores(own)
    assert all(part in failure.message for part in ("mine.py:f", "a.jsonl, row 3, 'Q?'", cause))


def test_async_calls_wait_side_by_side_and_one_that_hangs_fails_alone(grader):
    source = """
import asyncio
waiting = 0
async def f(completion):
    global waiting
    waiting += 1
    await asyncio.sleep(600 if completion == "hang" else 0.2)
    seen, waiting = waiting, waiting - 1
    return seen
"""
    with grader(source, timeout_seconds=2) as own:
        own.verify_setup()
        futures = [own.scores([replace(RIGHT, completion=text)])[0] for text in ["hang", *"1234567"]]
        hung, *others = (future.result() for future in futures)
    assert isinstance(hung, Failure) and hung.timed_out
    assert max(others) >= 4


def test_a_score_becomes_a_verdict_and_partial_credit_by_its_range(grader):
    attempts = [replace(RIGHT, completion=text) for text in ("-3", "-1", "0", "1", "5")]
    with grader("def f(text, gold): return float(text)", score_range=(-1, 1)) as own:
        grades = own.grade([*attempts, replace(RIGHT, finished=False)])
    assert [(grade.verdict, grade.credit, grade.reward) for grade in grades] == [
        ("wrong", 0, -3), ("wrong", 0, -1), ("wrong", 0.5, 0), ("right", 1, 1), ("right", 1, 5), ("cut_off", 0, -1),
    ]  # fmt: skip


def test_scores_on_an_unknown_scale_are_refused(grader):
    source, attempts = "def f(text, gold): return float(text)", [replace(RIGHT, completion=text) for text in "0227"]
    with grader(source) as own:
        assert [grade.credit for grade in own.grade(attempts[:3])] == [0, 1, 1]
        with pytest.raises(InputError, match=r"both 2 and 7.*reward\.score_range"):
            own.grade(attempts)
    with grader(source, score_range=(0, 1)) as own:
        assert [grade.credit for grade in own.grade(attempts)] == [0, 1, 1, 1]


def test_declared_data_files_are_in_the_key(tmp_path):
    def identity():
        return Verifier.find(VerifierSettings(verifier=f"{tmp_path / 'mine.py'}:f")).identity()["source"]

    (tmp_path / "mine.py").write_text("SGPO_FILES = ['words.txt', 'lists', '*.csv']\ndef f(completion): ...")
    (tmp_path / "lists").mkdir()
    files = [tmp_path / name for name in ("words.txt", "lists/a", "b.csv")]
    with pytest.raises(InputError, match=r"names 'words\.txt', and there is no such file"):
        identity()
    for file in files:
        file.write_text("one")
    seen = [identity()]
    for file in (*files, tmp_path / "undeclared.txt"):
        file.write_text("two")
        seen.append(identity())
    assert len(set(seen)) == 4 and seen[-1] == seen[-2]
    (tmp_path / "mine.py").write_text("SGPO_FILES = [NAME]")
    with pytest.raises(InputError, match="must be written out"):
        identity()
