"""The flows with Python's own objects, in a real Jupyter kernel."""

import ast
import json
import os
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from threading import Lock

import numpy as np
import polars as pl
import pytest
from jupyter_client.manager import start_new_kernel

from sgpo_core.commands.python_values import overrides_from
from sgpo_core.config.load import load_settings
from sgpo_core.config.titles import title_of
from sgpo_core.errors import InputError
from sgpo_core.store.store import Store

CELLS = """
import enum, functools, json, re, xml.etree.ElementTree
from dataclasses import dataclass
import polars as pl
from sgpo.flows.pipeline import full_pipeline
import helper

@dataclass
class Rule:
    digits: set

class Size(enum.Enum):
    ONE = 1

RULE, NUMBER = Rule({"7", "8", "9"}), re.compile(r"\\d")

@functools.cache
def is_high(text):
    assert xml.etree.ElementTree.fromstring("<a/>").tag == "a" and Size(1) is Size.ONE
    return bool(NUMBER.fullmatch(text)) and text in RULE.digits

def high(completions, log_metric, **kwargs):
    log_metric("size", sum(map(len, completions)) / len(completions))
    return [helper.number(is_high(str(own))) for own in completions]

def train(data, **more):
    own = {"plan.strategy": "grpo", "plan": {"group_size": 4}, "train.max_steps": 2, "eval.samples": 2}
    result = full_pipeline(RECIPE, train_data=data, reward=high, overrides=own | more)
    return [stage["name"] for stage in result["stages"] if not stage["cached"]], result["steps"]

rows = [{"problem": f"?{number}", "answer": number % 10} for number in range(101, 150, 3)]
"""


