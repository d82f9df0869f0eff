"""Decode passes and rollouts a second at G = 2, in lock-step and on both schedules, beside the estimate's passes.

These are real runs on shared devices. The model is small and random, so that a pass costs about the same for few rows
as for many, as on a GPU. Each of its tokens is about as likely as the stop token, which gives lengths a long tail. The
rate is too low to change a token, so every schedule draws the same rollouts.

For vLLM: `.venv-vllm/bin/python benchmarks/schedules.py resources.sampler=vllm`.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from common import HASH_VERIFIER, quietly, steps_of
from study.task import character_tokenizer
from transformers import AutoModelForCausalLM, LlamaConfig, set_seed

from sgpo_core.commands.estimate import brief_estimate
from sgpo_core.commands.profile import profile
from sgpo_core.commands.run import run
from sgpo_core.config.load import load_settings
from sgpo_core.store.store import Store

STEPS, PROMPTS = 90, 16
SCHEDULES = {
    "lock-step": [],
    "blocks": ["train.max_staleness=8"],
    "continuous": ["train.max_staleness=8", "train.continuous=true"],
}


def prepare(folder):
    set_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokenizer = character_tokenizer("0123456789+-=|")
    ids = {"vocab_size": 50, "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    config = LlamaConfig(**shape, **ids, num_key_value_heads=1)
    for part in (AutoModelForCausalLM.from_config(config), tokenizer):
        part.save_pretrained(folder / "model")
    rows = (json.dumps({"problem": f"{number}+1=", "answer": str(number + 1)}) for number in range(STEPS * PROMPTS))
    (folder / "train.jsonl").write_text("\n".join(rows))
    (folder / "verifier.py").write_text(HASH_VERIFIER)
    return [
        *(f"model={folder / 'model'}", f"data.train={folder / 'train.jsonl'}", "data.limit=none", "data.eval=[]"),
        *("prompt.system=none", "sampling.max_tokens=400", f"reward.verifier={folder / 'verifier.py'}:passes"),
        *("reward.grade_cut_off=true", "plan.epochs=1", "plan.group_size=2", f"train.batch_prompts={PROMPTS}"),
        "resources.draft_tokens=0",
        *("train.lr=1e-12", "resources.gpus=0", "resources.samplers=0", "resources.micro_batch_tokens=4096"),
    ]


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        shared, store = [*prepare(Path(scratch)), *sys.argv[1:]], Store(Path(scratch, "store"))
        # The estimate reads its lengths from a profile, whose samples are not those of training.
        profile(quietly(store.root), load_settings("demo", shared))
        print(
            "| schedule | tokens | passes | fewer by | estimate's error | sampling, s | rollouts a second | faster by |"
        )
        for name, own in SCHEDULES.items():
            settings = load_settings("demo", [*shared, "plan.strategy=grpo", *own])
            [predicted] = [stage["decode_passes"] for stage in brief_estimate(settings, store)["stages"]]
            total = steps_of(run(quietly(store.root), settings)).sum().row(0, named=True)
            passes, rate = total["decode_passes"], total["rollouts"] / total["seconds"]
            if not own:
                first = passes, rate
            counts = f"{total['tokens']:,} | {passes:,} | {first[0] / passes:.1f} | {predicted / passes - 1:+.0%}"
            speed = f"{total['seconds_sample']:.1f} | {rate:.1f} | {rate / first[1]:.2f}"
            print(f"| {name} | {counts} | {speed} |", flush=True)
