import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from sgpo.flows.cli import main
from sgpo_core.commands.run import _repeat
from sgpo_core.report.tables import Table
from support.runs import made, run, session, sgpo, sgpo_json, stage_path


@pytest.fixture
def cli(capsys):
    """For the commands that start no flow."""

    def call(*arguments, status=0):
        capsys.readouterr()
        assert main([str(argument) for argument in arguments]) == status
        output, errors = capsys.readouterr()
        return json.loads(output) if "--json" in arguments else output + errors

    return call


def test_a_cached_run_prints_its_summary_and_loads_no_model(recipe, finished, prefect_api):
    done = sgpo("run", recipe, "--store", finished, env=prefect_api | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert all(part in done.stdout for part in ("Difficulty", "Plan", "avg@16", "cut off", "FLOPs", "Model: "))
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "prefect" in imported
    assert not imported & {"torch", "transformers", "matplotlib"}


def test_a_repeat_starts_no_prefect_server_unless_a_stage_is_gone(recipe, finished, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PREFECT_API_URL"}
    environment["PREFECT_HOME"] = str(home := tmp_path / "prefect")
    result = sgpo_json("run", recipe, "--store", finished, env=environment)
    assert not made(result) and Path(result["report"]).is_file() and not home.exists()
    shutil.rmtree(stage_path(result, "evaluate-final-test"))
    opened = session(finished, recipe=str(recipe))
    assert _repeat(opened, opened.settings([])) is None


def test_single_stages_as_json(recipe, finished, prefect_api):
    arguments = [recipe, "--store", finished, "--set", "plan.alpha=0.5"]
    failure = sgpo("train", *arguments, status=2, env=prefect_api).stderr
    assert "Run `sgpo plan" in failure
    assert "Traceback" not in failure
    result = sgpo_json("plan", *arguments, env=prefect_api)
    assert made(result) == {"plan"}
    assert {phase["unsolved"] for phase in result["plan"]["phases"]} == {round(0.5 * result["plan"]["unsolved"])}


def test_help_imports_nothing_heavy():
    code = "import sys; from sgpo.flows.cli import main\ntry: main(['--help'])\nfinally: print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "argparse" in modules
    assert not {"prefect", "polars", "pydantic", "torch"} & set(modules)


def test_bad_input_exits_with_2(cli, tmp_path):
    assert "Did you mean plan.alpha?" in cli("run", "--set", "plan.alfa=1", status=2)
    assert "one of: demo" in cli("run", "nothing", status=2)
    assert "does not exist" in cli("plan", "--table", tmp_path / "none", "--store", tmp_path / "store", status=2)
    assert "no store" in cli("artifacts", "ls", "--store", tmp_path / "none", status=2)
    assert "\x1b" not in cli("data", "\x1b[2J.jsonl", status=2)


def test_plan_from_any_table(cli, tmp_path):
    pl.DataFrame({"problem_id": range(24), "successes": [0] * 20 + [1, 3, 9, 16], "samples": 16}).write_parquet(
        tmp_path / "t"
    )
    command = "plan", "--table", tmp_path / "t", "--store", tmp_path / "store", "--json"
    online, plan = (cli(*command, *own)["plan"] for own in ((), ("--set", "plan.strategy=sgpo")))
    assert (plan["trivial"], plan["unsolved"]) == (online["trivial"], online["unsolved"]) == (1, 20)
    assert [(p["group_size"], p["learnable"], p["unsolved"]) for p in online["phases"]] == [(4, 4, 20)]
    assert [(p["group_size"], p["learnable"], p["unsolved"]) for p in plan["phases"]] == [
        (2, 1, 2),
        (4, 1, 2),
        (8, 1, 2),
    ]


def test_artifacts(cli, recipe, finished):
    key = next(stage["key"] for stage in run(recipe, finished, "plan.alpha=0.5")["stages"] if stage["name"] == "plan")
    store = ["--store", finished]
    assert "train-epoch1-g8" in cli("artifacts", "ls", *store)
    shown = cli("artifacts", "show", key[:8], *store, "--json")
    assert shown["why"] == ["plan.alpha: 0.1 → 0.5"]
    assert {"profile", "samples", "problems"} <= {row["kind"] for row in shown["lineage"]}
    assert "plan.alpha: 0.1 → 0.5" in cli("artifacts", "show", f"plan/{key}", *store)
    assert "0 of" in cli("artifacts", "verify", *store)
    (finished / "plan" / key / "plan.parquet").unlink()
    assert "plan.parquet is missing" in cli("artifacts", "verify", *store, "--json", status=1)["damaged"][0]["fault"]
    assert "Would remove" in cli("artifacts", "gc", "--dry-run", "--keep-runs", 1, *store)


def test_export_merges_lora_and_trl_trains_on_the_plan(cli, recipe, finished, tmp_path):
    from datasets import load_dataset
    from peft import PeftModel
    from trl import GRPOConfig, GRPOTrainer

    arguments = [recipe, "--store", finished, "--set", "train.lora_rank=2"]
    assert "Run `sgpo train" in cli("export", *arguments, "--to", tmp_path / "model", status=2)
    result = run(recipe, finished, "train.lora_rank=2")
    cli("export", *arguments, "--to", tmp_path / "model")
    assert "exists already" in cli("export", *arguments, "--to", tmp_path / "model", status=2)
    card = (tmp_path / "model" / "README.md").read_text()
    assert f"{result['scores'][-1]['avg']:.3f}" in card
    assert Path(result["model"]).name in card
    assert str(recipe.parent) not in card
    model, base = (AutoModelForCausalLM.from_pretrained(f) for f in (tmp_path / "model", recipe.with_name("model")))
    changed = {name for name, weight in base.state_dict().items() if not torch.equal(weight, model.state_dict()[name])}
    assert changed == {name for name in base.state_dict() if "_proj" in name}
    cli("export", *arguments, "--what", "adapter", "--to", tmp_path / "adapter")
    assert not list((tmp_path / "model").glob("adapter*")) and not list((tmp_path / "adapter").glob("model*"))
    merged = PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), model.state_dict())
    assert "no adapter" in cli("export", *arguments[:3], "--what", "adapter", "--to", tmp_path / "none", status=2)
    (tmp_path / "link").symlink_to(tmp_path / "elsewhere")
    assert "exists already" in cli("export", *arguments, "--what", "table", "--to", tmp_path / "link", status=2)

    assert cli("export", *arguments, "--what", "table", "--to", tmp_path / "table.parquet", "--json")["rows"] == 82
    cli("export", *arguments, "--what", "plan", "--to", tmp_path / "plan.parquet")
    rows = load_dataset("parquet", data_files=str(tmp_path / "plan.parquet"), cache_dir=tmp_path / "cache")["train"]
    assert len(rows) == sum(phase["learnable"] + phase["unsolved"] for phase in result["plan"]["phases"])
    assert rows[0]["reward_model"]["ground_truth"] == rows[0]["answer"] == rows[0]["prompt"][0]["content"][-1]
    tokenizer, graded = AutoTokenizer.from_pretrained(tmp_path / "model"), []
    tokenizer.chat_template = "{{ messages[-1].content }}"

    def reward(completions, answer, **_):
        graded.extend(float(chat[0]["content"] == gold) for chat, gold in zip(completions, answer, strict=True))
        return graded[-len(answer) :]

    options = {"use_cpu": True, "bf16": False, "max_steps": 1, "max_completion_length": 3, "save_strategy": "no"}
    config = GRPOConfig(str(tmp_path / "trl"), per_device_train_batch_size=64, report_to="none", **options)
    GRPOTrainer(model, reward, config, rows, processing_class=tokenizer).train()
    assert len(graded) == 64
    assert 0 < sum(graded) < 64


