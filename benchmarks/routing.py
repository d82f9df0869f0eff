"""How often a mixture's sampler and learner pick different experts in bfloat16, and what that does to the log-probs.

The learner also scores the same answers with the sampler's experts forced on it, which leaves only the other rounding.
"""

import sys

import torch
from common import token_ids, workload
from torch.overrides import TorchFunctionMode
from transformers import AutoTokenizer

from sgpo_core.modeling.model import ModelSpec, load_model
from sgpo_core.rollout.sample_queue import LocalQueue, sample_all
from sgpo_core.rollout.sampler import Decoding, Request
from sgpo_core.rollout.torch_sampler import TorchSampler
from sgpo_core.stages.model_source import find_model
from sgpo_core.training.options import UpdateOptions
from sgpo_core.training.packing import Example
from sgpo_core.training.policy import Policy

MODEL, PROMPTS = "ibm-granite/granite-3.1-1b-a400m-instruct", 12


class Routing(TorchFunctionMode):
    """Records each router's choice, which is a model's only use of `topk`, or replaces it."""

    def __init__(self, forced=()):
        super().__init__()
        self.chosen, self._forced = [], iter(forced)

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if function not in (torch.topk, torch.Tensor.topk):
            return result
        self.chosen.append(experts := next(self._forced, result.indices))
        return torch.return_types.topk((arguments[0].gather(-1, experts), experts))


@torch.no_grad()
def compare(policy, prompt, seed, decoding):
    """For each token of an answer: the layers that differ, and its gaps under each side's experts."""
    with Routing() as sampling:
        [[rollout]] = sample_all(LocalQueue(TorchSampler(policy.model)), [Request(prompt, [seed])], decoding)

    def gaps(routing):
        with routing:
            scores = policy([Example(prompt, rollout.tokens, [], 0, 0, 0)], torch.device("cpu"))
        return scores.logprobs - torch.tensor(rollout.logprobs)

    own = gaps(learning := Routing())
    layers = len(learning.chosen)
    sampled = [torch.cat(sampling.chosen[layer::layers]) for layer in range(layers)]
    differs = (torch.stack(sampled).sort().values != torch.stack(learning.chosen).sort().values).any(-1)
    return differs.T[len(prompt) - 1 :], own, gaps(Routing(sampled))


if __name__ == "__main__":
    folder = find_model(sys.argv[1] if sys.argv[1:] else MODEL).with_weights()
    tokenizer, (chats, _, max_tokens) = AutoTokenizer.from_pretrained(folder), workload("gsm8k", PROMPTS)
    policy = Policy(load_model(ModelSpec(folder, precision="bfloat16")), 1.0)
    policy.find_logit_rule()
    decoding = Decoding(max_tokens, (tokenizer.eos_token_id,))
    answers = [compare(policy, prompt, seed, decoding) for seed, prompt in enumerate(token_ids(tokenizer, chats))]
    differs, *gaps = map(torch.cat, zip(*answers, strict=True))
    print(f"Of {len(differs):,} tokens, {differs.any(1).float().mean():.1%} get other experts in some layer.")
    print(f"That is {differs.float().mean():.1%} of all choices.")
    for name, gap in zip(("its own", "the sampler's"), gaps, strict=True):
        weights = gap.exp()
        print(
            f"With {name} experts, the learner's log-probs differ by {gap.abs().mean():.4f} on average. The importance "
            f"weights are {weights.min():.2f} to {weights.max():.2f}, {(weights > UpdateOptions.importance_cap).sum()} "
            f"are capped, and the effective sample size is {weights.mean() ** 2 / weights.square().mean():.4f}."
        )
