"""The runs that a release and today's code both make, and the files that they read."""

import json
import shutil
import tarfile
from dataclasses import dataclass

OBJECTIVES = ("dapo", "grpo", "dr_grpo", "rloo", "gspo", "cispo", "rft", "ppo")


@dataclass(frozen=True)
class Case:
    command: str
    """It also makes the stages before its own. `run` is rare, since its report takes longer than all the rest."""
    settings: tuple[str, ...]
    """Their paths are relative to the folder that `save_inputs` fills."""


def uniform(*settings, command="train"):
    return Case(command, ("plan.strategy=grpo", "plan.group_size=4", "train.max_steps=4", *settings))


# The cases share a store. Those that would otherwise share a phase have seeds of their own, so that order is no matter.
CASES = {
    "sgpo": Case("run", ()),
    "grpo": uniform(command="evaluate"),
    "dapo": uniform("plan.strategy=dapo"),
    "adaptive": uniform("plan.strategy=adaptive", "plan.group_size=16"),
    # Clipping acts from a batch's second update on.
    **{
        f"objective-{name}": uniform(f"train.objective={name}", "train.updates_per_batch=2", "train.max_steps=2")
        for name in OBJECTIVES
    },
    "stale": uniform("train.max_staleness=1", "resources.samplers=0"),
    "lora": Case("evaluate", ("train.lora_rank=4",)),
    "regularised": uniform("train.kl=0.1", "train.entropy=0.01", "train.weight_decay=0.1", "train.warmup_steps=3"),
    "shaped": uniform("reward.length_weight=0.3", "reward.length_by_ease=true", "reward.overlong_tokens=2"),
    "reward-model": uniform("reward.model=judge", "reward.model_weight=0.1"),
    "math": Case("evaluate", ("reward.verifier=math", "train.max_steps=2")),
    "erring": uniform("reward.verifier=verifier.py:erring", "reward.max_failure_share=0.5", command="evaluate"),
    "choice": Case(
        "evaluate",
        ("reward.verifier=choice", "model=letters", "data.train=letters-train.jsonl", "data.eval=letters-test.jsonl"),
    ),
    "eval-every": uniform("eval.every=2", "seed=1", command="evaluate"),
    "reprofile": Case("train", ("plan.reprofile=true", "plan.epochs=2", "train.batch_prompts=8", "seed=2")),
    "sft": Case("evaluate", ("sft.before=pairs.jsonl", "sft.after=pairs.jsonl", "sft.lr=1e-3", "train.max_steps=2")),
    "distill": Case("distill", ("distill.samples=4", "sft.lr=1e-3", "sft.batch_pairs=8")),
    "compare": Case("compare", ("train.max_steps=2", "seed=3")),
}
COMPARED = "sgpo,grpo"
FLOW_CASES = ("distill", "compare")
"""Today's code makes these through its Prefect flows, since the tests' `run` does not reach them."""

KILLED = {
    "in-profile": ("sgpo", "profile"),
    **{f"in-{case}": (case, "train") for case in ("sgpo", "dapo", "adaptive", "lora")},
}
"""The case, and the part of it in which the release is killed."""
EVERY_STEP = "checkpoints.every_seconds=0"

RECIPE = """
model = "model"
data = { train = "train.jsonl", eval = ["test.jsonl"], limit = 40 }
prompt.template = "{problem}"
sampling.max_tokens = 3
reward = { verifier = "verifier.py:same", extract = "lenient" }
train = { lr = 1e-3, batch_prompts = 4 }
eval = { samples = 4, top_p = 0.95 }
resources = { gpus = 0, shard_problems = 16, grading_workers = 1 }
"""
VERIFIER = """
def same(completion, gold):
    return completion == gold


def high(completion, gold):
    return completion in ("7", "8", "9")


def erring(completion, gold):
    if completion == "7":
        raise ValueError(completion)
    return completion == gold
"""


def save_inputs(folder, archive):
    """The model comes from an archive, since one trained here would have other bytes, and keys, on each processor."""
    import torch
    from transformers import AutoModelForSequenceClassification

    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
    shutil.rmtree(folder / "store")
    (folder / "tiny.toml").write_text(RECIPE)
    (folder / "verifier.py").write_text(VERIFIER)
    pairs = [{"prompt": f"?{n}", "completion": str(n % 10)} for n in range(101, 1000, 23)]
    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))

    # The same task and weights, with the letters A to J in place of the digits.
    letters = str.maketrans("0123456789", "ABCDEFGHIJ")
    for name in ("train.jsonl", "test.jsonl"):
        (folder / f"letters-{name}").write_text((folder / name).read_text().translate(letters))
    file = shutil.copytree(folder / "model", folder / "letters") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    tokenizer["model"]["vocab"] = {token.translate(letters): n for token, n in tokenizer["model"]["vocab"].items()}
    file.write_text(json.dumps(tokenizer))

    torch.manual_seed(0)
    judge = AutoModelForSequenceClassification.from_pretrained(folder / "model", num_labels=1)
    judge.save_pretrained(shutil.copytree(folder / "model", folder / "judge"))
