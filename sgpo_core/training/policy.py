"""The module that a learner trains: a micro-batch in, a score for each target out."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from sgpo_core.cost.work import Work, causal_pairs
from sgpo_core.modeling.attention import Attention, TreeAttention
from sgpo_core.modeling.head import LogitRule, logit_rule
from sgpo_core.modeling.model import is_packed, output_head, run_layers
from sgpo_core.modeling.tree import PrefixTree
from sgpo_core.training.groups import TEACHERS_CHOICES, Lesson
from sgpo_core.training.logprobs import LogProbHead, chunk_rows
from sgpo_core.training.packing import Example


class Scores(NamedTuple):
    """Flat over the targets, in the examples' order."""

    logprobs: Tensor
    entropy: Tensor
    values: Tensor | None
    choice_logprobs: Tensor
    """Of the teacher's choices, flat over the taught targets."""


_NEVER = -1e4
"""The log-prob of a teacher's choice that the policy has no embedding for."""


class TokenShare:
    """The part of a micro-batch's packed tokens that this rank computes. Here it is all of them."""

    ranks = 1

    def of(self, values: Tensor) -> Tensor:
        return values

    def attention(self, whole: Attention) -> Attention:
        return whole

    def locate(self, nodes: Tensor, length: int) -> tuple[Tensor, Tensor | None]:
        """Their places in a share of this length, and which of them are really there."""
        return nodes, None

    def joined(self, scores: Tensor, own: Tensor | None) -> Tensor:
        return scores


class _Hidden(NamedTuple):
    states: Tensor
    """Of the distinct positions that predict a target."""
    rows: Tensor
    """Each target's row among them."""
    work: Work
    own: Tensor | None = None


