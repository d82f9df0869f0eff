"""A sampler and a learner on separate devices, behind the methods of one worker group."""

import shutil
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sgpo_core.engines.failures import RankDied
from sgpo_core.engines.layout import Base, Layout
from sgpo_core.engines.protocol import Engines, SavedState
from sgpo_core.engines.ray.placement import Placement
from sgpo_core.errors import FirstFailure, SgpoError
from sgpo_core.training.groups import Group, Update
from sgpo_core.training.options import UpdateOptions

if TYPE_CHECKING:
    from sgpo_core.engines.ray.remote import RemoteEngines

Receive = Callable[[dict[str, Any]], list[dict[str, int]]]
"""Has the sampler take weights by a route, and returns the checksums of each process that got them."""


class SplitEngines(Engines):
    """The learner's ranks, and the way from them to the sampler that a subclass adds.

    The queue may be used in one thread while `update`, `sync` or `save` runs in another.
    """

    def __init__(
        self, layout: Layout, base: Base, logs: Path, placement: Placement, scratch: Callable[[], Path]
    ) -> None:
        """`scratch` makes an empty folder that the sampler sees too."""
        self._layout, self._base, self._logs, self._placement, self._scratch = layout, base, logs, placement, scratch
        self._failure, self._held = FirstFailure(), ExitStack()
        self._sides: dict[range, RemoteEngines] = {}
        self._adapted: tuple[str, float] | None = None
        """While only the adapter is sent: the folder of the weights under it, and its alpha."""
        self._meeting: tuple[object, str] | None = None
        """For which receivers, and where."""
        self._tensors: list[Any] | None = None
        self._version, self._learning = 0, threading.Lock()
        """Of the learner's weights, which a replaced sampler may ask for at any time."""
        self._start_sampler()

    def rehearse_sync(self) -> None:
        if self._layout.spans_hosts:
            # Its ranks check their nodes as they start, which must not wait until after a profile.
            _ = self._learner
        self._rehearse_sampler()

    def start_training(self, options: UpdateOptions, state: SavedState | None, version: int) -> None:
        with self._learning:
            self._learner.start_training(options, state, version)
            sends_adapter = self._layout.sends_adapter(self._base, options.lora_rank)
            self._adapted = (options.start or self._base.folder, options.lora_alpha) if sends_adapter else None
            self._version, self._tensors = version, None
        self.sync(version)

    def update(self, groups: Sequence[Group], step: int, progress: float = 0.0) -> Update:
        with self._learning:
            self._version = step
            return self._learner.update(groups, step, progress)

    def save(self, weights: Path | None, optimizer: Path | None, in_background: bool) -> Future[None]:
        return self._learner.save(weights, optimizer, in_background)

    def peak_memory(self) -> int:
        return max((side.peak_memory() for side in self._sides.values()), default=0)

    def close(self) -> None:
        self._held.close()

    @abstractmethod
    def _start_sampler(self) -> None: ...

    @abstractmethod
    def _rehearse_sampler(self) -> None: ...

    @property
    def _learner(self) -> "RemoteEngines":
        """It starts when it is first needed, so profiling and evaluation take the sampler alone."""
        return self._side(range(self._layout.ranks - self._layout.samplers), sampler=None)

    def _side(self, part: range, **without: Any) -> "RemoteEngines":
        """Sampling on a server imports no Ray."""
        from sgpo_core.engines.ray.remote import RemoteEngines

        if part not in self._sides:
            layout = replace(self._layout, part=part, **without)
            side = RemoteEngines(layout, self._base, self._logs, self._placement, self._failure)
            self._sides[part] = self._held.enter_context(closing(side))
        return self._sides[part]

    def _send(self, receivers: int, who: object, receive: Receive) -> None:
        """With no receivers of a broadcast, through files."""
        if receivers:
            sent, received = self._broadcast(self._route(receivers, who), receive)
        else:
            with self._shared_folder() as folder:
                route = {"folder": str(folder)}
                sent, received = self._learner.on_all("send_weights", route, bool(self._adapted))[0], receive(route)
        if any(digests != sent for digests in received):
            raise SgpoError("The weight sync failed: what reached the sampler differs from what the learner sent.")

    def _broadcast(self, route: dict[str, Any], receive: Receive) -> tuple[Any, Any]:
        sending = self._learner.ranks.send("call", "send_weights", route, bool(self._adapted))
        try:
            received = receive(route)
        except RankDied:
            raise
        except BaseException as error:
            # Or the learner would wait in the broadcast.
            self._failure.report(error)
            raise
        return self._learner.ranks.results(sending)[0], received

    def _route(self, receivers: int, who: object) -> dict[str, Any]:
        if self._meeting is None or self._meeting[0] is not who:
            self._meeting = who, str(self._held.enter_context(self._shared_folder()) / "meeting")
        self._tensors = self._tensors or self._learner.on_all("describe_weights", bool(self._adapted))[0]
        return {"meeting": self._meeting[1], "members": 1 + receivers, "tensors": self._tensors}

    @contextmanager
    def _shared_folder(self) -> Iterator[Path]:
        # A new folder each time, since a network file system may cache the files of an old one.
        folder = self._scratch().absolute()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
