"""Checks the learner and the torch sampler in bfloat16 against float32, and measures them.

It needs only torch and transformers, and no network: the model has Qwen2.5-Math-1.5B's shape and random weights.
`--tiny --device cpu` tries the script itself on a machine without a GPU.
"""

import argparse
import gc
import random
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from time import perf_counter

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from sgpo_core.cost.shape import read_shape
from sgpo_core.modeling.model import ModelSpec, load_model
from sgpo_core.rollout.sampler import Decoding, Request
from sgpo_core.rollout.torch_sampler import TorchSampler
from sgpo_core.training.groups import Group
from sgpo_core.training.learner import Learner
from sgpo_core.training.options import MemoryOptions, UpdateOptions
from sgpo_core.training.torch_backend import TorchBackend

FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
FULL, TINY = (1536, 8960, 28, 12, 151936), (128, 256, 2, 4, 1000)
# Dense bfloat16, from the makers' data sheets, for the SXM cards.
PEAK_FLOPS = {"H100": 989e12, "H200": 989e12, "A100": 312e12}
GROUP = 8


class Recording(TorchBackend):
    def step(self, lr):
        self.gradient = torch.cat([parameter.grad.flatten().cpu() for parameter in self.module.parameters()])
        return super().step(lr)


def sample(spec, prompts, prompt_tokens, max_tokens):
    rng, wins = random.Random(0), [index % 2 == 0 for index in range(GROUP)]
    requests = [
        Request(rng.choices(range(1000), k=prompt_tokens), range(n * GROUP, (n + 1) * GROUP)) for n in range(prompts)
    ]
    sampler = TorchSampler(load_model(spec))
    list(sampler.sample(requests[:1], Decoding(2, ())))
    drawn, seconds = timed(lambda: list(sampler.sample(requests, Decoding(max_tokens, ()))))
    groups = [
        Group(str(n), request.prompt, [r for r in drawn if r.request == n], list(map(float, wins)), wins)
        for n, request in enumerate(requests)
    ]
    return groups, seconds


def learner(spec, backend):
    memory = MemoryOptions(16384, activation_checkpointing=True)
    return Learner(load_model(spec, torch.float32), spec, UpdateOptions(1e-6, 1024), memory, backend)


def timed(work):
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    started, result = perf_counter(), work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return result, perf_counter() - started


def check(exact, half):
    groups, _ = sample(half, 2, 24, 32)
    gradients, gaps = [], []
    for spec in (exact, half):
        trained = learner(spec, Recording)
        gaps.append(trained.update(groups, 1).metrics["logprob_gap"])
        gradients.append(trained._backend.gradient.double())
        del trained
    cosine = float(torch.cosine_similarity(*gradients, dim=0))
    print(
        f"bfloat16 sampler's mean log-prob gap: {gaps[0]:.4f} to the float32 learner, {gaps[1]:.4f} to the bfloat16 one"
    )
    print(f"cosine of the bfloat16 and float32 gradients: {cosine:.4f}")
    return max(gaps) < 0.05 and cosine > 0.99


def measure(spec, prompts, prompt_tokens, max_tokens):
    shape = read_shape(spec.folder)
    card = torch.cuda.get_device_name() if spec.device == "cuda" else spec.device
    peak = next((flops for name, flops in PEAK_FLOPS.items() if name in card), None)

    def show(part, tokens, flops, seconds):
        share = f", {flops / seconds / peak:.1%} of peak" if peak else ""
        memory = f", peak memory {torch.cuda.max_memory_allocated() / 1e9:.1f} GB" if spec.device == "cuda" else ""
        print(f"{card}, {part}: {tokens / seconds:,.0f} tokens/s, {flops / seconds / 1e12:.3g} TFLOP/s{share}{memory}")

    groups, seconds = sample(spec, prompts, prompt_tokens, max_tokens)
    tokens = prompts * GROUP * max_tokens
    show("sampler", tokens, sum(shape.flops(r.work) for group in groups for r in group.rollouts), seconds)
    trained = learner(spec, TorchBackend)
    trained.update(groups[:1], 1)
    update, seconds = timed(lambda: trained.update(groups, 2))
    show("learner", tokens, shape.flops(update.work), seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("There is no CUDA device.")
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        sizes = dict(zip(FIELDS, TINY if options.tiny else FULL, strict=True))
        config = Qwen2Config(**sizes, num_key_value_heads=2, tie_word_embeddings=True, max_position_embeddings=4096)
        with torch.device(options.device):
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        float32 = ModelSpec(folder, options.device)
        bfloat16 = replace(float32, precision="bfloat16")
        agrees = check(float32, bfloat16)
        measure(bfloat16, *((2, 16, 16) if options.tiny else (32, 128, 1024)))
    sys.exit(0 if agrees else "bfloat16 and float32 disagree.")
