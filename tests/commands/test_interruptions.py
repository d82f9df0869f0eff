"""Real processes and real signals."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from sgpo_core.stages.log import TRAINING
from support.network import LOOPBACKS
from support.runs import SGPO, Heard, alive, all_steps, made, run, wait_until

LONG = ["plan.strategy=grpo", "plan.epochs=6"]


def start(recipe, store, *settings, env=None):
    command = [SGPO, "run", recipe, "--store", store, "--json", *(f"--set={setting}" for setting in settings)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, env=env, start_new_session=True)


def read_until(process, text):
    lines = []
    for line in process.stderr:
        lines.append(line)
        if text in line:
            return
    pytest.fail("".join(lines))


def test_a_few_kills_at_random_moments():
    script = Path(__file__).parents[1] / "stages" / "kill_at_random.py"
    done = subprocess.run([sys.executable, script, "--kills", "5"], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert "5 kills" in done.stdout


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_saves_first_and_the_same_command_goes_on(recipe, finished, tmp_path, prefect_api, number, status):
    with start(recipe, finished, *LONG, env=prefect_api) as process:
        read_until(process, "step 2:")
        os.killpg(process.pid, number)
        output, errors = process.communicate()
    assert (process.returncode, output) == (status, ""), errors
    assert "Traceback" not in errors
    last = max([2, *(int(line.split("step ")[1].split(":")[0]) for line in errors.splitlines() if ": reward" in line)])
    resumed, undisturbed = run(recipe, finished, *LONG), run(recipe, tmp_path / "other", *LONG)
    train = resumed["ledger"][0]
    assert train["rollouts"] - train["new"]["rollouts"] == 8 * (8 * last - 6 * (last // 11))
    assert len({(Path(r["model"]) / "model-00001.safetensors").read_bytes() for r in (resumed, undisturbed)}) == 1


def test_a_background_job_trains_on_through_ctrl_c(recipe, finished):
    class Interrupting(Heard):
        def progress(self, stage, done, total, note=""):
            if note.startswith("step") and stage != TRAINING:
                self.say(note)
                signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        result = run(recipe, finished, "plan.strategy=grpo", "train.max_steps=3", events=(events := Interrupting()))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert all_steps(result).height == sum(message.startswith("step") for message in events.messages) == 3


def test_nothing_outlives_a_killed_run_and_nothing_listens_beyond_loopback(
    recipe, finished, tmp_path, prefect_home, isolated
):
    (tmp_path / "judge.py").write_text("def judge(completion, gold):\n    return completion == gold\n")
    settings = [*LONG, "resources.cpu_ranks=2", f"reward.verifier={tmp_path}/judge.py:judge"]
    with start(recipe, finished, *settings) as process:
        read_until(process, "step 2:")
        children = psutil.Process(process.pid).children(recursive=True)
        commands = " ".join(" ".join(child.cmdline()) for child in children)
        addresses = {c.laddr.ip for child in children for c in child.net_connections() if c.status == "LISTEN"}
        process.kill()
    assert all(name in commands for name in ("ray::Rank", "raylet", "flows.server", "rewards"))
    assert addresses <= LOOPBACKS
    wait_until(lambda: not alive(children), "the children to end", 10)
    [folder] = set(re.findall(r"/tmp/sgpo-ray-\w+", commands))
    assert not Path(folder).exists()
    assert "train-epoch1-g8" in made(run(recipe, finished, "plan.strategy=grpo", settings[-1])), "no lock is left"


def test_two_runs_started_together_share_one_profile(recipe, tmp_path, prefect_api):
    processes = [start(recipe, tmp_path, f"plan.alpha={alpha}", env=prefect_api) for alpha in (0.1, 0.5)]
    outputs = [process.communicate() for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    results = [json.loads(output) for output, _ in outputs]
    assert sorted(result["ledger"][0]["new"]["rollouts"] for result in results) == [0, 82 * 8]
    assert sum("evaluate-base-test-samples" in made(result) for result in results) == 1
    assert results[0]["model"] != results[1]["model"]
