"""vLLM's drafter beside ours, on the same recorded answers: `.venv-vllm/bin/python benchmarks/drafts_vllm.py`.

Its kernels run in Triton's interpreter, which is slow, so it replays only the start of some answers. Its one corpus
holds seven earlier answers to each of the 30 problems, as if all were in one batch.
"""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

sys.path.insert(0, str(Path(sys.prefix, "supported")))
os.environ.update(VLLM_TARGET_DEVICE="cpu", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

import torch
from common import model_folder
from drafts import recorded
from transformers import AutoTokenizer

from sgpo_core.config.defaults import DRAFT_TOKENS
from sgpo_core.rollout.drafts import passes_to_draw, unspelled
from sgpo_core.rollout.vllm_drafts import Speculator, drafting_options

ANSWERS, TOKENS, CONTEXT = 12, 120, 1024


def speculator_over(states):
    own = {"suffix_decoding_max_tree_depth": 24, "suffix_decoding_max_cached_requests": 1}
    options = drafting_options(DRAFT_TOKENS)["speculative_config"] | own | {"enable_adaptive_verification": False}
    sizes = {
        "scheduler_config": SimpleNamespace(max_num_seqs=1),
        "model_config": SimpleNamespace(max_model_len=CONTEXT, get_vocab_size=lambda: 2**16),
    }
    return Speculator(
        SimpleNamespace(speculative_config=SimpleNamespace(**options), **sizes), torch.device("cpu"), states
    )


def start_request(speculator, earlier):
    parameters = SimpleNamespace(extra_args={"earlier": "".join(earlier)})
    speculator.add_request(0, SimpleNamespace(sampling_params=parameters))


def passes_in_vllm(speculator, states, prompt, answer):
    tokens, drawn, passes, one = prompt + answer, len(prompt) + 1, 1, torch.ones(1, dtype=torch.int32)
    states.all_token_ids.gpu[0, : len(tokens)] = torch.tensor(tokens)
    while drawn < len(tokens):
        states.total_len.gpu[0], last = drawn, torch.tensor([tokens[drawn - 1]])
        batch = SimpleNamespace(num_reqs=1, idx_mapping=one - 1)
        for guess in speculator.propose(batch, None, None, None, None, one, None, last, None, None, None)[0].tolist():
            if [guess] != tokens[drawn : drawn + 1]:
                break
            drawn += 1
        drawn, passes = drawn + 1, passes + 1
    return passes


if __name__ == "__main__":
    problems = recorded(100, AutoTokenizer.from_pretrained(model_folder()))
    lengths, tokens = (SimpleNamespace(gpu=torch.zeros(shape, dtype=torch.int32)) for shape in (1, (1, CONTEXT)))
    speculator = speculator_over(states := SimpleNamespace(total_len=lengths, all_token_ids=tokens))
    for _, _, *earlier in problems:
        start_request(speculator, earlier)
    plain = ours = theirs = 0
    for question, answer, *earlier in problems[:: len(problems) // ANSWERS][:ANSWERS]:
        own = passes_to_draw(answer := answer[: TOKENS + 1], question + "".join(earlier), (0, DRAFT_TOKENS))
        plain, ours = plain + own[0], ours + own[1]
        start_request(speculator, earlier)
        theirs += passes_in_vllm(speculator, states, *unspelled(question + answer))
    print(f"Tokens a pass over {plain:,} tokens: sgpo's drafter {plain / ours:.2f}, vLLM's {plain / theirs:.2f}")