class Policy(nn.Module):
    def __init__(self, model: PreTrainedModel, temperature: float) -> None:
        super().__init__()
        self.model, self.head = model, LogProbHead(output_head(model), temperature)
        self.critic: PreTrainedModel | None = None
        self.value_head: nn.Linear | None = None
        self.share = TokenShare()
        self._temperature = temperature
        self._rule = LogitRule() if is_packed(model) else None
        self.work = Work()
        """Of the last forward pass, and of the critic's."""
        self.critic_work = Work()
        self.recomputed_logits = 0

    def add_critic(self, critic: PreTrainedModel | None) -> None:
        """A value head, on a model of its own or on the policy's hidden states."""
        if critic is not None:
            critic.set_output_embeddings(nn.Identity())
        self.critic, width = critic, (critic or self.model).config.get_text_config().hidden_size
        self.value_head = nn.Linear(width, 1, device=self.model.device)
        for parameter in self.value_head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, examples: Sequence[Example], device: torch.device) -> Scores:
        tokens, places, count = _asked(examples, device)
        known = tokens < self.head.vocabulary
        tokens = tokens * known
        if self._rule is not None:
            hidden = self._hidden(examples, device)
            logprobs, entropy = self.head(hidden.states, hidden.rows[places], tokens, self._rule)
            size = chunk_rows(self.head.vocabulary, device)
            self.recomputed_logits = (hidden.work.logits - 1) // (size * self.share.ranks) * size * self.share.ranks
        else:
            hidden, table = self._whole_table(examples, device)
            logprobs, entropy = table[places, tokens], -(table.exp() * table).sum(-1)
        self.work = hidden.work
        logprobs = self.share.joined(logprobs, hidden.own if hidden.own is None else hidden.own[places])
        logprobs, entropy = logprobs.where(known, _NEVER), self.share.joined(entropy[:count], hidden.own)
        if self.value_head is None:
            return Scores(logprobs[:count], entropy, None, logprobs[count:])
        if self.critic is not None:
            hidden = self._packed(self.critic, examples, device)
            self.critic_work = Work(hidden.work.tokens, hidden.work.pairs)
        values = self.value_head(hidden.states).float()[:, 0].index_select(0, hidden.rows)
        return Scores(logprobs[:count], entropy, self.share.joined(values, hidden.own), logprobs[count:])

    @torch.no_grad()
    def lessons(self, examples: Sequence[Example], device: torch.device) -> list[Lesson]:
        """As a teacher, which computes all of a micro-batch's tokens on one rank."""
        targets, _, count = _asked(examples, device)
        if self._rule is not None:
            hidden = self._hidden(examples, device)
            tables = self.head.tables(hidden.states, hidden.rows, self._rule)
        else:
            hidden, table = self._whole_table(examples, device)
            tables = iter([(table, hidden.rows, hidden.rows)])
        self.work, width = hidden.work, min(TEACHERS_CHOICES, self.head.vocabulary)
        logprobs, choices = torch.empty(count, device=device), targets.new_empty(count, width)
        choice_logprobs = torch.empty(count, width, device=device)
        for table, picked, rows in tables:
            logprobs[picked] = table[rows, targets[picked]]
            choice_logprobs[picked], choices[picked] = (own[rows] for own in table.topk(width))
        lengths = [len(example.targets) for example in examples]
        parts = (own.cpu().split(lengths) for own in (logprobs, choices, choice_logprobs))
        return [Lesson(*map(Tensor.numpy, own)) for own in zip(*parts, strict=True)]

    def find_logit_rule(self) -> None:
        """It runs the model, so it comes once that is on its device, and before any real micro-batch."""
        self._rule = LogitRule() if is_packed(self.model) else logit_rule(self.model)

    def _hidden(self, examples: Sequence[Example], device: torch.device) -> _Hidden:
        if is_packed(self.model):
            return self._packed(self.model, examples, device)
        return _padded_hidden(self.model, examples, device)

    def _whole_table(self, examples: Sequence[Example], device: torch.device) -> tuple[_Hidden, Tensor]:
        """Where only the model's own forward pass knows its logits. It holds them whole."""
        inputs, predicting, work = _padded(examples, device)
        output = self.model(**inputs, output_hidden_states=True)
        states, work = output.hidden_states[-1][predicting], work + Work(logits=work.tokens)
        table = (output.logits[predicting].float() / self._temperature).log_softmax(-1)
        return _Hidden(states, torch.arange(len(states), device=device), work), table

    def _packed(self, model: PreTrainedModel, examples: Sequence[Example], device: torch.device) -> _Hidden:
        tree = PrefixTree.of([example.inputs for example in examples])
        attention, share = TreeAttention(tree, device), self.share
        nodes = np.concatenate([path[example.predicting] for example, path in zip(examples, tree.paths, strict=True)])
        tokens, positions = (share.of(torch.from_numpy(x)).to(device) for x in (tree.tokens, tree.positions))
        places, own = share.locate(torch.from_numpy(nodes), len(tokens))
        distinct, rows = (x.to(device) for x in places.unique(return_inverse=True))
        states = run_layers(model, tokens, positions, share.attention(attention)).index_select(0, distinct)
        work = Work(len(tree.tokens), attention.pairs, len(np.unique(nodes)))
        return _Hidden(states, rows, work, own if own is None else own.to(device))


def _asked(examples: Sequence[Example], device: torch.device) -> tuple[Tensor, Tensor, int]:
    """The targets and then the teacher's choices, the target in whose place each stands, and the count of targets."""
    targets = np.array([token for example in examples for token in example.targets])
    tokens, places, start = [targets], [np.arange(len(targets))], 0
    for example in examples:
        end = start + len(example.targets)
        if lesson := example.lesson:
            tokens.append(lesson.choices.ravel())
            places.append(np.arange(start, end).repeat(lesson.choices.shape[1]))
        start = end
    return (
        torch.as_tensor(np.concatenate(tokens), device=device),
        torch.as_tensor(np.concatenate(places), device=device),
        start,
    )


def _padded_hidden(model: PreTrainedModel, examples: Sequence[Example], device: torch.device) -> _Hidden:
    inputs, predicting, work = _padded(examples, device)
    states = model.base_model(**inputs).last_hidden_state[predicting]
    return _Hidden(states, torch.arange(len(states), device=device), work + Work(logits=len(states)))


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
