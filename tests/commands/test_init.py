"""`sgpo init` writes a recipe that suits the file and the hardware, and that runs."""

import json
import random
import tomllib
from dataclasses import replace
from pathlib import Path
from string import ascii_lowercase

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sgpo.flows.cli import main
from sgpo_core.commands import estimate, recipe_choices
from sgpo_core.commands.init import write_recipe
from sgpo_core.config.load import load_settings
from sgpo_core.config.recipe_text import recipe_text
from sgpo_core.engines import host
from sgpo_core.errors import InputError
from sgpo_core.estimate import cluster
from sgpo_core.estimate.cluster import GIB, PRESETS
from sgpo_core.estimate.published import MODELS
from sgpo_core.store.store import Store
from support.runs import run, scores

SMALL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """An empty working folder on a machine that has no GPUs, until a test gives it some."""

    def have(count, gib=80, missing=()):
        for module in (cluster, estimate):
            monkeypatch.setattr(module, "local_gpus", lambda: [replace(PRESETS["h100"], memory=gib * GIB)] * count)
        monkeypatch.setattr(host, "find_spec", lambda name: None if name in missing else True)

    monkeypatch.chdir(tmp_path)
    for faults in ("_driver_faults", "_memory_faults"):
        monkeypatch.setattr(host, faults, lambda layout: ())
    monkeypatch.setattr(recipe_choices, "CPU_MODEL", SMALL)
    have(0)
    return have


def story(n):
    rng = random.Random(n)
    return " ".join("".join(rng.choices(ascii_lowercase, k=6)) for _ in range(8))


def sums(n):
    return {"question": story(n), "answer": n}


def written(row, *overrides, count=40, file="rows.jsonl", model=None, to="recipe.toml"):
    Path(file).write_text("\n".join(json.dumps(row(n)) for n in range(count)))
    result = write_recipe(file, Path(to), model, overrides)
    return load_settings(to), " ".join(result["notes"])


