"""The Sampler interface: prompts and group sizes in, rollouts out."""

import hashlib
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from sgpo_core.cost.work import Work

if TYPE_CHECKING:
    from sgpo_core.modeling.model import NamedTensors


@dataclass(frozen=True)
class Decoding:
    max_tokens: int
    stop_ids: tuple[int, ...]
    temperature: float = 1.0
    top_p: float = 1.0


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    seeds: Sequence[int]
    """One for each sample of the group."""


@dataclass(frozen=True)
class Rollout:
    request: int
    """Its request's place in the call."""
    index: int
    """Its place in the group."""
    tokens: list[int]
    """With the stop token, if there is one."""
    logprobs: list[float]
    """Under the distribution that was drawn from, temperature included."""
    finished: bool
    version: int = 0
    """How many training steps the sampling policy had taken."""
    work: Work = field(default_factory=Work)
    """Work that samples share is charged to one of them."""


Rollouts = Generator[Rollout, None, None]


class Sampler(Protocol):
    def sample(self, requests: Sequence[Request], decoding: Decoding) -> Rollouts:
        """Yields each rollout as it finishes."""

    def load_weights(self, weights: "NamedTensors", version: int) -> None:
        """Takes a full set of weights, and raises unless it then holds exactly these."""

    def load_adapter(self, folder: Path | None, version: int) -> None:
        """Computes with this LoRA adapter beside its weights, or with none. The folder may then be removed."""


def vllm_requests(
    requests: Sequence[Request], decoding: Decoding
) -> Iterator[tuple[int, int, list[int], dict[str, Any]]]:
    """Each sample's places, prompt and options. With n > 1, vLLM would seed a group seed, seed + 1, and so on."""
    options = {"temperature": decoding.temperature, "top_p": decoding.top_p, "max_tokens": decoding.max_tokens}
    # Our stop ids are the only ones, as in the torch sampler.
    stops = {"stop_token_ids": list(decoding.stop_ids), "ignore_eos": True}
    for place, request in enumerate(requests):
        for index, seed in enumerate(request.seeds):
            yield place, index, list(request.prompt), {**options, **stops, "seed": seed, "logprobs": 0}


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on its parts alone, on any machine."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def sample_seeds(seed: int, stage: str, step: int, problem_id: str, indices: range) -> list[int]:
    return [derive_seed(seed, stage, step, problem_id, index) for index in indices]
