"""`sgpo serve`, Prefect's own command line and its API, from a folder with its own `flows` and `tasks`."""

import json
import os
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.request import Request, urlopen

import psutil
import pytest

from support.runs import SGPO, alive, kill_remaining, wait_until

PREFECT = str(Path(SGPO).with_name("prefect"))


@pytest.fixture
def served(tmp_path, finished):
    for name in ("flows", "tasks"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise RuntimeError('the user\\'s own package')")
    with serving(tmp_path, finished) as started:
        yield started


@contextmanager
def serving(tmp_path, store, *options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env, log = os.environ | {"PREFECT_HOME": str(tmp_path / "prefect"), "DO_NOT_TRACK": "1"}, tmp_path / "serve.log"
    command = [SGPO, "serve", "--port", str(port), "--store", store, *options]
    with log.open("w") as output, subprocess.Popen(command, cwd=tmp_path, env=env, stderr=output) as process:
        try:
            wait_until(lambda: "Serving" in log.read_text() or process.poll() is not None, "the server")
            assert process.poll() is None, log.read_text()
            yield process, env | {"PREFECT_API_URL": f"http://127.0.0.1:{port}/api"}, log
        finally:
            children = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(signal.SIGTERM)
    wait_until(lambda: not alive(children), "the server to end")


def post(env, path, body=None):
    request = Request(
        env["PREFECT_API_URL"] + path, json.dumps(body or {}).encode(), {"Content-Type": "application/json"}
    )
    with urlopen(request) as response:
        return json.load(response)


def deploy(env, name, *parameters, watch=True):
    command = [PREFECT, "deployment", "run", f"sgpo/{name}", *(f"--param={parameter}" for parameter in parameters)]
    command += ["--watch", "--watch-interval", "1"] if watch else []
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr


def test_deployments_run_show_their_stages_and_can_be_cancelled(served, recipe, finished):
    process, env, log = served
    api = partial(post, env)
    wanted = {"full-pipeline", "profile", "plan", "train", "evaluate", "distill", "merge", "compare"}
    wait_until(lambda: {deployment["name"] for deployment in api("/deployments/filter")} >= wanted, "deployments")
    deploy(env, "full-pipeline", f"recipe={recipe}", "alpha=0.4")

    def settled():
        tasks = {task["name"]: task for task in api("/task_runs/filter")}
        return "report" in tasks and all(task["state_type"] == "COMPLETED" for task in tasks.values()) and tasks

    tasks = wait_until(settled, "the task states")
    states = {
        name: tasks[name]["state_name"] for name in ("profile-samples", "evaluate-base-test", "plan", "train-epoch1-g4")
    }
    assert list(states.values()) == ["Cached", "Cached", "Completed", "Completed"]
    upstream = {edge["id"] for edge in tasks["train-epoch1-g4"]["task_inputs"]["wait_for"]}
    assert upstream == {tasks[name]["id"] for name in ("problems-train", "plan", "train-epoch1-g2")}
    artifacts = api("/artifacts/filter")
    assert {"difficulty", "plan", "scores-base", "scores-final", "summary"} <= {a["key"] for a in artifacts}
    assert {a["data"] for a in artifacts if a["type"] == "progress"} == {100}
    assert all(own["key"] and own["description"] for own in artifacts)
    [run] = api("/flow_runs/filter")
    assert (run["name"], run["tags"]) == ("tiny plan.alpha=0.4", ["full-pipeline", "sgpo"])
    assert any("step 1: reward" in line["message"] for line in api("/logs/filter"))
    everyone = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    assert {c.laddr.ip for each in alive(everyone) for c in each.net_connections() if c.status == "LISTEN"} == {
        "127.0.0.1"
    }

    # One long phase, which the cancellation meets in its middle.
    long_phase = 'overrides=["plan.strategy=grpo", "plan.group_size=4096", "train.batch_prompts=1"]'
    deploy(env, "full-pipeline", f"recipe={recipe}", long_phase, watch=False)
    wait_until(lambda: "train-epoch1-g4096: 2/82" in log.read_text(), "training to start")
    [running] = api("/flow_runs/filter", {"flow_runs": {"state": {"type": {"any_": ["RUNNING"]}}}})
    runners = [child for child in psutil.Process(process.pid).children(recursive=True) if child not in everyone]
    api(f"/flow_runs/{running['id']}/set_state", {"state": {"type": "CANCELLING"}})
    wait_until(lambda: not alive(runners), "the cancelled run to end")
    wait_until(
        lambda: api("/flow_runs/filter", {"flow_runs": {"state": {"type": {"any_": ["CANCELLED"]}}}}), "its state"
    )
    assert len(list(finished.glob("optimizer/*-*"))) == 1, log.read_text()
    its = {"flow_runs": {"id": {"any_": [running["id"]]}}}
    wait_until(
        lambda: "CANCELLED" in {task["state_type"] for task in api("/task_runs/filter", its)}, "its task's state", 30
    )
    lines = api("/logs/filter", {"logs": {"flow_run_id": {"any_": [running["id"]]}, "level": {"ge_": 40}}})
    assert [line["message"] for line in lines] == []

    secret = {"parameters": {"overrides": ["reward.judge.options={api_key='hunter2'}"]}}
    its = {
        "flow_runs": {"id": {"any_": [api(f"/deployments/{running['deployment_id']}/create_flow_run", secret)["id"]]}}
    }
    wait_until(lambda: api("/flow_runs/filter", its)[0]["state_type"] == "FAILED", "the refusal", pause=0.3)
    assert "hunter2" not in json.dumps([api("/flow_runs/filter"), api("/logs/filter"), log.read_text()])

    # The UI sends its form once, and takes a 503 for an answer.
    form = f"/deployments/{running['deployment_id']}/create_flow_run", {"state": {"type": "PENDING"}}
    with ThreadPoolExecutor(8) as threads:
        assert len({run["id"] for run in threads.map(lambda _: api(*form), range(40))}) == 40
    assert post(env, "/flow_runs/count") == 3 + 40


@pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium is on PATH")
def test_a_browser_finds_a_run_its_model_and_its_report(served, recipe, finished):
    from playwright.sync_api import expect, sync_playwright

    (_, env, _), name = served, "<img src=x onerror=alert(1)> *mine*"
    benchmark = f"data.eval=[{{path={json.dumps(str(recipe.with_name('test.jsonl')))}, name={json.dumps(name)}}}]"
    wait_until(lambda: "full-pipeline" in {own["name"] for own in post(env, "/deployments/filter")}, "deployments")
    deploy(env, "full-pipeline", f"recipe={recipe}", f"name={name}", f"overrides={json.dumps([benchmark])}")
    [weights], ui = (finished / "weights").iterdir(), env["PREFECT_API_URL"].removesuffix("/api")
    with sync_playwright() as playwright:
        options = {"chromium_sandbox": os.geteuid() != 0, "args": ["--disable-background-networking"]}
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), **options).new_page()
        page.set_default_timeout(60_000)
        expect.set_options(timeout=60_000)
        # Prefect may greet a visitor with a notice.
        page.add_locator_handler(page.get_by_role("button", name="Dismiss"), lambda button: button.click())
        artifacts = {own["key"]: f"{ui}/artifacts/artifact/{own['id']}" for own in post(env, "/artifacts/filter")}
        page.goto(f"{ui}/runs")
        page.get_by_role("link", name=name).first.click()
        page.get_by_text("Artifacts", exact=True).last.click()
        expect(page.get_by_text(f"The trained model is in {weights}").first).to_be_visible()
        page.goto(artifacts["summary"])
        expect(page.get_by_role("cell", name=str(weights), exact=True)).to_be_visible()
        expect(page.get_by_role("cell", name=name, exact=True).first).to_be_visible()
        assert page.locator("img[src=x], td em").count() == 0
        page.goto(artifacts["report"])
        page.goto(page.get_by_role("link", name="Open the report").first.get_attribute("href"))
        expect(page.locator("h1")).to_contain_text(name)
        expect(page.get_by_text(f"weights/{weights.name}")).to_be_visible()


def test_a_work_pool_runs_the_deployments(tmp_path, recipe, finished):
    with serving(tmp_path, finished, "--pool", "gpus") as (_, env, _), (tmp_path / "worker.log").open("w") as log:
        worker = [PREFECT, "worker", "start", "--pool", "gpus", "--limit", "1"]
        with subprocess.Popen(worker, env=env | {"PREFECT_WORKER_QUERY_SECONDS": "1"}, stdout=log, stderr=log) as pool:
            try:
                deploy(env, "full-pipeline", f"recipe={recipe}", "alpha=0.4")
                deploy(
                    env, "compare", f"recipe={recipe}", 'sweeps=["plan.alpha=0.1,0.4"]', 'overrides=["eval.every=99"]'
                )
            finally:
                # Prefect's worker can hang on a SIGTERM that comes while it closes a run.
                kill_remaining([*psutil.Process(pool.pid).children(recursive=True), pool])
    assert "train-epoch1-g8: made in" in (tmp_path / "worker.log").read_text()
    assert len(list(finished.glob("report/*"))) == 3
