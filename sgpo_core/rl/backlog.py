"""The groups that were drawn and not yet trained on: which of them start next, and which make the next batch."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sgpo_core.rl.strategies.sources import Draw, FixedPlan
from sgpo_core.rl.trajectory import Trajectory

Length = Callable[[str], float]
"""The expected tokens of an answer to the problem with this id."""


@dataclass(eq=False)
class Drawn:
    draw: Draw
    step: int
    """The step that it was drawn for, which goes into its seeds."""
    due: int | None = None
    """Once it has started, the last step that may train on it."""
    trajectories: list[Trajectory] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        return len(self.trajectories) == self.draw.size


class Backlog:
    """Every step takes at least one round, which has as many groups as one call of the source's `next` gave."""

    def __init__(self, source: FixedPlan, pending: Sequence[Sequence[Any]] = ()) -> None:
        """`pending` is what `state` held when an earlier run was saved."""
        self._source = source
        self._resumed = [Drawn(Draw(*draw), step) for *draw, step in pending]
        self._groups: list[Drawn] = []
        self._unstarted: deque[Drawn] = deque()
        self._rounds: deque[int] = deque()

    def __bool__(self) -> bool:
        return bool(self._groups)

    @property
    def state(self) -> dict[str, Any]:
        """The source's, with what it has given out and not seen again."""
        groups = (*self._groups, *self._resumed)
        pending = [[each.draw.problem_id, each.draw.size, each.draw.first_index, each.step] for each in groups]
        return self._source.state | ({"pending": pending} if pending else {})

    def start(self, step: int, last: int, room: float, length: Length = lambda problem_id: 0) -> list[Drawn]:
        """About `room` samples for the rounds of `step` to `last`: round by round, and in each the longest first."""
        started = []
        while room > 0 and (self._unstarted or self._draw_round(step + len(self._rounds), last, length)):
            started.append(group := self._unstarted.popleft())
            group.due, room = last, room - group.draw.size
        return started

    def take(self, step: int) -> list[Drawn] | None:
        """The oldest groups that have finished, unless those left behind could then not all be trained on in time."""
        if not self._rounds:
            return None
        size, *later = self._rounds
        taken = [group for group in self._groups if group.finished][:size]
        if len(taken) < size:
            return None
        chosen = set(taken)
        rest = [group for group in self._groups if group not in chosen]
        turns = (number for number, count in enumerate(later, step + 1) for _ in range(count))
        if any(group.due is not None and group.due < turn for group, turn in zip(rest, turns, strict=True)):
            return None
        self._groups = rest
        self._rounds.popleft()
        return taken

    def _draw_round(self, step: int, last: int, length: Length) -> bool:
        if step > last:
            return False
        size = self._source.batch_prompts
        groups, self._resumed = self._resumed[:size], self._resumed[size:]
        if groups := groups or [Drawn(draw, step) for draw in self._source.next()]:
            groups.sort(key=lambda group: -length(group.draw.problem_id))
            self._groups += groups
            self._unstarted += groups
            self._rounds.append(len(groups))
        return bool(groups)
