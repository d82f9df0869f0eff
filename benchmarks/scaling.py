"""A step's time and memory at ten times the batch, and at ten times the length.

The model has SmolLM2-135M's width and vocabulary, but 4 layers and random weights, so that the long case takes a
minute. No sample stops early, and every group is mixed.
"""

import sys
import tempfile
from time import perf_counter

from common import measure, model_folder, peak_gb, report

CASES = {"usual": (4, 32, 32), "10x batch": (40, 32, 32), "10x length": (4, 320, 320)}
"""Prompts, prompt tokens and answer tokens."""
GROUP = 8


def save_model(folder):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(model_folder(), num_hidden_layers=4)
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)


def one_case(folder, prompts, prompt_tokens, max_tokens):
    import random

    from sgpo_core.config.resources import ResourceSettings
    from sgpo_core.engines.hardware import choose_layout
    from sgpo_core.engines.layout import Base
    from sgpo_core.engines.local import LocalEngines
    from sgpo_core.rollout.sample_queue import sample_all
    from sgpo_core.rollout.sampler import Decoding, Request
    from sgpo_core.training.groups import Completion, Group
    from sgpo_core.training.options import UpdateOptions

    engines = LocalEngines(choose_layout(ResourceSettings(), 0, False), Base(folder, 8192), "cpu")
    engines.start_training(UpdateOptions(1e-6, max_tokens), None, 0)
    rng, wins = random.Random(0), [index % 2 == 0 for index in range(GROUP)]
    requests = [
        Request(rng.choices(range(1000), k=prompt_tokens), range(n * GROUP, (n + 1) * GROUP)) for n in range(prompts)
    ]
    started = perf_counter()
    drawn = sample_all(engines.queue, requests, Decoding(max_tokens, ()))
    sampled = perf_counter()
    drawn = [[Completion(own.tokens, own.logprobs) for own in group] for group in drawn]
    groups = [
        Group(str(n), request.prompt, drawn[n], list(map(float, wins)), wins) for n, request in enumerate(requests)
    ]
    engines.update(groups, 1)
    report(sample=sampled - started, update=perf_counter() - sampled, peak_gb=peak_gb())


if __name__ == "__main__":
    if len(sys.argv) > 1:
        one_case(sys.argv[1], *map(int, sys.argv[2:]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            save_model(scratch)
            for name, case in CASES.items():
                figures = measure(__file__, scratch, *case)
                print(
                    f"{name}: sampling {{sample:.1f}} s, update {{update:.1f}} s, {{peak_gb:.2f}} GB".format(**figures)
                )
