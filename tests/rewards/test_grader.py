"""The pool and users' functions, with real processes."""

import subprocess
import sys

import psutil
import pytest

from sgpo_core.config.reward import BUILT_IN_VERIFIERS, VerifierSettings
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.rewards.grade import Attempt, Grade, Origin, Verdict
from sgpo_core.rewards.grader import Grader
from sgpo_core.rewards.health import Health
from sgpo_core.rewards.scorers import BUILT_IN
from sgpo_core.rewards.verifier import Verifier

MOODY = """
import os, sys, time

def judge(completion, gold, columns):
    print("chatter")
    if completion == "hang":
        time.sleep(600)
    if completion == "die":
        os._exit(3)
    if completion == "hog":
        bytearray(2**30)
    if completion == "raise":
        raise KeyError("no such level")
    if completion == "light":
        return not {"sympy", "torch", "prefect", "polars"} & set(sys.modules)
    return None if completion == "forget" else completion == gold + columns.get("suffix", "")
"""


@pytest.fixture
def moody(tmp_path):
    (tmp_path / "moody.py").write_text(MOODY)
    return f"{tmp_path / 'moody.py'}:judge"


def test_plain_numbers_start_no_worker():
    before = psutil.Process().children()
    attempts = [Attempt("A: 18", "18"), Attempt("A: 19", "18"), Attempt("18", "18"), Attempt("A: 18", "18", False)]
    with Grader(Verifier.find(VerifierSettings())) as grader:
        assert [grade.verdict for grade in grader.grade(attempts)] == ["right", "wrong", "no_answer", "cut_off"]
        assert grader.submit(Attempt("A: 18", "18")) is grader.submit(Attempt("So.\nA: 18", "18"))
        assert grader.accepts_golds(["18", "", r"\frac{1}{2", "18"]) == [True, False, False, True]
        assert psutil.Process().children() == before
    assert Grader(Verifier.find(VerifierSettings(grade_cut_off=True))).grade(attempts)[-1] == Grade(Verdict.RIGHT, "18")


def test_failures_are_told_apart_and_workers_replaced(moody, capfd):
    before = psutil.Process().children()
    completions = ["hang", "die", "hog", "raise", "forget", "light", "7!", "7"]
    with Grader(Verifier.find(VerifierSettings(verifier=moody, timeout_seconds=2, memory_mb=64)), workers=1) as grader:
        grades = grader.grade(Attempt(completion, "7", columns='{"suffix": "!"}') for completion in completions)
        with pytest.raises(SgpoError, match=r"5 of 8 answers \(time-outs: 1, errors: 4\).*died with status 3"):
            Health(grader.settings).check(grades)
        Health(grader.settings).check([grades[0], grades[-1]])
        with pytest.raises(SgpoError, match="no such level"):
            Health(grader.settings).check([grades[3], Grade(Verdict.CUT_OFF, None)])
    assert [grade.verdict for grade in grades] == ["timeout", *["error"] * 4, "right", "right", "wrong"]
    assert "MemoryError" in grades[2].error
    assert capfd.readouterr().out == ""
    assert psutil.Process().children() == before


@pytest.mark.skipif(sys.platform != "linux", reason="relies on the parent-death signal")
def test_no_worker_outlives_a_killed_parent(moody):
    script = f"""
from sgpo_core.config.reward import VerifierSettings
from sgpo_core.rewards.grade import Attempt
from sgpo_core.rewards.grader import Grader
from sgpo_core.rewards.verifier import Verifier
grader = Grader(Verifier.find(VerifierSettings(verifier={moody!r}, timeout_seconds=600)), workers=1)
grader.verify_setup()
future = grader.submit(Attempt("hang", "7"))
print(flush=True)
future.result()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as parent:
        parent.stdout.readline()
        assert len(psutil.Process(parent.pid).children()) == 1
        parent.kill()
        # The worker shares this pipe, so it ends only when the worker does.
        parent.communicate(timeout=60)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "no file"),
        ("def judge(:", "SyntaxError"),
        ("import not_installed_anywhere", "not_installed_anywhere"),
        ("def other(completion, gold): ...", "judge"),
        ("def judge(text): ...", r"must take \(completion, gold\)"),
    ],
)
def test_a_function_that_cannot_load_is_an_input_error(tmp_path, source, cause):
    if source:
        (tmp_path / "mine.py").write_text(source)
    settings = VerifierSettings(verifier=f"{tmp_path / 'mine.py'}:judge")
    with pytest.raises(InputError, match=cause), Grader(Verifier.find(settings)) as grader:
        grader.verify_setup()


def test_identity_follows_source_and_not_place(tmp_path, monkeypatch):
    def identity(folder, helper):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "my_judge.py").write_text("from my_rule import judge")
        (tmp_path / folder / "my_rule.py").write_text(f"def judge(completion, gold): return {helper}")
        monkeypatch.chdir(tmp_path / folder)
        return Verifier.find(VerifierSettings(verifier="my_judge:judge")).identity()

    assert identity("a", "True") == identity("b", "True") != identity("c", "False")
    assert "my_judge" not in sys.modules
    with Grader(Verifier.find(VerifierSettings(verifier="my_judge:judge"))) as grader:
        assert grader.grade([Attempt("A: 7", "7")]) == [Grade(Verdict.WRONG, "7")]
    assert (
        Verifier.find(VerifierSettings(max_failure_share=0.5)).identity()
        == Verifier.find(VerifierSettings()).identity()
    )


def test_model_output_is_not_executed(tmp_path):
    code = f"open('{tmp_path / 'ran'}','w')"
    answers = [code, f"\\text{{{code}}}", f"\\begin{{pmatrix}}{code}\\end{{pmatrix}}", f"x_{{{code}}}", "exit(1)"]
    with Grader(Verifier.find(VerifierSettings(timeout_seconds=60)), workers=1) as grader:
        grades = grader.grade(Attempt(f"\\boxed{{{answer}}}", "x+1") for answer in answers)
    assert {grade.verdict for grade in grades} == {Verdict.WRONG}
    assert not list(tmp_path.iterdir())


def test_every_name_in_the_settings_has_a_scorer():
    assert set(BUILT_IN) == {*BUILT_IN_VERIFIERS, "agent"}, "environment.agent chooses that one"


def test_thinking_that_the_chat_template_opened_must_be_closed():
    attempts = [Attempt(text, "7", origin=Origin(opens_thinking=True)) for text in ("A: 7", "Hm.</think>A: 7")]
    with Grader(Verifier.find(VerifierSettings())) as grader:
        assert [grade.verdict for grade in grader.grade(attempts)] == ["no_answer", "right"]
