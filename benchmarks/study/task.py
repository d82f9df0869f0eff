"""What the study's tasks share: problem files, and a small transformer that has half learned their worked answers."""

import json
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from math import log
from statistics import fmean

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast


def character_tokenizer(characters):
    vocabulary = {token: index for index, token in enumerate([*characters, "<eos>", "<unk>"])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", unk_token="<unk>")


@dataclass(frozen=True)
class Task:
    characters: str
    chain: Callable
    """From a random generator and a number of operations: a problem and its worked answer."""
    pretraining_chain: Callable
    operations: Callable
    """Draws a problem's number of operations."""
    batch: Callable
    """The worked answers in a batch of pretraining, by their number of operations."""
    splits: dict
    width: int
    max_tokens: int
    skill: float
    """Pretraining stops once the model writes this share of whole worked answers right."""
    evaluations: int | None
    """In a run, evenly spaced. With None they are fewer, and a factor of √2 apart."""
    settings: tuple = ()
    budget_share: float = 1
    """Of DAPO's FLOPs, for every other strategy."""
    cool_down: int = 0
    """The further steps over which the rate then falls to zero, as it does for a published model."""
    synonyms: str = ""
    """Characters that may stand for each other in an answer."""

    def prepare(self, folder):
        """Writes the problem files and the model, unless they are there. `totals` may take an hour."""
        folder.mkdir(parents=True, exist_ok=True)
        held_out = self._write_problems(folder)
        if not (folder / "model").exists():
            model = self._new_model()
            optimizer = torch.optim.AdamW(model.parameters(), 1e-3, betas=(0.9, 0.98))
            chances = self._pretraining(model, optimizer, held_out)
            while fmean(islice(chances, 100)) < self.skill:
                pass
            for left in range(self.cool_down, 0, -1):
                optimizer.param_groups[0]["lr"] = 1e-3 * left / self.cool_down
                next(chances)
            for part in (model, character_tokenizer(self.characters)):
                part.save_pretrained(folder / "draft")
            (folder / "draft").rename(folder / "model")

    def _write_problems(self, folder):
        """Disjoint splits, without the worked answers. Returns all their problems."""
        rng, seen = random.Random(1), set()
        for name, count in self.splits.items():
            rows = []
            while len(rows) < count:
                problem, worked = self.chain(rng, self.operations(rng))
                if problem not in seen:
                    seen.add(problem)
                    answer = str(int(re.findall(r"\d+", worked)[-1]))
                    rows.append(json.dumps({"problem": problem, "answer": answer}) + "\n")
            (folder / f"{name}.jsonl").write_text("".join(rows))
        return seen

    def _new_model(self):
        torch.manual_seed(0)
        eos = len(self.characters)
        shape = {"hidden_size": self.width, "intermediate_size": 2 * self.width, "num_hidden_layers": 3}
        ids = {"vocab_size": eos + 2, "eos_token_id": eos, "bos_token_id": None}
        own = {"num_attention_heads": self.width // 32, "max_position_embeddings": self.max_tokens + 44}
        return AutoModelForCausalLM.from_config(LlamaConfig(**shape, **ids, **own, initializer_range=0.05))

    def _pretraining(self, model, optimizer, held_out):
        """Trains on worked answers, and yields each batch's chance of sampling a whole right answer."""
        rng = random.Random(0)
        while True:
            operations = self.operations(rng)
            drawn = (self.pretraining_chain(rng, operations) for _ in range(self.batch(operations)))
            pairs = [(problem, worked) for problem, worked in drawn if problem not in held_out]
            eos = len(self.characters)
            tokens = torch.tensor([[*map(self.characters.index, problem + worked), eos] for problem, worked in pairs])
            start = len(pairs[0][0])
            logits = model(tokens[:, :-1]).logits[:, start - 1 :]
            losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, start:], reduction="none")
            losses.mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            wordings = sum(map(pairs[0][1].count, self.synonyms)) * log(len(self.synonyms) or 1)
            yield (wordings - losses.detach().sum(1)).exp().mean().item()
