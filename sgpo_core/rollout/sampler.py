"""The Sampler interface: prompts and group sizes in, rollouts out."""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from sgpo_core.cost.work import Drafted, Work
from sgpo_core.rollout.stop_strings import StopStrings

if TYPE_CHECKING:
    from sgpo_core.modeling.model import NamedTensors


@dataclass(frozen=True)
class Decoding:
    max_tokens: int
    stop_ids: tuple[int, ...]
    temperature: float = 1.0
    top_p: float = 1.0
    stop_strings: StopStrings | None = None

    def ends_at_last(self, tokens: Sequence[int]) -> bool:
        """For an answer that had not ended before its last token."""
        return tokens[-1] in self.stop_ids or bool(self.stop_strings and self.stop_strings.end(tokens, len(tokens) - 1))


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    seeds: Sequence[int]
    """One for each sample of the group."""
    expected_tokens: float = 0
    """Of one answer, where a profile tells. It decides only when and where the request starts."""
    max_tokens: int | None = None
    """For a later turn, which has only what the earlier ones left."""
    earlier: str = ""
    """Answers to its problem, as `drafts.spelled` gives them. They decide only how many passes it takes."""

    def limit(self, decoding: Decoding) -> int:
        return self.max_tokens or decoding.max_tokens


@dataclass(frozen=True)
class Rollout:
    request: int
    """Its request's number."""
    index: int
    """Its place in the group."""
    tokens: list[int]
    """With the stop token, if there is one."""
    logprobs: list[float]
    """Under the distribution that was drawn from, temperature included."""
    finished: bool
    versions: Sequence[int]
    """For each token, how many training steps the sampling policy had taken."""
    work: Work = field(default_factory=Work)
    """Work that samples share is charged to one of them."""
    drafted: Drafted = field(default_factory=Drafted)


class Sampler(Protocol):
    """Between two steps it takes further requests, and new weights, under which the unfinished samples go on."""

    slots: int
    """The most samples in a pass."""
    passes: int
    """Forward passes so far."""
    draft_tokens: int
    """The most that it drafts for a sample in one pass."""

    @property
    def busy(self) -> bool: ...

    def add(self, requests: Mapping[int, Request], decoding: Decoding) -> None:
        """By their numbers. They start in this order."""

    def abort(self, requests: Collection[int]) -> None: ...

    def step(self) -> list[Rollout]:
        """Decodes further, and returns the samples that ended."""

    def without_drafts(self) -> AbstractContextManager[None]:
        """For requests that begin and end within it."""

    def sleep(self) -> None:
        """Makes way for the learner, until it next gets weights or an adapter."""

    def load_weights(self, weights: "NamedTensors", version: int) -> None:
        """Takes a full set of weights, and raises unless it then holds exactly these."""

    def load_adapter(self, folder: Path | None, version: int) -> None:
        """Computes with this LoRA adapter beside its weights, or with none. The folder may then be removed."""


def longest_first(requests: Mapping[int, Request]) -> dict[int, Request]:
    """The last answers to start are then short ones, so the batch thins out late."""
    return dict(sorted(requests.items(), key=lambda numbered: -numbered[1].expected_tokens))


def vllm_options(request: Request, decoding: Decoding) -> Iterator[dict[str, Any]]:
    """For each sample. With n > 1, vLLM would seed a group seed, seed + 1, and so on."""
    options = {"temperature": decoding.temperature, "top_p": decoding.top_p, "max_tokens": request.limit(decoding)}
    # Our stop ids are the only ones, as in the torch sampler.
    stops = {"stop_token_ids": list(decoding.stop_ids), "ignore_eos": True}
    for seed in request.seeds:
        yield {**options, **stops, "seed": seed, "logprobs": 0}


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on its parts alone, on any machine."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def sample_seeds(seed: int, stage: str, step: int, problem_id: str, indices: Iterable[int]) -> list[int]:
    return [derive_seed(seed, stage, step, problem_id, index) for index in indices]
