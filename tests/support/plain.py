"""The plain computations that the fast paths are held to. They use transformers' own eager forward pass."""

import random
from dataclasses import replace

import torch
import transformers

from sgpo_core.training.groups import Completion, Group
from support.tiny import EOS

# Longer than a block of vLLM's prefix cache.
LONG_PROMPT = random.Random(0).choices(range(10), k=300)


def plain_model(folder):
    """As the class that its config names."""
    named = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    return named.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32).eval()


def plain_table(model, prompt, completion, temperature=1.0):
    """Log-probs [completion tokens, vocabulary]."""
    logits = model(torch.tensor([[*prompt, *completion]])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)


def plain_logprobs(model, prompt, completion, temperature=1.0):
    return plain_table(model, prompt, completion, temperature)[range(len(completion)), completion]


def logprob_gap(rollouts, model, temperature=0.7):
    """The largest, for rollouts of LONG_PROMPT."""
    pairs = ((plain_logprobs(model, LONG_PROMPT, r.tokens, temperature), torch.tensor(r.logprobs)) for r in rollouts)
    return max((plain - own).abs().max().item() for plain, own in pairs)


def written(rollout):
    return torch.tensor(rollout.mask or [True] * len(rollout.tokens))


def with_tools(groups):
    """Every other rollout has tokens that the policy did not write, at its start, middle or end."""
    rng = random.Random(0)

    def masked(rollout):
        mask = [rng.random() < 0.6 for _ in rollout.tokens]
        mask[rng.randrange(len(mask))] = True
        return Completion(rollout.tokens, [p * own for p, own in zip(rollout.logprobs, mask, strict=True)], mask)

    return [replace(g, rollouts=[r if i % 2 else masked(r) for i, r in enumerate(g.rollouts)]) for g in groups]


def padded_dapo_loss(model, groups, temperature=1.0):
    """One padded batch of every rollout, those with no advantage too."""
    rows = []
    for group in groups:
        rewards = torch.tensor(group.rewards)
        advantages = ((rewards - rewards.mean()) / rewards.std(correction=0)).nan_to_num()
        rows += [(group.prompt, r, a) for r, a in zip(group.rollouts, advantages, strict=True)]
    width = max(len(prompt) + len(rollout.tokens) for prompt, rollout, _ in rows)
    ids, real, scored, sampled = (torch.zeros(len(rows), width, dtype=kind) for kind in (int, int, bool, torch.float32))
    for row, (prompt, rollout, _) in enumerate(rows):
        start, end = len(prompt), len(prompt) + len(rollout.tokens)
        ids[row, :end], real[row, :end] = torch.tensor([*prompt, *rollout.tokens]), 1
        scored[row, start:end], sampled[row, start:end] = written(rollout), torch.tensor(rollout.logprobs)
    table = (model(ids, attention_mask=real).logits[:, :-1] / temperature).log_softmax(-1)
    logprobs = table.gather(2, ids[:, 1:, None])[..., 0]
    ratio, advantage = (logprobs - logprobs.detach()).exp(), torch.stack([row[2] for row in rows])[:, None]
    importance = (logprobs.detach() - sampled[:, 1:]).exp().clamp(max=2)
    losses = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage) * importance
    return (losses * scored[:, 1:]).sum() / scored.sum()


def group(prompt, completions, rewards, logprobs=None):
    logprobs = logprobs or [[-2.5] * len(tokens) for tokens in completions]
    rollouts = [Completion(list(t), list(p)) for t, p in zip(completions, logprobs, strict=True)]
    return Group("problem", list(prompt), rollouts, [float(r) for r in rewards], [r == 1 for r in rewards])


def awkward_groups(seed=0):
    """A shared system prompt, repeated and nested completions, uneven sizes, and groups with no signal."""
    rng = random.Random(seed)

    def tokens(count):
        return [rng.randrange(EOS) for _ in range(count)]

    system, stem = tokens(6), tokens(4)
    return [
        group(system + tokens(3), [[*stem, EOS], [*stem, EOS], stem[:2], stem + tokens(9)], [1, 1, 0, 0]),
        group(system + tokens(9), [[EOS], [*tokens(20), EOS]], [0, 1]),
        group(system + tokens(2), [tokens(5), tokens(7)], [0, 0]),
        group(tokens(1), [[*tokens(rng.randrange(1, 12)), EOS] for _ in range(8)], [1, 0, 0, 0, 0, 0, 0, 0]),
        group(system, [tokens(3), tokens(4)], [1, 1]),
    ]


def on_policy(model):
    return [
        group(g.prompt, c, g.rewards, [plain_logprobs(model, g.prompt, tokens).tolist() for tokens in c])
        for g in awkward_groups()
        for c in [[rollout.tokens for rollout in g.rollouts]]
    ]
