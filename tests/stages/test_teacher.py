"""Whole runs with a teacher."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from sgpo_core.commands.doctor import examine
from sgpo_core.commands.estimate import brief_estimate
from sgpo_core.config.load import load_settings
from sgpo_core.config.strategies import STRATEGIES
from sgpo_core.cost.shape import read_shape
from sgpo_core.errors import InputError
from sgpo_core.store.store import Store
from support.episodes import chat_tokenizer
from support.runs import Heard, all_steps, dry, final_weights, made, run, scores, session
from support.tiny import CHARACTERS, EOS, save_model

ALONE = ("plan.strategy=grpo", "plan.group_size=1")


def save_expert(folder):
    """It is wider than the tiny recipe's model, and knows the answers."""
    model = AutoModelForCausalLM.from_pretrained(save_model(folder, hidden_size=96, initializer_range=0.02))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(60):
        digits, ends = torch.randint(10, (64, 3)), torch.tensor([[CHARACTERS.index("?"), EOS]] * 64)
        tokens = torch.column_stack([ends[:, 0], digits, digits[:, 2], ends[:, 1]])
        model(tokens, labels=tokens.masked_fill(torch.arange(6) < 4, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


@pytest.fixture
def expert(once):
    return once("expert", save_expert)


def test_a_teacher_teaches_without_a_verifier_or_golds(recipe, expert, tmp_path):
    (bare := tmp_path / "bare.jsonl").write_text("".join(f'{{"problem": "?{n}"}}\n' for n in range(100, 1000, 11)))
    (own := tmp_path / "own.toml").write_text(recipe.read_text().replace('plan.strategy = "sgpo"\n', ""))
    benchmark = f"data.eval={{path='{recipe.with_name('test.jsonl')}', reward={{verifier='math'}}}}"
    overrides = f"teacher.model={expert}", "reward.verifier=none", f"data.train={bare}", "plan.epochs=6"
    result = run(own, tmp_path / "store", *overrides, benchmark)
    steps = all_steps(result)
    assert scores(result)["final"] > scores(result)["base"] + 0.15 and "no_signal" not in result
    assert steps["teacher_kl"].tail(20).mean() < 0.7 * steps["teacher_kl"].head(20).mean()
    assert (steps["rollouts"] == steps["prompts"]).all() and steps["accuracy"].is_null().all()
    with pytest.raises(InputError, match="needs a verifier"):
        run(own, tmp_path / "store", *overrides)


@pytest.mark.parametrize(
    "more",
    [
        *([f"plan.strategy={name}"] for name in STRATEGIES),
        ["plan.strategy=grpo", "train.lora_rank=2", "train.kl=0.1", "train.mini_batches=2"],
        ["plan.strategy=online", "train.max_staleness=2", "resources.samplers=0"],
        ["plan.strategy=grpo", "train.objective=ppo", "train.max_staleness=1", "train.continuous=true"],
    ],
    ids=" ".join,
)
def test_unsolved_groups_are_taught_under_any_strategy_and_schedule(recipe, expert, tmp_path, more):
    own = f"teacher.model={expert}", "teacher.problems=unsolved", "train.max_steps=3", "data.eval=[]"
    steps = all_steps(run(recipe, tmp_path, *own, "resources.samplers=0", *more))
    assert 0 < steps["taught_tokens"].sum() < steps["tokens"].sum() and steps["teacher_kl"].mean() > 0


def test_episodes_are_taught(caller, tmp_path):
    teacher = shutil.copytree(caller / "model", tmp_path / "teacher")
    own = f"teacher.model={teacher}", *ALONE, "train.max_steps=1", "data.eval=[]"
    [step] = all_steps(run(caller / "caller.toml", tmp_path / "store", *own)).to_dicts()
    assert step["tool_calls"] > 0 and step["taught_tokens"] == step["tokens"]
    assert step["teacher_kl"] == pytest.approx(0, abs=1e-5), "the teacher is a copy of the policy"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], ("grpo", 1, 0.1)),
        (["plan.cooling=1", "plan.group_size=4"], ("grpo", 4, 0.1)),
        (["reward.length_weight=0.1"], ("grpo", 8, 0.1)),
        (["teacher.problems=unsolved"], ("online", 4, 1)),
        (["plan.strategy=sgpo"], ("sgpo", 8, 0.1)),
    ],
)
def test_a_teacher_does_without_groups_unless_the_recipe_asks_for_rewards(overrides, expected):
    settings = load_settings("demo", ["teacher.model=a/b", *overrides])
    assert (settings.plan.strategy, settings.plan.group_size, settings.plan.alpha) == expected
    assert type(settings).model_validate(settings.model_dump(mode="json")) == settings


