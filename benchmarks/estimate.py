"""Predicted against measured time and peak memory, for three real runs on this machine's CPU.

    python benchmarks/estimate.py

Each run has a fresh process, a randomly initialised model and a verifier that passes answers by their hash. The
estimate calibrates itself and reads the run's profile for buckets and lengths, but none of the run's timings.
Measured time is the ledger's: sampling, scoring, updates and syncs, without start-up. Memory is the peak resident
size of the process that holds the model.
"""

import json
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from common import Silent

from sgpo_core.config.load import load_settings
from sgpo_core.store.store import Store

# Family, (layers, width, heads, key heads, feed-forward width, vocabulary), problems, prompt tokens, settings.
RUNS = {
    "deep, short answers": ("llama", (12, 384, 6, 2, 1024, 8192), 120, 16, ["sampling.max_tokens=16"]),
    "narrow, long answers": ("llama", (4, 256, 4, 2, 768, 4096), 40, 32, ["sampling.max_tokens=192"]),
    "wide, KL, checkpointing": (
        "qwen3",
        (4, 768, 12, 4, 2048, 8192),
        24,
        24,
        ["sampling.max_tokens=24", "train.kl=0.01", "resources.activation_checkpointing=true"],
    ),
}
SIZES = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads intermediate_size vocab_size"
VERIFIER = """
from zlib import crc32

def passes(completion, gold):
    return crc32(completion.encode()) % 10 < int(gold)
"""


def prepare(folder: Path, name: str) -> list[str]:
    """Writes the model, the problems and the verifier. Returns the run's settings."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    family, sizes, problems, prompt_tokens, own = RUNS[name]
    vocabulary, limit = sizes[-1], load_settings(None, own).sampling.max_tokens
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **dict(zip(SIZES.split(), sizes, strict=True)), head_dim=64)
    model = AutoModelForCausalLM.from_config(config)
    # With this many stop tokens, a random model's answers end at all lengths up to the limit.
    model.generation_config.eos_token_id = list(range(vocabulary // limit))
    model.save_pretrained(folder / "model")
    words = [chr(0x4E00 + index) for index in range(vocabulary)]
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token=words[0]).save_pretrained(folder / "model")
    for file, count in (("train", problems), ("test", 2)):
        prompts = torch.randint(1, vocabulary, (count, prompt_tokens)).tolist()
        rows = ({"problem": "".join(words[i] for i in ids), "answer": str(n % 7)} for n, ids in enumerate(prompts))
        (folder / f"{file}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "verifier.py").write_text(VERIFIER)
    paths = {"model": "model", "data.train": "train.jsonl", "data.eval": "test.jsonl"}
    paths["reward.verifier"] = "verifier.py:passes"
    common = ["prompt.template={problem}", "reward.grade_cut_off=true", "train.batch_prompts=8", "resources.gpus=0"]
    # A random model's nucleus is most of its vocabulary, which top-p would have to sort. A trained model's is not.
    common.append("eval.top_p=1.0")
    return [*(f"{key}={folder / path}" for key, path in paths.items()), *common, *own]


def measure(overrides: list[str], store: Path) -> tuple[dict[str, float], float]:
    from sgpo_core.commands.run import run_command
    from sgpo_core.stages.dag import Pipeline
    from sgpo_core.stages.stage import make

    result = run_command(Pipeline(load_settings(None, overrides), Store(store), Silent(), make), "run")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {part["part"]: part["device_seconds"] for part in result["ledger"]}, peak


def predict(overrides: list[str], store: Path) -> tuple[dict[str, float], float]:
    from sgpo_core.commands.estimate import full_estimate

    estimate = full_estimate(load_settings(None, overrides), Store(store), "local")
    assert estimate["profile_cached"]
    profile, *phases, evaluation = (stage["seconds"] for stage in estimate["stages"])
    return {"profile": profile, "train": sum(phases), "evaluate": evaluation}, estimate["peak_memory"]


def prepare_all(root: Path) -> dict[str, list[str]]:
    return {name: prepare(root / str(number), name) for number, name in enumerate(RUNS)}


def in_fresh_process(job: Any, *arguments: object) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(job, *arguments).result()


def main() -> None:
    with TemporaryDirectory() as root:
        runs = in_fresh_process(prepare_all, Path(root))
        print("| run | figure | predicted | measured | error |\n|---|---|---|---|---|")
        for number, (name, overrides) in enumerate(runs.items()):
            store = Path(root) / f"store-{number}"
            measured, peak = in_fresh_process(measure, overrides, store)
            predicted, predicted_peak = in_fresh_process(predict, overrides, store)
            rows = [(f"{part}, s", predicted[part], measured[part]) for part in measured]
            rows.append(("**time, s**", sum(predicted.values()), sum(measured.values())))
            rows.append(("**peak memory, MiB**", predicted_peak / 2**20, peak / 2**20))
            for figure, guess, truth in rows:
                print(f"| {name} | {figure} | {guess:.1f} | {truth:.1f} | {guess / truth - 1:+.0%} |", flush=True)


if __name__ == "__main__":
    main()