@contextmanager
def kernel(folder, env):
    manager, client = start_new_kernel(cwd=str(folder), env=env, startup_timeout=120)

    def execute(code, expression="None"):
        outputs = []
        reply = client.execute_interactive(
            code, user_expressions={"it": f"json.dumps({expression})"}, output_hook=outputs.append, timeout=300
        )
        assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
        printed = "".join(
            own["content"].get("text") or own["content"].get("data", {}).get("text/plain", "") for own in outputs
        )
        return json.loads(ast.literal_eval(reply["content"]["user_expressions"]["it"]["data"]["text/plain"])), printed

    try:
        yield execute
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_notebook_trains_on_its_rows_and_its_function(recipe, tmp_path, prefect_api):
    (tmp_path / "helper.py").write_text("def number(right):\n    return float(right)\n")
    env = prefect_api | {name: str(tmp_path / "jupyter") for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR")}
    with kernel(tmp_path, env | {"PYTHONHASHSEED": "1"}) as execute:
        execute(f"RECIPE = {str(recipe)!r}\n{CELLS}")
        (made, steps), printed = execute("result = train(rows)", "result")
        assert "train-epoch1-g4" in made and [row["step"] for row in steps] == [1, 2]
        assert all(0 < row["metric/size"] <= 3 and 0 < row["reward"] < 1 for row in steps)
        for line in ("step 1: reward", "held-out avg@2 is", "train-epoch1-g4: made in", " plan/"):
            assert printed.count(line) == 1 + ("held-out" in line), printed
        # A global that the function reads through another is a part of it.
        (made, _), _ = execute("RULE.digits.add('6'); result = train(rows)", "result")
        assert "train-epoch1-g4" in made and "problems-train" not in made

    with kernel(tmp_path, env | {"PYTHONHASHSEED": "2"}) as execute:
        execute(f"RECIPE = {str(recipe)!r}\n\n\n{CELLS}")
        (made, again), _ = execute("result = train(pl.DataFrame(rows))", "result")
        assert (made, again) == ([], steps)
        (tmp_path / "helper.py").write_text("def number(right):\n    return float(not right)\n")
        # Prefect refuses parameters of over 512 KB.
        (made, flipped), _ = execute("result = train(rows * 2000)", "result")
        assert flipped[0]["reward"] == 1 - steps[0]["reward"]


def test_every_kind_of_table_gives_the_same_file(tmp_path):
    import datasets
    import pandas
    import pyarrow

    rows = [{"problem": "=1+1 é", "answer": "2", "nums": [1, 2]}, {"problem": "b", "answer": None, "nums": [3]}]
    shuffled = datasets.Dataset.from_list(rows[::-1]).select([1, 0]).with_format("numpy", ["nums"], True)
    frames = pl.DataFrame(rows), pl.LazyFrame(rows), pandas.DataFrame(rows), pyarrow.Table.from_pylist(rows)
    [override] = {
        own for table in (rows, iter(rows), *frames) for own in overrides_from({"data.train": table}, Store(tmp_path))
    }
    [other] = overrides_from({"data.train": shuffled}, Store(tmp_path))
    for own in (override, other):
        assert [*map(json.loads, Path(own.partition("=")[2]).read_text().splitlines())] == rows


def test_overrides_take_python_values(tmp_path):
    text, rows = 'a "b"\n{problem}\n', [{"problem": "a", "answer": 1}]
    values = {"prompt": {"template": text, "system": "none"}, "train.lr": np.float32(0.5), "train.max_steps": None}
    values |= {
        "model": Path("2026"),
        "name": "7",
        "data.eval": [rows, "b.csv", {"path": Path("c.csv")}, {"path": rows}],
    }
    values |= {
        "sampling.stop": ("\n",),
        "seed": np.int64(3),
        "reward.functions": [{"function": partial(round), "weight": 2}],
    }
    own = load_settings("demo", ["train.max_steps=3", *overrides_from(values, Store(tmp_path))])
    assert (own.prompt.template, own.prompt.system, own.train.lr, own.train.max_steps) == (text, "none", 0.5, None)
    assert (own.model, own.name, own.sampling.stop, own.seed) == ("2026", "7", ("\n",), 3)
    assert [Path(each.path).name for each in own.data.eval_sources()] == [
        "eval.jsonl",
        "b.csv",
        "c.csv",
        "eval-2.jsonl",
    ]
    assert [(each.label, each.weight) for each in own.reward.functions] == [("round", 2)]


def test_what_cannot_be_stored_is_named(tmp_path):
    key, running = "sk-" + "a1" * 12, (own for own in [Lock()])
    refused = {
        "holds an API key": {"reward.verifier": lambda completion, gold: key},
        "cannot be sent to another process": {"reward.verifier": lambda completion, gold: running},
        "Row 2 of data.train": {"data.train": [{"problem": "a"}, {"problem": os}]},
        "one split's rows": {"data.train": {"train": [], "test": []}},
    }
    for why, values in refused.items():
        with pytest.raises(InputError, match=why):
            overrides_from(values, Store(tmp_path))
    assert not list(tmp_path.glob("given/*")) and not list(tmp_path.glob("scratch/*"))


def test_a_function_is_known_by_all_that_it_holds_and_holds_no_environment(tmp_path, monkeypatch):
    def stored(rules, source="next(iter(rules))"):
        namespace = {"__name__": "__main__", "rules": rules, "environ": os.environ}
        exec(f"def first(completion, gold):\n    return environ.get('A') or {source}", namespace)
        [override] = overrides_from({"reward.verifier": namespace["first"]}, Store(tmp_path))
        return title_of("demo", [override])

    monkeypatch.setenv("MY_PASSWORD", "hunter2")
    kinds = {1: 0, 0: 0}, {0: 0, 1: 0}, {0, 1}, frozenset({0, 1}), [0, 1], "01", b"01", np.arange(2), np.arange(2.0)
    titles = [*map(stored, kinds), stored([0, 1], "max(rules)")]
    assert len(set(titles)) == len(titles) and stored([0, 1]) == titles[4]
    assert not any(b"hunter2" in file.read_bytes() for file in tmp_path.rglob("*.pickle"))


def test_a_frames_missing_values_are_null(tmp_path):
    import pandas

    frame = pandas.DataFrame({"problem": ["a"], "when": [pandas.NaT], "answer": [np.nan]})
    [override] = overrides_from({"data.train": frame}, Store(tmp_path))
    assert json.loads(Path(override.partition("=")[2]).read_text()) == {"problem": "a", "when": None, "answer": None}