def test_a_model_that_solves_nothing_is_taught_rather_than_refused(recipe, expert, tmp_path):
    (tmp_path / "never.py").write_text("def right(completion, gold):\n    return False\n")
    own = "plan.strategy=online", f"reward.verifier={tmp_path / 'never.py'}:right", "data.eval=[]", "train.max_steps=1"
    with pytest.raises(InputError, match="nothing to learn"):
        run(recipe, tmp_path / "store", *own)
    result = run(recipe, tmp_path / "store", *own, f"teacher.model={expert}")
    assert all_steps(result)["grad_norm"].item() > 0 and "no_signal" not in result


def test_the_teachers_passes_are_in_the_ledger_and_the_estimate(recipe, expert, tmp_path):
    """A step's first update is not yet in its samples, so two teachers differ only in their own FLOPs."""
    teachers, ledgers, estimates = (expert, recipe.with_name("model")), [], []
    for teacher in teachers:
        own = f"teacher.model={teacher}", *ALONE, "train.max_steps=1", "data.eval=[]"
        ledgers.append(run(recipe, tmp_path, *own)["flops"]["executed"])
        estimates.append(brief_estimate(load_settings(str(recipe), own), Store(tmp_path))["flops"]["executed"])
    larger, smaller = (read_shape(str(own)).per_token for own in teachers)
    tokens = (ledgers[0] - ledgers[1]) / (larger - smaller)
    assert 8 * 3 < tokens < 8 * 6, "eight answers of about two tokens, to prompts of four that share a prefix"
    assert estimates[0] - estimates[1] == pytest.approx(ledgers[0] - ledgers[1], rel=0.35)


def test_a_finished_run_teaches_by_its_name_and_is_known_by_its_weights(recipe, finished, tmp_path):
    teacher = run(recipe, finished, "name=first")["model"]
    taught = run(recipe, finished, "teacher.model=first", *ALONE, "train.max_steps=2")
    copy = shutil.copytree(teacher, tmp_path / "copy")
    again = run(recipe, finished, f"teacher.model={copy}", *ALONE, "train.max_steps=2")
    assert made(again) <= {"report"} and final_weights(again) == final_weights(taught)
    assert dry(recipe, finished, "teacher.model=first", *ALONE)["estimate"]["memory"]["teacher"] > 0
    checks = examine(session(finished), session(finished, recipe=str(recipe)).settings(["teacher.model=first"]))
    assert all(check["ok"] for check in checks)
    session(finished, heard := Heard(), recipe=str(recipe)).settings(["teacher.model=frist"])
    assert "Did you mean 'first'" in heard.messages[0]


def test_a_teacher_that_cannot_score_the_policy_is_refused_before_any_sample(recipe, expert, tmp_path):
    chat_tokenizer().save_pretrained(other := shutil.copytree(expert, tmp_path / "other"))
    config = shutil.copytree(expert, tmp_path / "short") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 64}))
    for teacher, why in ((other, "another tokenizer.*sgpo distill"), (config.parent, "reads 64 tokens")):
        with pytest.raises(InputError, match=why):
            run(recipe, tmp_path / "store", f"teacher.model={teacher}")
    assert not Store(tmp_path / "store").keys("shard")


@pytest.mark.parametrize(
    ("overrides", "why"),
    [
        (["teacher.weight=2"], "needs teacher.model"),
        (["reward.verifier=none", "data.eval=[]"], "nothing to learn from"),
        (["teacher.model=a/b", "reward.verifier=none", "data.eval=[]"], "needs a verifier"),
        (["teacher.model=a/b", "teacher.server=http://127.0.0.1:9", "sampling.temperature=0.5"], "temperature of 1"),
        (["teacher.model=a/b", "teacher.server=http://me:secret@127.0.0.1:9"], "holds a key"),
    ],
)
def test_settings_that_make_no_sense(recipe, overrides, why):
    with pytest.raises(InputError, match=why):
        load_settings(str(recipe), overrides)
