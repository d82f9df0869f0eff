"""Taking a model, a run or a profile out of the store."""

import base64
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from sgpo_core.commands.evaluate import evaluate_model, evaluate_run
from sgpo_core.config.code import SandboxSettings
from sgpo_core.modeling.model import ModelSpec, load_model, saved_buffers, saved_tensors
from sgpo_core.modeling.names import for_files
from sgpo_core.modeling.rounding import write_in_bfloat16
from sgpo_core.modeling.tensor_files import write_model
from sgpo_core.results.runs import find_run
from sgpo_core.store.digests import digest
from sgpo_core.store.store import Store
from support import runs
from support.runs import final_weights, made, run

TOKEN = "hf_" + "s3cret" * 6


def tensors(folder):
    return {name: own for file in Path(folder).glob("*.safetensors") for name, own in load_file(file).items()}


def test_a_run_opens_in_a_colleagues_store(recipe, finished, sgpo, tmp_path):
    own = "name=a", "eval.every=4", "train.lr=0.01", "trust_remote_code=true"
    result, theirs, folder = run(recipe, finished, *own), tmp_path / "theirs", tmp_path / "a"
    rollouts, best = (
        sgpo("rollouts", "a", "--limit", 0),
        sgpo("export", "--run", "a", "--checkpoint", "best", "--to", tmp_path / "best"),
    )
    sgpo("export", "--run", "a", "--what", "run", "--to", folder)
    weights = final_weights(result)
    shutil.rmtree(finished)
    assert not (folder / "optimizer").exists() and len(sgpo("runs", store=folder)["runs"]) == 1

    for _ in range(2):
        sgpo("import", folder, store=theirs)
    assert sgpo("artifacts", "gc", store=theirs)["removed"] == [] and sgpo("artifacts", "verify", store=theirs)["ok"]
    [listed] = sgpo("runs", store=theirs)["runs"]
    assert (listed["name"], listed["scores"], final_weights(listed)) == ("a", result["scores"], weights)
    assert sgpo("rollouts", "a", "--limit", 0, store=theirs) == rollouts
    assert sgpo("export", "--run", "a", "--what", "table", "--to", tmp_path / "t.csv", store=theirs)["rows"] == 82
    again = sgpo("export", "--run", "a", "--checkpoint", "best", "--to", tmp_path / "again", store=theirs)
    assert again["step"] == best["step"] and sgpo("report", "--run", "a", store=theirs)["gains"] == result["gains"]
    assert not json.loads((theirs / "runs" / f"{listed['id']}.json").read_text())["settings"]["trust_remote_code"]
    assert made(run(folder / "recipe.toml", theirs)) <= {"report"}


def test_a_run_brings_the_model_it_began_with_but_no_leave_to_run_code(recipe, finished, sgpo, tmp_path):
    run(recipe, finished, "name=a")
    open_box = "{isolate=false, command='env'}"
    benchmark = f"data.eval=[{{path='{recipe.with_name('test.jsonl')}', reward.sandbox={open_box}}}]"
    result = run(recipe, finished, "model=a", "name=b", "train.max_steps=1", benchmark, f"reward.sandbox={open_box}")
    sgpo("export", "--run", "b", "--what", "run", "--to", tmp_path / "b")
    shutil.rmtree(finished)
    sgpo("import", tmp_path / "b", store=(theirs := tmp_path / "theirs"))
    found = find_run(Store(theirs), "b")
    for source in (*found.settings.data.train_sources(), *found.settings.data.eval_sources()):
        assert found.settings.verifier_for(source).sandbox == SandboxSettings()
    assert evaluate_run(runs.session(theirs), found.settings, found)["scores"] == result["scores"]


def test_an_import_replaces_nothing_and_refuses_a_damaged_folder(recipe, finished, sgpo, tmp_path):
    theirs, folder = tmp_path / "theirs", tmp_path / "a"
    run(recipe, finished, "name=a")
    sgpo("export", recipe, "--set", "name=a", "--what", "run", "--to", folder)
    own = run(recipe, theirs, "name=a", "train.max_steps=1")
    assert "--set name=NAME" in sgpo("import", folder, store=theirs, status=2)
    assert "is no folder that" in sgpo("import", tmp_path / "none", store=theirs, status=2)

    def damaged(spoil):
        shutil.rmtree(copy := tmp_path / "copy", ignore_errors=True)
        spoil(next(shutil.copytree(folder, copy).glob("weights/*")))
        return sgpo("import", copy, "--set", "name=b", store=theirs, status=2)

    def leading_outside(weights):
        content = json.loads((weights / "manifest.json").read_text())
        del content["digest"]
        shutil.copy(weights / "config.json", weights.parent / "config.json")
        content["files"]["../config.json"] = content["files"]["config.json"]
        (weights / "manifest.json").write_text(json.dumps(content | {"digest": digest(content)}))

    assert "config.json was changed" in damaged(lambda weights: (weights / "config.json").write_text("{}"))
    assert "is missing" in damaged(lambda weights: (weights / "config.json").unlink())
    assert "lacks weights/" in damaged(shutil.rmtree) and "outside its artifact" in damaged(leading_outside)
    sgpo("import", folder, "--set", "name=b", store=theirs)
    listed = {row["name"]: row["model"] for row in sgpo("runs", store=theirs)["runs"]}
    assert listed.keys() == {"a", "b"} and listed["a"] == own["model"]


