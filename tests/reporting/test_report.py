import json
import os
import shutil
import subprocess
import sys
from base64 import b64decode
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import polars as pl
import pytest

from sgpo_core.errors import InputError
from sgpo_core.evaluation.gain import gain
from sgpo_core.report.page import run_page
from sgpo_core.report.record import ShownProblem
from sgpo_core.results.report import record_of
from sgpo_core.results.runs import all_runs
from sgpo_core.store.store import Store
from support.runs import dry, run

MARKUP = '\n</pre><script>document.title = "ran"</script><img src="x.png"> &amp; {{ 7 * 7 }} $\\frac{1$ 数'
NAME = "_$\\nope{$ <b>数\x1b"


def report(recipe, store):
    return run(recipe, store, command="report")


def record_in(store):
    return record_of(all_runs(Store(store))[0].results())


def test_a_cached_report_imports_neither_matplotlib_nor_torch(recipe, finished):
    result = report(recipe, finished)
    base, final = result["scores"]
    assert f"{base['avg']:.1%} → {final['avg']:.1%}" in Path(result["report"]).read_text()
    code = "import sys; from sgpo.flows.cli import main; main(); assert not {'torch', 'matplotlib'} & set(sys.modules)"
    command = [sys.executable, "-c", code, "report", recipe, "--store", finished, "--json"]
    again = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert again["report"] == result["report"] == dry(recipe, finished)["stages"][-1]["path"] + "/report.html"
    assert all(stage["cached"] for stage in again["stages"])


def test_a_report_splits_the_gain_if_the_result_has_it(recipe, finished):
    record = record_in(finished)
    released = {name: value for name, value in record.result.items() if name != "gains"}
    assert "Gain from base" not in run_page(replace(record, result=released))
    base, final = (pl.DataFrame({"problem_id": "a", "verdict": ["right", other]}) for other in ("cut_off", "right"))
    page = run_page(replace(record, result=released | {"gains": {"test": gain(base, final)}}))
    assert "<td>format</td><td>+0.500</td>" in page and "<td>skill</td><td>+0.000</td>" in page


def test_an_unfinished_run_has_no_report(recipe, tmp_path):
    assert dry(recipe, tmp_path)["stages"][-1]["path"] is None
    with pytest.raises(InputError, match="sgpo profile"):
        report(recipe, tmp_path)


@pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium is on PATH")
def test_a_browser_shows_markup_as_text_and_requests_nothing(recipe, finished, tmp_path):
    from playwright.sync_api import sync_playwright

    record = record_in(finished)
    completion = {"policy": "final", "answers": [{"text": MARKUP, "verdict": "right"}], "successes": 1, "samples": 2}
    example = ShownProblem(NAME, MARKUP, MARKUP, "best change", [completion])
    curve = [point | {"scores": {NAME: point["scores"]["test"]}} for point in record.curve]
    file = tmp_path / "report.html"
    file.write_text(run_page(replace(record, model="</title><i>", title="<i>a", examples=[example], curve=curve)))

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            chromium_sandbox=os.geteuid() != 0,
            args=["--disable-background-networking"],
        )
        page, requests, errors = browser.new_page(viewport={"width": 400, "height": 800}), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(file.as_uri())
        assert page.title() == "<i>a: sgpo on </title><i>"
        assert page.locator("pre").all_text_contents() == [MARKUP, MARKUP]
        assert page.locator("script, i").count() == 0
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 3
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        accuracy = page.locator("img").nth(1).get_attribute("src")
    assert ([url for url in requests if not url.startswith("data:")], errors) == ([file.as_uri()], [])
    assert NAME.replace("\x1b", "\ufffd") in ElementTree.fromstring(b64decode(accuracy.split(",")[1])).itertext()


def test_the_server_serves_only_reports_that_were_published(tmp_path, monkeypatch):
    from starlette.applications import Starlette
    from starlette.responses import PlainTextResponse
    from starlette.routing import Mount
    from starlette.testclient import TestClient

    from sgpo.tasks import reports

    links = []
    monkeypatch.setattr(reports, "create_link_artifact", lambda link, *_, **__: links.append(link))
    settings = SimpleNamespace(home=tmp_path / "home", api=SimpleNamespace(url=None))
    monkeypatch.setattr(reports, "get_current_settings", lambda: settings)
    (tmp_path / "report.html").write_text("<h1>report</h1>")
    reports.publish_report(SimpleNamespace(path=tmp_path, identity=lambda: "ab12"))
    assert links == ["http://127.0.0.1:4200/sgpo-reports/ab12"]

    client = TestClient(reports.serve_reports(Starlette(routes=[Mount("/", PlainTextResponse("the UI"))])))
    answer = client.get(links[0])
    assert (answer.text, answer.headers["content-security-policy"]) == ("<h1>report</h1>", "sandbox")
    assert [client.get(f"/sgpo-reports/{key}").status_code for key in ("ab13", "%2e%2e")] == [404, 404]
    (tmp_path / "report.html").unlink()
    assert (client.get(links[0]).status_code, client.get("/runs").text) == (404, "the UI")
