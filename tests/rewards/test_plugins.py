"""What identifies a user's function."""

import hashlib
import os
import shutil
import sys
from pathlib import Path

import pytest

from sgpo_core.config.reward import VerifierSettings
from sgpo_core.plugins import UserFunction
from sgpo_core.rewards.grade import Attempt
from sgpo_core.rewards.grader import Grader
from sgpo_core.rewards.verifier import Verifier

HERE = "import importlib, pathlib, runpy, sys\nLIB = pathlib.Path(__file__).parent.parent / 'lib'\n"
ON_THE_PATH = "sys.path.append(str(LIB))\n"
# As an editable install does it.
BY_A_FINDER = """
class Finder:
    def find_spec(name, path, target=None):
        return importlib.machinery.PathFinder.find_spec(name, [str(LIB)]) if name == "own_rules" else None
sys.meta_path.append(Finder)
"""


@pytest.fixture
def project(tmp_path):
    def write(source):
        files = {"task/main.py": HERE + source, "lib/own_rules/__init__.py": "", "lib/own_rules/rule.py": "PAY = 1"}
        for name, text in files.items():
            (file := tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        return tmp_path / "project/task/main.py", file

    return write


def find(file):
    return UserFunction.find(f"{file}:f", "reward.verifier")


@pytest.mark.parametrize(
    "source",
    [
        f"{ON_THE_PATH}import own_rules.rule",
        f"{ON_THE_PATH}importlib.import_module('own_rules.' + 'rule')",
        f"{ON_THE_PATH}def f():\n from own_rules import rule",
        f"{BY_A_FINDER}import own_rules.rule",
        f"{BY_A_FINDER}def f():\n import own_rules.rule",
        "runpy.run_path(str(LIB / 'own_rules/rule.py'))",
    ],
)
def test_an_edit_of_a_helper_changes_the_digest_and_a_move_does_not(project, tmp_path, source):
    main, helper = project(source)
    first = find(main)
    moved = shutil.copytree(tmp_path / "project", tmp_path / "moved")
    assert find((moved / "task/main.py").rename(moved / "task/renamed.py")).digest == first.digest
    before = helper.stat()
    helper.write_text("PAY = 0")
    os.utime(helper, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not first.is_unchanged() and find(main).digest != first.digest
    helper.write_text("PAY = 1")
    assert first.is_unchanged()


def test_only_the_users_own_modules_count(project, monkeypatch):
    main, helper = project("import json, psutil, sgpo_core.text\nfrom own_rules import rule")
    monkeypatch.syspath_prepend(helper.parents[1])
    assert set(map(Path, find(main).files)) == {main, helper, helper.with_name("__init__.py")}
    assert "own_rules" not in sys.modules


def test_an_unchanged_file_is_neither_read_nor_run_again(project, monkeypatch):
    main, _ = project("print(file=open(LIB / 'runs', 'a'))")
    found = find(main)
    monkeypatch.delattr(hashlib, "file_digest")
    assert found.is_unchanged() and find(main) == found
    assert (main.parents[1] / "lib/runs").read_text() == "\n"


def test_a_module_that_is_found_only_in_mid_call_must_be_declared(project):
    source = f"def f(text, gold):\n {ON_THE_PATH} from own_rules import rule\n return rule.PAY\n"
    grades = []
    for declared in ("", "SGPO_FILES = ['../lib']"):
        with Grader(Verifier.find(VerifierSettings(verifier=f"{project(source + declared)[0]}:f")), 1) as grader:
            grades += grader.grade([Attempt("7", "7")] * 2)
    assert [grade.verdict for grade in grades] == ["error", "error", "right", "right"]
    assert "SGPO_FILES" in grades[0].error
