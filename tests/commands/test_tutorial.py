"""The tutorial's commands, run in order in a folder that has only the reader's two files."""

import io
import re
import shlex
from pathlib import Path

import polars as pl
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from sgpo.flows.cli import main
from support.runs import final_weights, sgpo

PAGE = Path(__file__).parents[2] / "docs" / "tutorial.md"
COMMAND = re.compile(r'(?:echo "(?P<typed>[^"$`]*)" \| )?sgpo (?P<arguments>[^|&;<>$`*]+)')


@pytest.fixture
def enter(prefect_api, tmp_path, monkeypatch, capfd):
    """Returns both outputs. Only a flow gets a process of its own, since the imports take longer than the work."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def command(arguments, typed):
        if arguments[0] == "run":
            done = sgpo(*arguments, env=prefect_api)
            return done.stdout, done.stderr
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        status, printed = main(arguments), capfd.readouterr()
        assert status == 0, (arguments, printed)
        return printed

    return command


def test_the_tutorial_leads_from_a_file_to_a_model(recipe, enter, tmp_path):
    for name in ("train", "test"):
        pl.read_ndjson(recipe.with_name(f"{name}.jsonl")).write_csv(tmp_path / f"{name}.csv")
    # The tiny model has no letters in its vocabulary, so it gets the problem without an instruction.
    tiny = ["--model", str(recipe.with_name("model")), "--set=sampling.max_tokens=3", "--set=prompt.template={problem}"]

    printed, logged = {}, {}
    for line in "".join(re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.DOTALL)).splitlines():
        parts = COMMAND.fullmatch(line)
        assert parts, f"This line needs a real shell: {line}"
        command, *arguments = shlex.split(parts["arguments"])
        out, err = enter([command, *arguments, *(tiny if command == "init" else ())], parts["typed"])
        printed.setdefault(command, []).append(re.sub(" +", " ", out))
        logged.setdefault(command, []).append(err)

    assert "Problems kept 82" in printed["data"][0]
    assert "the run should take" in printed["doctor"][0]
    assert all("Gain from base to final" in own for own in printed["run"])
    assert all("Step 5: held-out avg@" in own for own in logged["run"])
    for stage in ("profile-samples", "plan", "evaluate-base-test"):
        assert [f"{stage}: cached" in own for own in logged["run"]] == [False, True]
    verdicts = [re.findall(r"^ (\w+), reward (\d)$", own, re.MULTILINE) for own in printed["rollouts"]]
    assert verdicts == [[("right", "1")] * 5, [("wrong", "0")] * 5]

    listed = re.findall(r"^\S+ (\w+) .* finished test (\S+) → (\S+)", printed["runs"][0], re.MULTILINE)
    assert [name for name, *_ in listed] == ["first", "faster"]
    [comparison] = printed["compare"]
    assert all(" ".join(row) in comparison for row in listed)
    assert "train.lr 1e-05 3e-05" in comparison and "not told apart" in comparison
    assert printed["chat"][0].strip() and "the model of faster" in logged["chat"][0]

    exported = tmp_path / "my-model"
    first, faster = (
        final_weights({"model": re.search("^Model: (.*)", own, re.MULTILINE)[1]}) for own in printed["run"]
    )
    assert final_weights({"model": exported}) == faster != first
    assert "| prompt.template |" in (exported / "README.md").read_text()
    prompt = AutoTokenizer.from_pretrained(exported)("?418", return_tensors="pt")
    assert AutoModelForCausalLM.from_pretrained(exported)(prompt.input_ids).logits.isfinite().all()
