"""Programs and command lines that were written against a release work with today's code."""

import json
import re
import shutil
import subprocess
import sys
from importlib import import_module
from importlib.resources import files

import pytest

from sgpo.flows.cli import parse
from sgpo_core import errors
from sgpo_core.config.load import load_settings
from sgpo_core.config.settings import Settings

# One process serves all, since starting it takes longer than its runs.
AFTER_THE_EXAMPLES = """
import json
from pathlib import Path
from sgpo.flows.compare import compare
from sgpo.flows.pipeline import distill, merge

several = ["data.train=['train.jsonl', 'more.jsonl']", "plan.threshold=1", "train.max_steps=1"]
results = [
    distill("tiny.toml", overrides=["distill.samples=2"]),
    merge("tiny.toml", overrides=["merge.trace=^", "merge.max_tokens=2"]),
    full_pipeline("tiny.toml", overrides=[*several, "reward.verifier=verifier.py:never", "plan.strategy=grpo"]),
    full_pipeline("tiny.toml", overrides=[*several, "eval.every=1"]),
    result,
]
compared = compare("tiny.toml", "sgpo,grpo", overrides=["train.max_steps=2", "seed=3"])
Path("results.json").write_text(json.dumps({"results": results, "compared": compared}))
"""
CHANGED_DEFAULTS = {
    "checkpoints/keep",
    "reward/judge/key_variable",
    "plan/strategy",
    "plan/group_size",
    "plan/profiled",
    "log/wandb_entity",
    "resources/server_retries",
    "merge/problems",
}
"""CHANGELOG.md says why."""
REFUSED = ("plan.profiled=", 'plan.strategy="adaptive"', "plan.group_size=1", "plan.group_size=true")
REFUSED += ("log.wandb_entity=", "resources.server_retries=", "merge.problems=")
"""The former default strategy ignored the group sizes. The others are removed."""


def flat(value, name=""):
    if not isinstance(value, dict | list) or not value:
        yield name, value
        return
    for part, each in value.items() if isinstance(value, dict) else enumerate(value):
        yield from flat(each, f"{name}/{part}" if name else part)


def field_names(value):
    return {part for name, _ in flat(value) for part in name.split("/") if not part.isdigit()}


@pytest.fixture
def page(release):
    return (release.folder / "python.md").read_text()


def test_the_examples_run_and_return_the_fields_that_the_page_names(unpacked, tmp_path, prefect_api):
    release = unpacked("17ae40e")
    page, folder = (
        (release.folder / "python.md").read_text(),
        shutil.copytree(release.folder / "inputs", tmp_path / "a"),
    )
    shutil.copy(folder / "tiny.toml", folder / "my-recipe.toml")
    shutil.copytree(release.folder / "store", folder / "artifacts")
    with (folder / "verifier.py").open("a") as verifier:
        verifier.write("def never(completion, gold):\n    return False\n")
    (folder / "program.py").write_text(
        "\n".join([*re.findall(r"```python\n(.*?)```", page, re.DOTALL), AFTER_THE_EXAMPLES])
    )
    options = {"cwd": folder, "env": prefect_api, "timeout": 600}
    done = subprocess.run([sys.executable, "program.py"], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    results, compared = json.loads((folder / "results.json").read_text()).values()
    trained = results[-1]
    printed = [f"test {score['policy']} {score['avg']}" for score in trained["scores"]]
    assert done.stdout.splitlines() == [*printed, trained["model"]] and len(printed) == 2
    assert list((folder / trained["model"]).glob("*.safetensors"))
    for case, now in {"distill": results[0], "merge": results[1], "sgpo": trained, "compare": compared}.items():
        assert field_names(release.result(case)) - field_names(now) == set(), case
    assert [run["curve"][-1]["avg"] for run in compared["runs"]] == [
        own["avg"] for own in release.result("compare")["runs"]
    ]
    result = {name: value for each in results for name, value in each.items() if value}
    rows = re.findall(r"^\| (`.*?) \| (.*) \|$", page, re.MULTILINE)
    assert rows
    for row in rows:
        fields, inner = (set(re.findall(r"`(\w+)`", cell)) for cell in row)
        assert fields - result.keys() == set()
        found = field_names({field: result[field] for field in fields})
        assert inner - fields - found == set(), fields


def test_the_flows_and_errors_that_the_page_names_exist(page, prefect_home):
    named = re.findall(r"((?:`\w+`(?:,| and)?\s)+)in\s`([\w.]+)`", page)
    flows = [(module, name) for names, module in named for name in re.findall(r"`(\w+)`", names)]
    assert len(flows) >= 7
    for module, name in flows:
        assert isinstance(getattr(import_module(module), name), import_module("prefect").Flow)
    classes = [getattr(errors, name) for name in re.findall(r"`(\w+Error)`", page)]
    assert classes and all(issubclass(each, errors.SgpoError) for each in classes)
    # Only a server, which has vLLM, can import it.
    assert "\nclass Worker:" in files("sgpo_core").joinpath("vllm_extension.py").read_text()


def test_deployments_keep_their_names_and_parameters(release, prefect_home):
    from sgpo.flows.deployments import FLOWS

    served = {f"{flow.name}/{name}": flow for name, flow in FLOWS.items()}
    assert release.record["deployments"]
    for name, then in release.record["deployments"].items():
        # A work pool finds a deployed flow by its module's name and its own.
        module, function = then["function"]
        assert served[name] is getattr(import_module(module), function)
        schema = served[name].parameters.model_dump_for_openapi()
        assert not schema.get("required"), name
        for parameter, old in then["parameters"].items():
            assert parameter in schema["properties"], f"{name} lost {parameter}"
            new = schema["properties"][parameter]
            # With no recipe it is still the demo, unless the training data is the user's.
            default = None if parameter == "recipe" else old["default"]
            assert (new["position"], new["default"]) == (old["position"], default), f"{name}: {parameter}"
            assert all(kind in types_of(new) for kind in types_of(old)), f"{name}: {parameter}"


def types_of(parameter):
    return [(each.get("type"), each.get("items")) for each in parameter.get("anyOf", [parameter])]


def test_commands_and_flags_are_accepted(release, capsys):
    lines = [[word.replace("--out", "--to") for word in line] for line in release.record["command_lines"]]
    assert ["artifacts", "gc", "--keep-runs", "1"] in lines
    for line in (line for line in lines if line != ["--version"]):
        try:
            parse(line)
        except SystemExit:
            pytest.fail(f"sgpo {' '.join(line)}: {capsys.readouterr().err.splitlines()[-1]}")


def test_settings_are_accepted_and_keep_their_defaults(release):
    defaults = Settings()
    then, now = (dict(flat(each)) for each in (release.record["defaults"], defaults.model_dump(mode="json")))
    # It may be unset, so what counts is the size that a replica on eight GPUs then gets.
    now["resources/tensor_parallel"] = defaults.resources.replica_size(True, 8)
    now["reward/verifier"], now["prompt/template"] = defaults.reward.verifier, defaults.prompt.template
    now["reward/score_range/0"], now["reward/score_range/1"] = defaults.reward.score_range
    then["resources/tensor_parallel"] = then["resources/tensor_parallel"] or now["resources/tensor_parallel"]
    assert {name for name in then if now.get(name, "gone") != then[name]} == CHANGED_DEFAULTS & then.keys()
    assert 'train.objective="gspo"' in release.record["overrides"]
    for override in (own for own in release.record["overrides"] if not own.startswith(REFUSED)):
        load_settings(defaults, [override])
    for recipe in release.record["recipes"]:
        load_settings(recipe)
