"""The Ray actors of one side: it starts them, calls them, and turns their failures into one error."""

import sys
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import NodeDiedError, OutOfMemoryError, RayActorError, RayTaskError

from sgpo_core.engines.failures import MEMORY_ADVICE, RankDied, RankFailed
from sgpo_core.engines.layout import Base, Layout
from sgpo_core.engines.ray.placement import Placement
from sgpo_core.engines.ray.rank import Place, Rank
from sgpo_core.errors import FirstFailure, SgpoError

# A death breaks the other ranks' collectives, and their errors may arrive before the news of it.
_NEWS_SECONDS = 2
_EXIT_SECONDS = 10


@dataclass(frozen=True)
class Call:
    actors: dict[int, Any]
    """All of the side's, by rank, at the time of the call."""
    replies: dict[int, Future[Any]]


class Ranks:
    def __init__(self, layout: Layout, base: Base, logs: Path, placement: Placement, failure: FirstFailure) -> None:
        logs.mkdir(parents=True, exist_ok=True)
        self._layout, self._base, self._logs, self._placement = layout, base, logs.absolute(), placement
        self.failure, self.replaceable = failure, False
        """Whether the caller starts them anew after a death, which otherwise ends the run."""
        self.actors: dict[int, Any] = {}
        self._folder = tempfile.TemporaryDirectory(prefix="sgpo-ranks-", dir=self._logs, ignore_cleanup_errors=True)
        # The ranks of a collective must get their calls in the same order, whichever threads send them.
        self._sending = threading.Lock()
        self._watches = placement.watches()
        self._watcher = threading.Thread(target=self._watch, name="ranks", daemon=True)
        self._watcher.start()

    def start(self) -> None:
        """Ends any that it had."""
        places = self.place()
        self.results(self.send_each("start", {rank: (self._layout, self._base, own) for rank, own in places.items()}))

    def place(self) -> dict[int, Place]:
        """Makes the actors, which have loaded nothing yet."""
        self.kill()
        layout, placement, places = self._layout, self._placement, {}
        folders = [str(Path.cwd()), str(Path(sys.argv[0]).resolve().parent)]
        actor: Any = ray.remote(Rank)
        self.actors = {
            rank: actor.options(**placement.actor_options(rank)).remote(rank, self._log(rank), folders)
            for rank in layout.members
        }
        # A file, because torch's TCP rendezvous listens on every interface.
        rendezvous = (Path(tempfile.mkdtemp(dir=self._folder.name)) / "rendezvous").as_uri()
        gpus = dict(zip(layout.members, self.results(self.send("gpu", layout)), strict=True)) if layout.gpus else {}
        for number, rank in enumerate(layout.members):
            node = placement.node_of(rank)
            everyone = [other for other in range(layout.ranks) if placement.node_of(other) == node]
            beside = [other for other in everyone if other in layout.members]
            seen = [gpus[other] for other in beside if gpus]
            places[rank] = Place(number, beside.index(rank), seen, len(everyone), node.address, rendezvous)
        return places

    def send(self, method: str, *arguments: Any, to: Sequence[int] | None = None) -> Call:
        """A method of `Rank`, on these ranks or on all. It does not wait."""
        return self.send_each(method, dict.fromkeys(self._layout.members if to is None else to, arguments))

    def send_each(self, method: str, arguments: dict[int, tuple[Any, ...]]) -> Call:
        self.failure.check()
        with self._sending:
            actors = self.actors
            return Call(actors, {r: getattr(actors[r], method).remote(*own).future() for r, own in arguments.items()})

    def results(self, call: Call) -> list[Any]:
        """In the ranks' order. The others may be waiting in a collective for one that failed, so it does not wait."""
        waiting = set(call.replies.values())
        while waiting:
            done, _ = wait([self.failure, *waiting], return_when=FIRST_COMPLETED)
            self.failure.check()
            waiting -= done
            for rank, reply in call.replies.items():
                if reply in done and (error := reply.exception()):
                    self._fail(call.actors, rank, error)
                    self.failure.check()
        return [reply.result() for reply in call.replies.values()]

    def kill(self) -> None:
        """Returns when they are gone, or could not be reached."""
        if self.actors and self._placement.head_answers():
            for actor in self.actors.values():
                ray.kill(actor)
            wait(self._pings(self.actors).values(), _EXIT_SECONDS)

    def close(self) -> None:
        self.failure.report(SgpoError("The worker group is closed."))
        self._watcher.join()
        self.kill()
        self.actors = {}
        self._folder.cleanup()

    def _watch(self) -> None:
        """An idle rank's death would otherwise show only at its next call."""
        actors: dict[int, Any] = {}
        pings: dict[int, Future[None]] = {}
        while not wait([self.failure], 1).done:
            self._require_nodes(patient=True)
            dead = [(rank, ping.exception()) for rank, ping in pings.items() if ping.done() and ping.exception()]
            if dead and actors is self.actors and not self.replaceable:
                with suppress(RankDied):
                    self._fail(actors, *dead[0])
            if actors is not self.actors:
                actors, pings = self.actors, {}
            pings |= self._pings({rank: own for rank, own in actors.items() if rank not in pings or pings[rank].done()})

    def _pings(self, actors: dict[int, Any]) -> dict[int, Future[None]]:
        return {rank: actor.ping.remote().future() for rank, actor in actors.items()}

    def _require_nodes(self, patient: bool) -> None:
        for name, watch in self._watches.items():
            if not self.failure.done() and (how := watch.loss(patient)):
                self.failure.report(SgpoError(f"{name} is lost: {how}. The same command resumes the run."))

    def _fail(self, actors: dict[int, Any], rank: int, error: Any) -> None:
        """Raises RankDied if the run can go on, and otherwise reports the failure."""
        if isinstance(error, RayTaskError):
            error = error.cause
        if isinstance(error, RankFailed):
            pings = self._pings(actors)
            wait([self.failure], _NEWS_SECONDS)
            deaths = ((other, ping.exception()) for other, ping in pings.items() if ping.done() and ping.exception())
            rank, error = next(deaths, (rank, error))
        if isinstance(error, RayActorError | OutOfMemoryError | NodeDiedError):
            self._require_nodes(patient=False)
            error = RankDied(self._last_words(rank, error), actors)
            if self.replaceable and not self.failure.done():
                raise error
        self.failure.report(error)

    def _last_words(self, rank: int, death: Exception) -> str:
        if not self._log(rank).exists():
            return f"Rank {rank} did not start. Every node needs sgpo in Ray's own environment. Ray says: {death}"
        # After a crash Python lists all extension modules, in a line that would fill the tail.
        lines = self._log(rank).read_text(errors="replace").splitlines()
        tail = "\n".join(line[:300] for line in lines[-100:])[-3000:]
        return (
            f"Rank {rank} died. If its host ran out of memory: {MEMORY_ADVICE}\nThe end of {self._log(rank)}:\n{tail}"
        )

    def _log(self, rank: int) -> Path:
        return self._logs / f"rank-{rank}.log"
