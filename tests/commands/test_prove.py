"""`sgpo prove` makes a short real run, and leaves only its report."""

import json

import pytest

from sgpo.flows.cli import main
from sgpo_core.commands import estimate, prove
from sgpo_core.engines import host
from sgpo_core.engines.local import LocalEngines
from sgpo_core.estimate import cluster
from support.runs import session


@pytest.fixture
def proved(recipe, tmp_path, monkeypatch, capsys):
    def proved():
        status = main(["prove", str(recipe), "--store", "store", "--set", "data.limit=32", "--json"])
        return status, json.loads(capsys.readouterr().out or "{}"), (tmp_path / "sgpo-proof.md").read_text()

    monkeypatch.chdir(tmp_path)
    return proved


def test_the_report_sets_each_measured_part_beside_its_estimate(proved, tmp_path):
    status, result, report = proved()
    seconds = {name: own["measured"] for name, own in result["seconds"].items()}
    assert (status, result["problems"]) == (0, 32) and 1 <= result["answer_tokens"] <= 3
    assert min(seconds.values()) > 0 and seconds["step"] < seconds["train"] < seconds["all"]
    assert all(own["estimated"] > 0 for own in result["seconds"].values())
    assert f"| profile, s | {seconds['profile']:.1f} |" in report and "torch sampler" in report
    assert str(tmp_path) not in report and [own.name for own in tmp_path.iterdir()] == ["sgpo-proof.md"]
    assert proved() == (2, {}, report)


def test_a_failure_is_reported_too(proved, monkeypatch):
    def fail(*_):
        raise RuntimeError("The GPU fell off the bus")

    monkeypatch.setattr(LocalEngines, "update", fail)
    status, result, report = proved()
    assert (status, result["ok"]) == (1, False) and "The GPU fell off the bus" in report


def test_more_gpus_take_more_problems_in_the_same_quarter_of_an_hour(tmp_path, monkeypatch):
    def size(gpus):
        monkeypatch.setattr(prove, "accelerators", lambda: (gpus, False))
        for module in (cluster, estimate):
            monkeypatch.setattr(module, "local_gpus", lambda: [cluster.PRESETS["h100"]] * gpus)
        settings = prove.shortened(session(tmp_path), "paper-1.5b", [])
        assert 450 < estimate.brief_estimate(settings, session(tmp_path).store)["seconds"] <= 900
        return settings.data.limit

    monkeypatch.setattr(host, "find_spec", lambda name: True)
    assert size(1) < size(8)