@pytest.mark.parametrize("strategy", ["sgpo", "online"])
def test_a_shared_profile_is_not_sampled_again(recipe, finished, sgpo, tmp_path, strategy):
    own = f"plan.strategy={strategy}", "train.max_steps=1"
    run(recipe, finished, *own, "name=a")
    sgpo("export", "--run", "a", "--what", "profile", "--to", tmp_path / "profile")
    assert not (tmp_path / "profile" / "weights").exists()
    sgpo("import", tmp_path / "profile", store=(theirs := tmp_path / "theirs"))
    assert sgpo("runs", store=theirs)["runs"] == [] == sgpo("artifacts", "gc", store=theirs)["removed"]
    elsewhere = shutil.copy(recipe.with_name("train.jsonl"), tmp_path / "train.jsonl")
    result = run(recipe, theirs, *own, "plan.alpha=0.5", f"data.train={elsewhere}")
    assert "plan" in made(result) and not {"profile-samples", "profile-table"} & made(result)


def test_a_model_is_exported_as_it_was_scored_unless_asked_otherwise(recipe, finished, sgpo, tmp_path):
    short = "plan.strategy=grpo", "train.max_steps=1", "eval.samples=4"
    cases = {
        "cpu": [],
        "half": ["resources.precision=bfloat16"],
        "lora": ["resources.precision=bfloat16", "train.lora_rank=4"],
    }
    stored = {name: run(recipe, finished, *short, f"name={name}", *own)["model"] for name, own in cases.items()}
    types = [sgpo("export", "--run", name, "--to", tmp_path / name)["dtype"] for name in cases]
    assert types == ["float32", "bfloat16", "float32"]
    opened = runs.session(finished, recipe=str(recipe))
    again = evaluate_model(opened, opened.settings([*short, *cases["half"], f"model={tmp_path / 'half'}"]))
    assert "evaluate-base-test-samples" in made(again)
    assert again["scores"][0]["pass_at"] == sgpo("runs")["runs"][2]["scores"][1]["pass_at"]
    sgpo("export", "--run", "cpu", "--dtype", "bfloat16", "--to", (rounded := tmp_path / "rounded"))
    whole = tensors(stored["cpu"])
    assert tensors(rounded).keys() == whole.keys()
    assert all(
        own.dtype == torch.bfloat16 and own.equal(whole[name].bfloat16()) for name, own in tensors(rounded).items()
    )
    assert AutoModelForCausalLM.from_pretrained(rounded).dtype == torch.bfloat16
    assert len({file.stat().st_mode for file in rounded.iterdir()}) == 1
    cards = [(tmp_path / name / "README.md").read_text() for name in ("rounded", "half")]
    assert ["rounded to bfloat16" in card for card in cards] == [True, False]


def test_rounding_spares_a_routers_bias(tiny, tmp_path):
    model = load_model(ModelSpec(str(tiny("glm4-moe"))))
    write_model(tmp_path, for_files(model.config.model_type, saved_tensors(model)))
    shutil.copy(tiny("glm4-moe") / "config.json", tmp_path)
    (rounded := tmp_path / "rounded").mkdir()
    write_in_bfloat16(tmp_path, rounded, False)
    exact = {name for name, own in tensors(rounded).items() if own.dtype == torch.float32}
    loaded = load_model(ModelSpec(str(tmp_path), precision="bfloat16"))
    assert exact == {name for name, own in saved_tensors(loaded) if own.dtype == torch.float32}
    assert exact >= {name for name, _ in saved_buffers(model)} != set()


@pytest.fixture
def hub():
    """It keeps what is pushed, by repository."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            path = self.path.partition("?")[0].split("/")
            name, status, reply = "/".join(path[3:5]), 200, {}
            if self.headers.get("Authorization") != f"Bearer {TOKEN}":
                status = 401
            elif path[-1] == "create":
                asked = json.loads(body)
                name = f"{asked['organization']}/{asked['name']}"
                server.repositories.setdefault(name, {"asked": asked, "files": {}})
                reply = {"url": f"{server.url}/{name}"}
            elif "tree" in path:
                reply = [
                    {"type": "file", "path": own, "size": 1, "oid": "0"} for own in server.repositories[name]["files"]
                ]
            elif "preupload" in path:
                files = json.loads(body)["files"]
                reply = {
                    "files": [{"path": own["path"], "uploadMode": "regular", "shouldIgnore": False} for own in files]
                }
            elif "commit" in path:
                files = [own["value"] for own in map(json.loads, body.splitlines()) if own["key"] == "file"]
                server.repositories[name]["files"] |= {own["path"]: base64.b64decode(own["content"]) for own in files}
                reply = {"commitUrl": f"{server.url}/{name}/commit/{'a' * 40}", "commitOid": "a" * 40}
            self.send_response(status)
            self.send_header("Content-Length", str(len(content := json.dumps(reply).encode())))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repositories, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_model_is_pushed_to_a_private_repository_and_overwrites_none(hub, recipe, finished, sgpo, tmp_path):
    env = os.environ | {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path / "hub"),
        "HF_TOKEN": TOKEN,
        "HF_HUB_OFFLINE": "0",
    }
    arguments = "export", recipe, "--store", finished, "--push", "us/mine"
    assert "HF_TOKEN" in runs.sgpo(*arguments, env=env | {"HF_TOKEN": "hf_other"}, status=2).stderr
    assert runs.sgpo_json(*arguments, env=env)["url"] == f"{hub.url}/us/mine"
    sgpo("export", recipe, "--to", tmp_path / "model")
    pushed = hub.repositories["us/mine"]
    assert pushed["files"] == {file.name: file.read_bytes() for file in (tmp_path / "model").iterdir()}
    assert pushed["asked"].get("visibility") == "private" or pushed["asked"].get("private") is True
    assert "never overwritten" in runs.sgpo(*arguments, env=env, status=2).stderr
    assert not list(finished.glob(".sgpo-push-*"))