def test_the_command_writes_a_recipe_that_trains_and_is_scored(recipe, capsys):
    own = ["--set", "prompt.template={problem}", "--set", "sampling.max_tokens=3", "--set", "train.max_steps=2"]
    arguments = ["init", str(recipe.parent / "train.jsonl"), "--model", str(recipe.parent / "model"), *own]
    assert main([*arguments, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["next"][-1] == "sgpo run recipe.toml"
    assert [path.name for path in Path().iterdir()] == ["recipe.toml"]
    assert scores(run("recipe.toml", Path("store"))).keys() == {"base", "final"}


@pytest.mark.parametrize(
    ("row", "verifier"),
    [
        (sums, "math"),
        (lambda n: {"question": story(n), "answer": f"First we add them all up, as usual.\n#### {n}"}, "math"),
        (lambda n: {"question": story(n), "answer": ["1", str(n + 2)]}, "math"),
        (lambda n: sums(n) | {"test": "yes"}, "math"),
        (lambda n: {"question": story(n), "answer": "abe"[n % 3]}, "math"),
        (lambda n: {"question": story(n), "choices": ["x", "y", "z"], "answer": n % 3}, "choice"),
        (lambda n: {"question": f"{story(n)}\n(A) x (B) y", "answer": "AB"[n % 2]}, "choice"),
        (lambda n: {"problem": story(n), "tests": [{"input": "1", "output": "2"}]}, "code"),
        (lambda n: {"problem": f"Write f. {story(n)}", "tests": "assert f(1) == 2", "solution": "f = abs"}, "code"),
    ],
)
def test_the_verifier_suits_the_rows(row, verifier):
    settings, _ = written(row)
    assert (settings.reward.verifier, settings.data.eval) == (verifier, ("holdout:0.2",))


def test_no_recipe_shows_a_program_its_tests():
    def row(n):
        tests = {"entry_point": "twice", "test": f"def check(candidate):\n    assert candidate({n}) == {2 * n}"}
        return {"prompt": f"{story(n)}\n>>> twice({n})\n{2 * n}", "description": story(n), **tests}

    assert written(row)[0].data.problem_column == ("description",)
    with pytest.raises(InputError, match=r"quote all their tests.*data\.problem_column"):
        written(lambda n: {name: own for name, own in row(n).items() if name != "description"}, to="b.toml")


@pytest.mark.parametrize(
    ("gold", "cause"),
    [
        ({}, "no gold answers and no tests. Its columns are: 'prompt'"),
        ({"answer": ""}, "no gold answers"),
        ({"answer": "The sky is blue because the air scatters short waves."}, "sentences or objects"),
        ({"answer": {"city": "Turin", "count": 2}}, "sentences or objects"),
    ],
)
def test_rows_without_a_usable_gold_get_advice_that_works(gold, cause):
    def row(n):
        return {"prompt": story(n), **gold}

    with pytest.raises(InputError, match=rf"(?s){cause}.*reward.verifier=FILE.py:NAME"):
        written(row)
    assert not Path("recipe.toml").exists()
    judge = "reward.judge={url='http://127.0.0.1:1/v1', model='m', rubric='{completion}'}"
    assert written(row, "reward.verifier=judge", judge)[0].prompt.template == "{problem}"


def test_where_nothing_can_be_held_out_there_is_no_benchmark():
    settings, notes = written(sums, count=6)
    assert settings.data.eval == () and "too few" in notes


@pytest.mark.parametrize(
    ("gpus", "gib", "missing", "model", "expected"),
    [
        (0, 0, (), None, (SMALL, None, 256, None)),
        (1, 80, (), None, ("Qwen/Qwen3-4B-Instruct-2507", 32, 1024, None)),
        (1, 80, ("peft",), None, ("Qwen/Qwen2.5-1.5B-Instruct", None, 1024, None)),
        (1, 16, (), None, ("Qwen/Qwen2.5-1.5B-Instruct", 32, 1024, None)),
        (8, 80, (), None, ("Qwen/Qwen3-4B-Instruct-2507", None, 2048, None)),
        (8, 80, ("deepspeed",), None, ("Qwen/Qwen3-4B-Instruct-2507", 32, 1024, 1)),
        (1, 80, (), "Qwen/Qwen2.5-Math-7B", ("Qwen/Qwen2.5-Math-7B", 32, 1024, None)),
    ],
)
def test_the_model_and_its_sizes_fit_the_hardware(machine, gpus, gib, missing, model, expected):
    machine(gpus, gib, missing)
    own, _ = written(sums, model=model)
    assert (own.model, own.train.lora_rank, own.sampling.max_tokens, own.resources.gpus) == expected
    assert estimate.brief_estimate(own, Store(Path("store")))["fits"]


def test_answers_leave_a_short_context_room_for_the_prompt():
    Path("config.json").write_text(json.dumps(MODELS[SMALL] | {"max_position_embeddings": 200}))
    assert written(sums, model=".")[0].sampling.max_tokens == 100


def test_the_users_settings_go_before_ours(machine):
    machine(8)
    own = ["resources.gpus=0", "train.lr=3e-4", "data.limit=none", "data.eval=[]", "train.mini_batches=16"]
    settings, _ = written(lambda n: {"ask": story(n), "answer": n}, "data.problem_column=ask", *own, count=200)
    assert (settings.model, settings.train.lr, settings.data.limit, settings.data.eval) == (SMALL, 3e-4, None, ())


@pytest.mark.parametrize(
    ("overrides", "model", "cause"),
    [
        (["num_generations=4"], None, "Did you mean plan.group_size"),
        (["data.train=other.jsonl"], None, "leave out --set data.train"),
        (["model=a/b"], "c/d", "two models"),
        (["sampling.max_tokens=9000"], None, "cannot fit the context"),
        (["resources.offload=true"], None, "resources.offload needs"),
        (["reward.verifier=gone.py:f"], None, "gone.py"),
        ([], "./gone", "not a folder"),
        (["prompt.system=\udcff"], None, "(?i)unicode"),
    ],
)
def test_a_recipe_that_would_not_run_is_not_written(overrides, model, cause):
    with pytest.raises(InputError, match=cause):
        written(sums, *overrides, model=model)
    assert not Path("recipe.toml").exists()


def test_a_model_that_cannot_fit_is_refused(machine):
    machine(1, 8)
    with pytest.raises(InputError, match="not to fit on 1 × H100 with 8 GiB"):
        written(sums, model="Qwen/Qwen2.5-Math-7B")


def test_no_file_is_overwritten():
    Path("mine.toml").write_text("mine")
    Path("link.toml").symlink_to("nowhere")
    for name, cause in {"mine.toml": "exists", "link.toml": "exists", "mine.toml/a.toml": "Cannot write"}.items():
        with pytest.raises(InputError, match=cause):
            written(sums, to=name)
    assert Path("mine.toml").read_text() == "mine" and not Path("nowhere").exists()


def test_a_recipe_in_another_folder_still_finds_its_oddly_named_file():
    name = 'it\'s "ü\\b"\nseed = 5 #.jsonl'
    settings, _ = written(sums, file=name, to="recipes/a.toml")
    assert (settings.data.train, settings.seed) == (str(Path(name).absolute()), 0)


@given(st.text(st.characters(exclude_categories=["Cs"]) | st.sampled_from("\"'\\\n\r\x1b\x7f#")))
def test_any_text_stays_text(text):
    values = {"model": text, "data": {"where": {text: [text, 1e-5, True]}}}
    assert tomllib.loads(recipe_text(values, {"model": text}, text)) == values


@pytest.mark.parametrize("way", ["agent", "teacher"])
def test_rows_without_golds_suit_an_agent_or_a_teacher(recipe, way):
    Path("rows.jsonl").write_text("".join(f'{{"problem": "?{number}"}}\n' for number in range(100, 1000, 7)))
    Path("own.py").write_text("def play(base_url, api_key, row): ...\n")
    model = str(recipe.with_name("model"))
    own = {"agent": ["environment.agent=own.py:play"], "teacher": [f"teacher.model={model}", "reward.verifier=none"]}
    write_recipe("rows.jsonl", Path("recipe.toml"), model, own[way])
    settings = load_settings("recipe.toml")
    assert settings.reward.chose("verifier") == (way == "teacher") and bool(settings.data.eval) == (way == "agent")
