"""An unknown setting names the right one, also where it comes from TRL or verl."""

import ast
import re
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

import pytest

from sgpo_core.config.load import load_settings, setting_fields
from sgpo_core.config.other_trainers import EQUIVALENTS
from sgpo_core.errors import InputError

ROWS = list(chain(*EQUIVALENTS.values()))
KNOWN = dict(setting_fields())


def refusal(*overrides, recipe=None):
    with pytest.raises(InputError) as error:
        load_settings(recipe, overrides)
    return str(error.value)


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("num_generations", "plan.group_size"),
        ("train.num_generations", "plan.group_size"),
        ("grpo.beta", "train.kl"),
        ("--learning-rate", "train.lr"),
        ("+actor_rollout_ref.rollout.n", "plan.group_size"),
        ("rollout.n", "plan.group_size"),
        ("sampling.n", "plan.group_size"),
        ("rollout.val_kwargs.n", "eval.samples"),
        ("val_kwargs.temperature", "eval.temperature"),
        ("kl_loss_coef", "train.kl"),
        ("train.total_epochs", "plan.epochs"),
        ("model.path", "model"),
        ("sft.learning_rate", "sft.lr"),
        ("eval.max_completion_length", "eval.max_tokens"),
        ("eval.num_generations", "eval.samples"),
        ("num_generation", "plan.group_size"),
        ("lr", "train.lr"),
        ("stf.lr", "sft.lr"),
        ("eval.max_token", "eval.max_tokens"),
        ("train.group_size", "plan.group_size"),
        ("Plan.Alpha", "plan.alpha"),
    ],
)
def test_a_name_leads_to_its_setting(key, meant):
    assert refusal(f"{key}=1").startswith(f"Unknown setting {key}. Did you mean {meant}?")


def test_every_name_in_the_table_leads_to_its_own_row():
    for row in ROWS:
        for name in {*row.trl.split(), *row.verl.split()} - KNOWN.keys():
            message = refusal(f"{name}=1")
            assert (f"Did you mean {row.setting}?" if row.setting else "sgpo has no setting for") in message, name
            assert row.note.replace("`", "") in message


@pytest.mark.parametrize("key", ["zzz", "train.colour", "lora_dropout", "actor_rollout_ref.rollout.mode"])
def test_nothing_far_fetched_is_suggested(key):
    assert "Did you mean" not in (message := refusal(f"{key}=1")) and "docs/settings.md" in message


def test_a_pasted_configuration_gets_a_line_for_each_setting(tmp_path):
    (tmp_path / "r.toml").write_text(
        "chat_template_kwargs = {enable_thinking = false}\n[actor_rollout_ref]\nrollout.n = 8\nactor.optim.lr = 1e-6\n"
        "[data]\ntrain_files = 'a.parquet'"
    )
    assert dict(
        re.findall(r"(?m)^Unknown setting (\S+)\. Did you mean (\S+)\?", refusal(recipe=str(tmp_path / "r.toml")))
    ) == {
        "chat_template_kwargs": "prompt.template_args",
        "actor_rollout_ref.rollout.n": "plan.group_size",
        "actor_rollout_ref.actor.optim.lr": "train.lr",
        "data.train_files": "data.train",
    }


def test_the_table_names_only_settings_that_exist():
    noted = (key for row in ROWS for key in re.findall(r"`((?!file\.)[a-z]+\.[a-z_]+)", row.note))
    named = {re.sub(r"(?<=resources\.vllm)\..*", "", row.setting) for row in ROWS if row.setting}
    assert {*named, *noted} - KNOWN.keys() == set()


def test_trl_has_the_names_that_the_table_gives_it():
    """Its source is read, since importing the trainer takes many seconds."""
    trl, transformers = (Path(find_spec(name).origin).parent for name in ("trl", "transformers"))
    files = [trl / "trainer" / f"{name}.py" for name in ("grpo_config", "model_config", "grpo_trainer")]
    names = {"max_prompt_length", "warmup_ratio"}  # Older releases had these, and many scripts still do.
    for file in (*files, trl / "scripts" / "utils.py", transformers / "training_args.py"):
        classes = (node for node in ast.parse(file.read_bytes()).body if isinstance(node, ast.ClassDef))
        for node in chain(*(each.body for each in classes)):
            if isinstance(node, ast.AnnAssign):
                names.add(node.target.id)
            elif isinstance(node, ast.FunctionDef) and node.name in ("__init__", "train"):
                names |= {argument.arg for argument in node.args.args}
    assert {name for row in ROWS for name in row.trl.split()} - names == set()


def test_the_docs_show_the_table():
    def cell(names):
        return ", ".join(f"`{name}`" for name in names.replace("actor_rollout_ref.", "").split())

    page = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text()
    shown = [line for line in page.splitlines() if line.startswith("|") and not line.startswith(("| TRL |", "|---"))]
    assert shown == [f"| {cell(r.trl)} | {cell(r.verl)} | {cell(r.setting) or 'none'} | {r.note} |" for r in ROWS]


def test_the_docs_examples_hold(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text()
    assert f"sgpo: {refusal('learning_rate=1e-6')}\n" in page
    (tmp_path / "r.toml").write_text(re.search(r"(?s)```toml\n(.*?)```", page)[1])
    assert load_settings(str(tmp_path / "r.toml")).train.objective == "grpo"
