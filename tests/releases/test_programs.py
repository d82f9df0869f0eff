"""Programs and command lines that were written against a release work with today's code."""

import json
import re
import shutil
import subprocess
import sys
from importlib import import_module
from importlib.resources import files

import pytest
from releases.cases import CASES, COMPARED, FLOW_CASES
from releases.differences import assert_reused, assert_same, flat

from sgpo.flows.cli import build_parser
from sgpo_core import errors
from sgpo_core.config.load import load_settings

# One process serves all, since starting it takes longer than its runs.
AFTER_THE_EXAMPLES = """
import json
from pathlib import Path

from sgpo.flows.compare import compare
from sgpo.flows.pipeline import distill

results = {{"examples": result}}
for store in map(str, (Path("empty").resolve(), Path("released").resolve())):
    results[Path(store).name] = {{
        "distill": distill("tiny.toml", store=store, overrides={distill}),
        "compare": compare("tiny.toml", {compared!r}, store=store, overrides={compare}),
    }}
Path("results.json").write_text(json.dumps(results))
"""


@pytest.fixture
def page(release):
    return (release.folder / "source/docs/python.md").read_text()


@pytest.fixture
def program(release, page, once, request):
    """The folder in which the page's examples have run, and then the cases that need flows."""

    def fill(folder):
        shutil.copytree(release.folder / "inputs", folder, dirs_exist_ok=True)
        shutil.copy(folder / "tiny.toml", folder / "my-recipe.toml")
        for store in ("artifacts", "released"):
            shutil.copytree(release.folder / "store", folder / store, dirs_exist_ok=True)
        settings = {case: list(CASES[case].settings) for case in FLOW_CASES}
        examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
        (folder / "program.py").write_text(
            "\n".join([*examples, AFTER_THE_EXAMPLES.format(compared=COMPARED, **settings)])
        )
        options = {"cwd": folder, "env": request.getfixturevalue("prefect_api"), "timeout": 600}
        done = subprocess.run([sys.executable, "program.py"], capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        (folder / "printed.txt").write_text(done.stdout)

    return once(f"program-for-{release.commit}", fill)


def results_of(program):
    return json.loads((program / "results.json").read_text())


@pytest.mark.parametrize("case", FLOW_CASES)
def test_a_flow_is_the_same_to_the_bit(release, program, case):
    assert_same(release, case, results_of(program)["empty"][case])


@pytest.mark.parametrize("case", FLOW_CASES)
def test_a_flow_reuses_a_store_whole(release, program, case):
    assert_reused(release, case, results_of(program)["released"][case], program / "released")


def test_the_examples_run_and_return_the_fields_that_the_page_names(page, program):
    # Only distillation returns `answers`.
    trained, distilled = results_of(program)["examples"], results_of(program)["empty"]["distill"]
    printed = [f"test {score['policy']} {score['avg']}" for score in trained["scores"]]
    assert (program / "printed.txt").read_text().splitlines() == [*printed, trained["model"]] and len(printed) == 2
    assert list((program / trained["model"]).glob("*.safetensors"))

    result = distilled | trained
    rows = re.findall(r"^\| (`.*?) \| (.*) \|$", page, re.MULTILINE)
    assert rows
    for row in rows:
        fields, inner = (set(re.findall(r"`(\w+)`", cell)) for cell in row)
        assert fields - result.keys() == set()
        found = {part for name, _ in flat({field: result[field] for field in fields}) for part in name.split("/")}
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
            assert (new["position"], new["default"]) == (old["position"], old["default"]), f"{name}: {parameter}"
            assert all(kind in types_of(new) for kind in types_of(old)), f"{name}: {parameter}"


def types_of(parameter):
    return [(each.get("type"), each.get("items")) for each in parameter.get("anyOf", [parameter])]


def test_commands_and_flags_are_accepted(release, capsys):
    parser, lines = build_parser(), release.record["command_lines"]
    assert ["artifacts", "gc", "--keep-runs", "1"] in lines
    for line in lines:
        try:
            parser.parse_args(line)
        except SystemExit:
            pytest.fail(f"sgpo {' '.join(line)}: {capsys.readouterr().err.splitlines()[-1]}")


def test_settings_are_accepted_and_keep_their_defaults(release):
    defaults = load_settings(None)
    then, now = (dict(flat(each)) for each in (release.record["defaults"], defaults.model_dump(mode="json")))
    # It may be unset, so what counts is the size that a replica on eight GPUs then gets.
    now["resources/tensor_parallel"] = defaults.resources.replica_size(True, 8)
    assert {name: now.get(name, "gone") for name in then} == then
    assert 'plan.strategy="adaptive"' in release.record["overrides"]
    for override in release.record["overrides"]:
        load_settings(None, [override])
    for recipe in release.record["recipes"]:
        load_settings(recipe)