def test_doctor(cli, recipe, tmp_path):
    result = cli("doctor", recipe, "--smoke", "--store", tmp_path / "store", "--json")
    assert [check["check"] for check in result["checks"] if check["ok"]] == [
        "versions", "devices", "model", "verifier", "disk", "data", "memory", "weights", "smoke",
    ]  # fmt: skip
    assert not list(tmp_path.iterdir())
    bad = ["--set", "data.train=nowhere.csv", "--set", "resources.gpus=99"]
    result = cli("doctor", recipe, *bad, "--store", tmp_path, "--json", status=1)
    assert {check["check"] for check in result["checks"] if not check["ok"]} == {"devices", "data", "memory", "weights"}


def test_text_stays_text_in_markdown():
    markdown = Table("t", ["a"], [["<img src=x> | [link](x) `a` *b*\n# c"]]).markdown()
    assert markdown.splitlines()[4] == r"| \<img src=x\> \| \[link\]\(x\) \`a\` \*b\* \# c |"


def test_text_that_the_terminal_cannot_encode_is_printed_as_escapes(tmp_path):
    (file := tmp_path / "rows.jsonl").write_text('{"problem": "Count the caf\\u00e9s.", "answer": "4"}')
    assert r"Count the caf\xe9s." in sgpo("data", file, env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout
