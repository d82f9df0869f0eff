"""Turns what went wrong in an engine into an error for the user."""

from collections.abc import Iterator
from contextlib import contextmanager

from sgpo_core.errors import SgpoError

MEMORY_ADVICE = (
    "Lower resources.micro_batch_tokens, resources.max_samples, resources.vllm.gpu_memory_utilization or "
    "sampling.max_tokens; or set resources.activation_checkpointing=true, resources.zero_stage=3, "
    "resources.offload=true or train.lora_rank."
)

_MEMORY_SIGNS = ("out of memory", "can't allocate memory", "gpu memory utilization", "gpu_memory_utilization")


class RankFailed(SgpoError):
    """With an error that sgpo did not foresee, which may be the effect of another rank's death."""


class RankDied(SgpoError):
    def __init__(self, message: str, actors: object) -> None:
        super().__init__(message)
        self.actors = actors
        """The side that it was part of."""


@contextmanager
def explaining_memory() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, MemoryError) as error:
        if isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in _MEMORY_SIGNS):
            raise SgpoError(f"Out of memory: {error}\n{MEMORY_ADVICE}") from error
        raise
