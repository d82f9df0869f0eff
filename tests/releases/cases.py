"""The runs that each release made, and the files that they read."""

import json
import shutil
import sys
import tarfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

OBJECTIVES = ("dapo", "grpo", "dr_grpo", "rloo", "gspo", "cispo", "rft", "ppo")


@dataclass(frozen=True)
class Case:
    command: str
    """It also makes the stages before its own."""
    settings: tuple[str, ...]
    """Their paths are relative to the folder that `save_inputs` fills."""


def uniform(*settings, command="train"):
    return Case(command, ("plan.strategy=grpo", "plan.group_size=4", "train.max_steps=4", *settings))


# The cases share a store. Those that would otherwise share a phase have seeds of their own, so that order is no matter.
CASES = {
    "sgpo": Case("run", ()),
    "grpo": uniform(command="run"),
    "dapo": uniform("plan.strategy=dapo"),
    "adaptive": uniform("plan.strategy=adaptive", "plan.group_size=16"),
    # Clipping acts from a batch's second update on.
    **{
        f"objective-{name}": uniform(f"train.objective={name}", "train.updates_per_batch=2", "train.max_steps=2")
        for name in OBJECTIVES
    },
    "stale": uniform("train.max_staleness=1", "resources.samplers=0"),
    "lora": Case("run", ("train.lora_rank=4",)),
    "regularised": uniform("train.kl=0.1", "train.entropy=0.01", "train.weight_decay=0.1", "train.warmup_steps=3"),
    "shaped": uniform("reward.length_weight=0.3", "reward.length_by_ease=true", "reward.overlong_tokens=2"),
    "reward-model": uniform("reward.model=judge", "reward.model_weight=0.1"),
    "math": Case("run", ("reward.verifier=math", "train.max_steps=2")),
    "erring": uniform("reward.verifier=verifier.py:erring", "reward.max_failure_share=0.5", command="run"),
    "choice": Case(
        "run",
        ("reward.verifier=choice", "model=letters", "data.train=letters-train.jsonl", "data.eval=letters-test.jsonl"),
    ),
    "eval-every": uniform("eval.every=2", "seed=1", command="run"),
    "reprofile": Case("train", ("plan.reprofile=true", "plan.epochs=2", "train.batch_prompts=8", "seed=2")),
    "sft": Case("run", ("sft.before=pairs.jsonl", "sft.after=pairs.jsonl", "sft.lr=1e-3", "train.max_steps=2")),
    "distill": Case("distill", ("distill.samples=4", "sft.lr=1e-3", "sft.batch_pairs=8")),
    "compare": Case("compare", ("train.max_steps=2", "seed=3")),
}
LATER_CASES = {
    **{name: uniform(f"plan.strategy={name}", "plan.epochs=2", "data.limit=12") for name in ("knapsack", "greso")},
    "frugal": Case("run", ("plan.strategy=frugal", "plan.profiled=8")),
    **{f"objective-{name}": uniform(f"train.objective={name}") for name in ("m2po", "masked_grpo", "pos_neg")},
    "own-plan": Case("train", ("plan.strategy=verifier.py:hardest",)),
    "falling": uniform("train.lr_schedule=cosine", "train.mini_batches=2"),
    "stale-dapo": uniform("plan.strategy=dapo", "train.max_staleness=2", "resources.samplers=0"),
    "best": uniform("eval.every=1", "train.lr=3e-2", "seed=4", "name=best", command="run"),
    "sources": uniform('data.train=["train.jsonl", {path="more.jsonl", weight=2}]', command="run"),
    "functions": uniform('reward.functions=["verifier.py:high"]'),
    "episodes": uniform("environment.factory=verifier.py:Game", "reward.verifier=environment", command="run"),
    "merge": Case("merge", ("merge.alpha=0.5",)),
}
RELEASES = {"d0ce4de": CASES, "17ae40e": CASES | LATER_CASES}
"""The cases of each release, which has a folder here with the script that makes one."""

KILLED = {"in-profile": ("sgpo", "profile"), "in-training": ("sgpo", "train")}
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


def hardest(table):
    return table.sort("pass_rate", "problem_id").tail(12).select("problem_id", group_size=4)

class Game:
    def reset(self, answer, **row):
        self.gold = answer

    def get_reward(self):
        return float(self.gold in "02468")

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

    more = [{"problem": f"?{n}", "answer": str(n % 10)} for n in range(102, 200, 11)]
    (folder / "more.jsonl").write_text("".join(json.dumps(row) + "\n" for row in more))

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


def arithmetic():
    """What decides the last bits of a result."""
    import torch

    lines = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    processor = sorted({line for line in lines if line.startswith(("model", "cpu family"))})
    return repr([processor, torch.backends.cpu.get_cpu_capability(), version("torch"), version("transformers")])
