"""Spreads what went wrong in an engine to the whole worker group, and explains it to the user."""

from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import contextmanager, suppress
from typing import Any

from sgpo_core.errors import SgpoError

MEMORY_ADVICE = (
    "Lower resources.micro_batch_tokens, resources.max_samples, resources.vllm.gpu_memory_utilization or "
    "sampling.max_tokens; or set resources.zero_stage=3, resources.offload=true or train.lora_rank."
)

_MEMORY_SIGNS = ("out of memory", "can't allocate memory", "gpu memory utilization", "gpu_memory_utilization")


class FirstFailure(Future[Any]):
    """Done once any part of a worker group has failed. The other parts stop in its callbacks."""

    def report(self, failure: BaseException) -> None:
        with suppress(InvalidStateError):
            self.set_exception(failure)

    def check(self) -> None:
        if self.done():
            self.result()

    def result_of(self, future: Future[Any]) -> Any:
        """Waits for that future, unless a failure comes first."""
        wait([self, future], return_when=FIRST_COMPLETED)
        self.check()
        return future.result()


@contextmanager
def explaining_memory() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, MemoryError) as error:
        if isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in _MEMORY_SIGNS):
            raise SgpoError(f"Out of memory: {error}\n{MEMORY_ADVICE}") from error
        raise
