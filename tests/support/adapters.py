"""How much of a small LoRA update shows in a sampler's log-probs."""

import torch

from sgpo_core.rollout.sampler import Decoding, Request
from sgpo_core.training.options import UpdateOptions
from support.plain import awkward_groups, plain_model, plain_table
from support.ranks import sample_on, saved

RANK = 32


def share_of_an_update(engines, folder, scratch, lr, samples=16):
    """The slope of the sampler's changes over the exact ones, which averages bfloat16's rounding noise out."""
    groups = awkward_groups()
    prompts = sorted({(*g.prompt, *r.tokens[:n]) for g in groups for r in g.rollouts for n in range(len(r.tokens))})
    requests = [Request(prompt, range(samples * i, samples * (i + 1))) for i, prompt in enumerate(prompts)]

    def logprobs(model):
        sampled = {(r.request, r.tokens[0]): r.logprobs[0] for r in sample_on(engines, requests, Decoding(1, ()))}
        return sampled, torch.cat([plain_table(model, prompt, [0]).detach() for prompt in prompts])

    model = plain_model(folder).bfloat16().float()
    engines.start_training(UpdateOptions(lr=lr, max_tokens=8, lora_rank=RANK), None, 0)
    before, exact_before = logprobs(model)
    engines.update(groups, 1)
    engines.sync(1)
    model.load_state_dict(saved(engines, scratch), strict=False)
    after, exact_after = logprobs(model)
    both = sorted(before.keys() & after.keys())
    exact = torch.stack([exact_after[place] - exact_before[place] for place in both])
    return float(exact @ torch.tensor([after[place] - before[place] for place in both]) / (exact @ exact))
