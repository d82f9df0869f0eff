"""Whatever a user's verifier starts ends with its worker."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from sgpo_core.config.reward import VerifierSettings
from sgpo_core.rewards.grade import Attempt, Verdict
from sgpo_core.rewards.grader import Grader
from sgpo_core.rewards.verifier import Verifier
from support.runs import alive, kill_remaining, wait_until

VERIFIER = """
import os, subprocess, time

def judge(completion, gold):
    # A child, a child in a session of its own, and a daemon whose parent is gone.
    pids = [subprocess.Popen(["sleep", "600"], start_new_session=own).pid for own in (False, True)]
    script = "sleep 600 >/dev/null & echo $!"
    pids.append(int(subprocess.check_output(script, shell=True, start_new_session=True)))
    with open(gold, "w") as file:
        print(os.getpid(), *pids, file=file)
    time.sleep(600)
"""
RUN = """
import sys
from sgpo_core.config.reward import VerifierSettings
from sgpo_core.rewards.grade import Attempt
from sgpo_core.rewards.grader import Grader
from sgpo_core.rewards.verifier import Verifier

with Grader(Verifier.find(VerifierSettings(verifier="spawning.py:judge", timeout_seconds=600)), workers=1) as grader:
    grader.submit(Attempt("text", "pids"))
    sys.stdin.read()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands over a daemon")
@pytest.mark.parametrize("end", ["run killed", "run's group killed", "worker killed", "grader closed"])
def test_no_process_that_a_verifier_started_is_left(tmp_path, end):
    (tmp_path / "spawning.py").write_text(VERIFIER)
    (pids := tmp_path / "pids").touch()
    with subprocess.Popen([sys.executable, "-c", RUN], cwd=tmp_path, stdin=subprocess.PIPE, process_group=0) as run:
        started = [psutil.Process(int(pid)) for pid in wait_until(pids.read_text, "the verifier").split()]
        started += psutil.Process(run.pid).children()
        try:
            assert len(alive(started)) == 5
            {
                "run killed": run.kill,
                "run's group killed": lambda: os.killpg(run.pid, signal.SIGKILL),
                "worker killed": started[0].kill,
                "grader closed": run.stdin.close,
            }[end]()
            wait_until(lambda: not alive(started), "the verifier's processes to end", seconds=30)
        finally:
            kill_remaining(started)


TERMINATING = """
import multiprocessing, os, signal, subprocess, time

def wait(started):
    started.set()
    time.sleep(600)

def judge(completion, gold):
    os.kill(os.getpid(), signal.SIGTERM)
    if completion == "program":
        child = subprocess.Popen(["sleep", "600"])
        child.terminate()
        return child.wait(10) == -signal.SIGTERM
    context = multiprocessing.get_context("fork")
    child = context.Process(target=wait, args=[started := context.Event()])
    child.start()
    started.wait()
    child.terminate()
    child.join(10)
    return child.exitcode == -signal.SIGTERM
"""


@pytest.mark.parametrize("child", ["program", "fork"])
def test_a_verifier_survives_sigterm_and_can_end_its_own_children_with_it(tmp_path, child):
    (tmp_path / "terminating.py").write_text(TERMINATING)
    settings = VerifierSettings(verifier=f"{tmp_path / 'terminating.py'}:judge", timeout_seconds=60)
    with Grader(Verifier.find(settings), workers=1) as grader:
        assert grader.submit(Attempt(child, "")).result().verdict == Verdict.RIGHT
