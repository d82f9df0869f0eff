"""What the study's tasks share: problem files, the settings of their runs, and a small transformer to start from."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

VERIFIERS = Path(__file__).with_name("verifiers.py")


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    splits: dict
    """The numbers of training, validation and test problems."""
    budget: float
    """DAPO's executed FLOPs."""
    rates: tuple
    """Those that every strategy tries."""
    saving: float = 2.5
    """The other strategies are tuned for, and judged at, this many times fewer FLOPs."""
    taught_saving: float = 5
    """The same with a teacher."""
    seeds: range = range(5)
    overrides: tuple = ()

    @abstractmethod
    def problems(self):
        """Yields distinct problems, each with its gold."""

    @abstractmethod
    def make_teacher(self, folder, held_out):
        """Saves it in the folder's `draft`. It sees none of the task's problems."""

    def prepare_teacher(self, folder):
        if not (folder / "teacher").exists():
            self.make_teacher(folder, self.prepare(folder))
            (folder / "draft").rename(folder / "teacher")

    def prepare(self, folder):
        """Writes the disjoint splits, and returns all their problems."""
        folder.mkdir(parents=True, exist_ok=True)
        drawn, written = self.problems(), set()
        for name, count in self.splits.items():
            rows = [dict(zip(("problem", "answer"), next(drawn), strict=True)) for _ in range(count)]
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            written |= {row["problem"] for row in rows}
        return written

    def settings(self, folder, split):
        """Changes to the `demo` recipe."""
        data = f"data.train={folder / 'train.jsonl'}", f"data.eval={folder / split}.jsonl"
        return (
            *data,
            "data.limit=none",
            "eval.limit=none",
            "eval.samples=8",
            "resources.draft_tokens=0",
            *self.overrides,
        )


@dataclass(frozen=True, kw_only=True)
class SmallTask(Task):
    """Its model is made here, with a token for each character. Pretraining sees none of the task's problems."""

    characters: str
    width: int
    layers: int
    max_tokens: int
    verifier: str

    @abstractmethod
    def pretrain(self, model, held_out): ...

    @abstractmethod
    def strengthen(self, model, held_out):
        """Trains the pretrained model on, to be the teacher."""

    def prepare(self, folder):
        held_out = super().prepare(folder)
        if not (folder / "model").exists():
            self.pretrain(model := self._new_model(), held_out)
            self._save(model, folder / "draft")
            (folder / "draft").rename(folder / "model")
        return held_out

    def make_teacher(self, folder, held_out):
        self.strengthen(model := AutoModelForCausalLM.from_pretrained(folder / "model"), held_out)
        self._save(model, folder / "draft")

    def settings(self, folder, split):
        own = f"model={folder / 'model'}", "prompt.system=none", "train.batch_prompts=16"
        answers = f"sampling.max_tokens={self.max_tokens}", f"reward.verifier={VERIFIERS}:{self.verifier}"
        return *super().settings(folder, split), *own, *answers

    def tokens(self, text):
        return torch.tensor([*map(self.characters.index, text), len(self.characters)])

    def _save(self, model, folder):
        for part in (model, character_tokenizer(self.characters)):
            part.save_pretrained(folder)

    def _new_model(self):
        torch.manual_seed(0)
        eos = len(self.characters)
        shape = {"hidden_size": self.width, "intermediate_size": 2 * self.width, "num_hidden_layers": self.layers}
        ids = {"vocab_size": eos + 2, "eos_token_id": eos, "bos_token_id": None}
        own = {"num_attention_heads": self.width // 32, "max_position_embeddings": self.max_tokens + 44}
        return AutoModelForCausalLM.from_config(LlamaConfig(**shape, **ids, **own, initializer_range=0.05))


def descend(loss, model, optimizer):
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def character_tokenizer(characters):
    vocabulary = {token: index for index, token in enumerate([*characters, "<eos>", "<unk>"])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", unk_token="<unk>")
