"""`sgpo serve`, Prefect's own command line and its API, from a folder with its own `flows` and `tasks`."""

import json
import os
import re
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


@contextmanager
def browser():
    from playwright.sync_api import expect, sync_playwright

    def new_page(ui, version):
        base = f"{ui}/v2/" if version == "v2" else f"{ui}/"
        page = chromium.new_page(base_url=base, viewport={"width": 1280, "height": 2400})
        page.context.add_cookies([{"name": "prefect_ui_version", "value": version, "url": ui}])
        page.set_default_timeout(60_000)
        # Prefect may greet a visitor with a notice.
        page.add_locator_handler(page.get_by_role("button", name="Dismiss"), lambda button: button.click())
        return page

    with sync_playwright() as playwright:
        options = {"chromium_sandbox": os.geteuid() != 0, "args": ["--disable-background-networking"]}
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"), **options)
        expect.set_options(timeout=60_000)
        yield new_page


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
    from playwright.sync_api import expect

    (_, env, _), name = served, "<img src=x onerror=alert(1)> *mine*"
    benchmark = f"data.eval=[{{path={json.dumps(str(recipe.with_name('test.jsonl')))}, name={json.dumps(name)}}}]"
    wait_until(lambda: "full-pipeline" in {own["name"] for own in post(env, "/deployments/filter")}, "deployments")
    deploy(env, "full-pipeline", f"recipe={recipe}", f"name={name}", f"overrides={json.dumps([benchmark])}")
    [weights], ui = (finished / "weights").iterdir(), env["PREFECT_API_URL"].removesuffix("/api")
    with browser() as new_page:
        page = new_page(ui, "v1")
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


@pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium is on PATH")
def test_both_versions_of_the_ui_list_runs_by_names_that_their_forms_take(served, recipe, finished):
    from playwright.sync_api import expect

    _, env, _ = served
    api, ui = partial(post, env), env["PREFECT_API_URL"].removesuffix("/api")
    wait_until(lambda: len(api("/deployments/filter")) == 8, "deployments")
    deployments = {own["name"]: own for own in api("/deployments/filter")}
    for deployment in deployments.values():
        assert all(own["description"] for own in deployment["parameter_openapi_schema"]["properties"].values())

    def submit(page, deployment, **fields):
        page.goto(f"deployments/deployment/{deployments[deployment]['id']}/run")
        for name, (kind, text) in fields.items():
            choices = page.get_by_text(kind, exact=True)
            field = page.locator("div").filter(has=page.get_by_text(f"{name} (Optional)")).filter(has=choices).last
            field.get_by_text(kind, exact=True).click()
            field.locator("textarea, input").first.fill(text)
        page.get_by_role("button", name="Submit").click()
        page.wait_for_url(lambda url: not url.endswith("/run"))

    def ended(count):
        runs = api("/flow_runs/filter", {"sort": "EXPECTED_START_TIME_ASC"})
        return [own["state_type"] in ("COMPLETED", "FAILED") for own in runs] == [True] * count and runs

    def its(run):
        return {"flow_runs": {"id": {"any_": [run["id"]]}}}

    with browser() as new_page:
        pages = {alpha: new_page(ui, version) for alpha, version in (("0.3", "v1"), ("0.4", "v2"))}
        names = [f"tiny plan.alpha={alpha}" for alpha in pages]
        for alpha, page in pages.items():
            submit(page, "full-pipeline", recipe=("str", f"{recipe}\n"), alpha=("float", alpha))
        for page, name in zip(pages.values(), names, strict=True):
            submit(page, "evaluate", run=("str", name))
        create = f"/deployments/{deployments['compare']['id']}/create_flow_run"
        api(create, {"parameters": {"runs": names}})
        api(f"/deployments/{deployments['train']['id']}/create_flow_run", {"parameters": {"alpha": 7}})
        wait_until(lambda: "demo plan.alpha=7" in {own["name"] for own in api("/flow_runs/filter")}, "a name")
        assert not ended(6), "a run has its name while it waits"
        runs = wait_until(lambda: ended(6), "the runs", 400, pause=0.5)
        listed = [*names, *names, f"compare: {', '.join(names)}"]
        assert [(own["name"], own["state_type"]) for own in runs[:5]] == [(name, "COMPLETED") for name in listed]
        assert runs[5]["name"].startswith("demo plan.alpha=7") and "plan.alpha" in runs[5]["state"]["message"]

        shown = {own["key"]: own for own in api("/artifacts/filter", its(runs[0]))}
        for page in pages.values():
            page.goto("runs")
            for name in names:
                expect(page.get_by_role("link", name=name, exact=True)).to_have_count(2)
            page.goto(f"runs/flow-run/{runs[0]['id']}")
            page.get_by_text("Artifacts", exact=True).last.click()
            card = page.get_by_text(shown["training"]["description"]).first
            expect(card).to_contain_text("100%, step")
            assert card.evaluate("own => own.scrollWidth <= own.parentElement.clientWidth")
            page.goto(f"artifacts/artifact/{shown['train-epoch1-g4']['id']}")
            expect(page.get_by_role("cell", name=re.compile(r"^\?\d{3}$")).first).to_be_visible()
        for page, other in zip(pages.values(), ("V2", "V1"), strict=True):
            expect(page.get_by_role("button", name=f"Switch to {other} UI", exact=True).first).to_be_visible()

        page = pages["0.3"]
        page.goto(f"runs/flow-run/{runs[0]['id']}")
        page.get_by_role("button", name="Retry").click()
        page.get_by_role("dialog").get_by_role("button", name="Retry").click()
        wait_until(
            lambda: api("/flow_runs/filter", its(runs[0]))[0]["run_count"] == 2 and ended(6), "the retry", pause=0.5
        )
        keys = [own["key"] for own in api("/artifacts/filter", its(runs[0]))]
        assert sorted(keys) == sorted(shown.keys() - {"training", "current-stage"})

    long_phase = ["plan.strategy=grpo", "plan.group_size=4096", "train.batch_prompts=1"]
    command = [SGPO, "run", recipe, "--store", finished, *(f"--set={own}" for own in long_phase)]
    running = {"task_runs": {"state": {"type": {"any_": ["RUNNING"]}}, "name": {"any_": ["train-epoch1-g4096"]}}}
    with subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL) as killed:
        try:
            [task] = wait_until(lambda: api("/task_runs/filter", running), "training to start", pause=0.3)
        finally:
            killed.kill()
    wait_until(lambda: not api("/task_runs/filter", running), "its stage to end", 60, pause=0.3)
    assert api("/flow_runs/filter", its({"id": task["flow_run_id"]}))[0]["state_type"] == "CRASHED"
