"""Profiling speed in useful tokens a second, beside `transformers.generate` and vLLM.

A useful token is one up to and including a sample's stop token. Each side draws 8 samples a prompt at temperature 1,
after a short warm-up. vLLM is measured where `make test-vllm` has built its environment.
"""

import os
import sys
from pathlib import Path
from time import perf_counter

from common import GSM8K, measure, model_folder, report, token_ids, workload

PROMPTS, GROUP = {"demo": 64, "gsm8k": 8}, 8
VLLM_PYTHON = Path(__file__).parents[1] / ".venv-vllm/bin/python"


def ours(folder, eos):
    from sgpo_core.config.defaults import DRAFT_TOKENS
    from sgpo_core.engines.layout import Base, Layout
    from sgpo_core.engines.local import LocalEngines
    from sgpo_core.rollout.sample_queue import sample_all
    from sgpo_core.rollout.sampler import Decoding, Request, sample_seeds

    engines = LocalEngines(Layout(draft_tokens=DRAFT_TOKENS), Base(folder, 8192), "cpu")

    def sample(prompts, max_tokens):
        requests = [Request(p, sample_seeds(0, "profile", 0, str(n), range(GROUP))) for n, p in enumerate(prompts)]
        groups = sample_all(engines.queue, requests, Decoding(max_tokens, (eos,)))
        return sum(len(rollout.tokens) for group in groups for rollout in group)

    return sample


def generate(folder, eos):
    import torch
    from torch.nn.utils.rnn import pad_sequence
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    torch.manual_seed(0)

    def sample(prompts, max_tokens):
        useful = 0
        for start in range(0, len(prompts), 32):
            rows = [torch.tensor(prompt) for prompt in prompts[start : start + 32]]
            ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
            options = {"do_sample": True, "top_k": 0, "num_return_sequences": GROUP, "max_new_tokens": max_tokens}
            new = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), **options)[:, ids.shape[1] :]
            useful += int(((new == eos).cumsum(1) - (new == eos).long() == 0).sum())
        return useful

    return sample


def vllm(folder, eos):
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "RANK": "0", "LOCAL_RANK": "0"}
    import tempfile

    import torch
    from vllm import LLM, SamplingParams

    # With a process group in place, vLLM opens no port of its own.
    torch.distributed.init_process_group("gloo", init_method=f"file://{tempfile.mkdtemp()}/start", rank=0, world_size=1)
    options = {"enforce_eager": True, "kv_cache_memory_bytes": 2**32, "generation_config": "vllm", "max_model_len": 512}
    llm = LLM(folder, dtype="float32", distributed_executor_backend="external_launcher", **options)

    def sample(prompts, max_tokens):
        parameters = SamplingParams(n=GROUP, max_tokens=max_tokens, detokenize=False)
        outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], parameters, use_tqdm=False)
        return sum(len(completion.token_ids) for output in outputs for completion in output.outputs)

    return sample


def one_side(side):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_folder())
    sample, rates = side(model_folder(), tokenizer.eos_token_id), {}
    sample([[5, 6, 7]], 2)
    for task in PROMPTS if GSM8K.exists() else ["demo"]:
        chats, _, max_tokens = workload(task, PROMPTS[task])
        prompts, started = token_ids(tokenizer, chats), perf_counter()
        rates[task] = sample(prompts, max_tokens) / (perf_counter() - started)
    report(**rates)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        one_side({"ours": ours, "generate": generate, "vllm": vllm}[sys.argv[1]])
    else:
        own, peers = measure(__file__, "ours"), {"generate": measure(__file__, "generate")}
        if VLLM_PYTHON.exists():
            peers["vLLM"] = measure(__file__, "vllm", python=VLLM_PYTHON)
        for name, rate in own.items():
            others = ", ".join(f"{peer} {rates[name]:.0f} ({rate / rates[name]:.2f}x)" for peer, rates in peers.items())
            print(f"{name}, useful tokens a second: sgpo {rate:.0f}, {others}")
