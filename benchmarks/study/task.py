"""The study's task: running totals, and a small transformer that has half learned them.

A problem reads `47+08-15+29=`, and its worked answer `55|40|69`. Only the last number is graded.
"""

import json
import random
from itertools import islice, pairwise
from statistics import fmean

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

CHARACTERS = "0123456789+-=|"
EOS = len(CHARACTERS)
OPERATIONS = range(2, 7)
SPLITS = {"train": 1024, "validation": 200, "test": 300}
BATCH = 32
SKILL = 0.2
"""Pretraining stops once the model writes this share of whole worked answers right."""


def chain(rng, operations):
    """A problem and its worked answer. Every total has two digits, and large operands are rare."""
    totals = [rng.randrange(10, 100)]
    while len(totals) <= operations:
        total = totals[-1] + rng.choice((-1, 1)) * (1 + int(rng.expovariate(1 / 5)))
        totals += [total] if 10 <= total < 100 else []
    steps = "".join(f"{after - before:+03}" for before, after in pairwise(totals))
    return f"{totals[0]}{steps}=", "|".join(map(str, totals[1:]))


def write_problems(folder):
    """Disjoint splits. Returns all their problems."""
    rng, seen = random.Random(1), set()
    for name, count in SPLITS.items():
        rows = []
        while len(rows) < count:
            problem, worked = chain(rng, rng.choice(OPERATIONS))
            if problem not in seen:
                seen.add(problem)
                rows.append(json.dumps({"problem": problem, "answer": worked[-2:]}) + "\n")
        (folder / f"{name}.jsonl").write_text("".join(rows))
    return seen


def new_model():
    torch.manual_seed(0)
    shape = {"hidden_size": 192, "intermediate_size": 384, "num_hidden_layers": 3, "num_attention_heads": 6}
    ids = {"vocab_size": EOS + 2, "eos_token_id": EOS, "bos_token_id": None}
    config = LlamaConfig(**shape, **ids, max_position_embeddings=64, initializer_range=0.05)
    return AutoModelForCausalLM.from_config(config)


def tokenizer():
    vocabulary = {token: index for index, token in enumerate([*CHARACTERS, "<eos>", "<unk>"])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", unk_token="<unk>")


def pretraining(model, held_out):
    """Trains on worked answers, and yields each batch's chance of sampling a whole right answer."""
    rng, optimizer = random.Random(0), torch.optim.AdamW(model.parameters(), 1e-3, betas=(0.9, 0.98))
    while True:
        operations = rng.choice(OPERATIONS)
        pairs = [pair for _ in range(BATCH) if (pair := chain(rng, operations))[0] not in held_out]
        tokens = torch.tensor([[*map(CHARACTERS.index, problem + worked), EOS] for problem, worked in pairs])
        start = len(pairs[0][0])
        logits = model(tokens[:, :-1]).logits[:, start - 1 :]
        losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, start:], reduction="none")
        losses.mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield (-losses.detach().sum(1)).exp().mean().item()


def prepare(folder):
    """Writes the problem files and the model, unless they are there. About 5 minutes on one core."""
    folder.mkdir(parents=True, exist_ok=True)
    held_out = write_problems(folder)
    if not (folder / "model").exists():
        model = new_model()
        chances = pretraining(model, held_out)
        while fmean(islice(chances, 100)) < SKILL:
            pass
        for part in (model, tokenizer()):
            part.save_pretrained(folder / "draft")
        (folder / "draft").rename(folder / "model")
