"""The module that a learner trains: a micro-batch in, a score for each target out."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from sgpo_core.cost.work import Work, causal_pairs
from sgpo_core.modeling.attention import TreeAttention
from sgpo_core.modeling.head import LogitRule, logit_rule
from sgpo_core.modeling.model import is_packed, output_head, run_layers
from sgpo_core.modeling.tree import PrefixTree
from sgpo_core.training.logprobs import LogProbHead, chunk_rows
from sgpo_core.training.packing import Example


class Scores(NamedTuple):
    """Flat over the targets, in the examples' order."""

    logprobs: Tensor
    entropy: Tensor
    values: Tensor | None


class Policy(nn.Module):
    def __init__(self, model: PreTrainedModel, temperature: float) -> None:
        super().__init__()
        self.model = model
        rule = LogitRule() if is_packed(model) else logit_rule(model)
        self.head = None if rule is None else LogProbHead(output_head(model), rule, temperature)
        self.critic: PreTrainedModel | None = None
        self.value_head: nn.Linear | None = None
        self._temperature = temperature
        self.work = Work()
        """Of the last forward pass, and of the critic's."""
        self.critic_work = Work()
        self.recomputed_logits = 0

    def add_critic(self, critic: PreTrainedModel | None) -> None:
        """A value head, on a model of its own or on the policy's hidden states."""
        if critic is not None:
            critic.set_output_embeddings(nn.Identity())
        self.critic = critic
        self.value_head = nn.Linear((critic or self.model).config.hidden_size, 1, device=self.model.device)
        for parameter in self.value_head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, examples: Sequence[Example], device: torch.device) -> Scores:
        targets = torch.tensor([token for example in examples for token in example.targets], device=device)
        if self.head is not None:
            hidden_states = _packed_hidden if is_packed(self.model) else _padded_hidden
            hidden, rows, self.work = hidden_states(self.model, examples, device)
            logprobs, entropy = self.head(hidden, rows, targets)
            size = chunk_rows(self.head.vocabulary, device)
            self.recomputed_logits = (len(hidden) - 1) // size * size
        else:  # Only the model's own forward pass knows its logits, and it holds them whole.
            inputs, predicting, work = _padded(examples, device)
            output = self.model(**inputs, output_hidden_states=True)
            hidden, rows = output.hidden_states[-1][predicting], torch.arange(len(targets), device=device)
            table = (output.logits[predicting].float() / self._temperature).log_softmax(-1)
            logprobs, entropy = table[rows, targets], -(table.exp() * table).sum(-1)
            self.work = work + Work(logits=work.tokens)
        if self.value_head is None:
            return Scores(logprobs, entropy, None)
        if self.critic is not None:
            hidden, rows, work = _packed_hidden(self.critic, examples, device)
            self.critic_work = Work(work.tokens, work.pairs)
        return Scores(logprobs, entropy, self.value_head(hidden).float()[:, 0].index_select(0, rows))


def _packed_hidden(
    model: PreTrainedModel, examples: Sequence[Example], device: torch.device
) -> tuple[Tensor, Tensor, Work]:
    """Hidden states of the distinct positions that predict a target, and each target's row among them."""
    tree = PrefixTree.of([example.inputs for example in examples])
    attention = TreeAttention(tree, device)
    predicting = [path[example.predicting] for example, path in zip(examples, tree.paths, strict=True)]
    distinct = np.unique(np.concatenate(predicting), return_inverse=True)
    tokens, positions, nodes, rows = (torch.from_numpy(x).to(device) for x in (tree.tokens, tree.positions, *distinct))
    hidden = run_layers(model.base_model, tokens, positions, attention)
    return hidden.index_select(0, nodes), rows, Work(len(tokens), attention.pairs, len(nodes))


def _padded_hidden(
    model: PreTrainedModel, examples: Sequence[Example], device: torch.device
) -> tuple[Tensor, Tensor, Work]:
    inputs, predicting, work = _padded(examples, device)
    hidden = model.base_model(**inputs).last_hidden_state[predicting]
    return hidden, torch.arange(len(hidden), device=device), work + Work(logits=len(hidden))


def _padded(examples: Sequence[Example], device: torch.device) -> tuple[dict[str, object], Tensor, Work]:
    """The model's inputs, which of their places predict a target, and the layers' work."""
    tokens = pad_sequence([torch.tensor(example.inputs) for example in examples], batch_first=True).to(device)
    count, width = tokens.shape
    columns = torch.arange(width, device=device)
    real = columns < torch.tensor([[len(example.inputs)] for example in examples], device=device)
    predicting = torch.zeros_like(real)
    for row, example in enumerate(examples):
        predicting[row, example.predicting] = True
    inputs = {"input_ids": tokens, "attention_mask": real.long(), "use_cache": False}
    return inputs, predicting, Work(count * width, count * causal_pairs(width))
