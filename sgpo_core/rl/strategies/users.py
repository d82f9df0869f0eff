"""The batch source around a user's class, which sees the rewards and chooses the group sizes."""

import reprlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from numbers import Integral
from traceback import extract_tb
from typing import Any

from sgpo_core.errors import InputError
from sgpo_core.rl.strategies.sources import Draw, FixedPlan, draws_of
from sgpo_core.training.groups import Group


@contextmanager
def users_code(called: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        last = extract_tb(error.__traceback__)[2:3]
        where = "".join(f" ({frame.filename}, line {frame.lineno})" for frame in last)
        raise InputError(f"plan.strategy: {called} raised {type(error).__name__}: {error}{where}") from error


@dataclass
class UsersSizes(FixedPlan):
    users_class: Callable[[], Any] = field(kw_only=True)
    least_size: int = field(kw_only=True)
    attributes: dict[str, Any] | None = None
    """Those of the user's object, when an earlier run or phase was saved."""

    def __post_init__(self) -> None:
        with users_code("__init__"):
            self._own = self.users_class()
            vars(self._own).update(deepcopy(self.attributes) or {})

    def next(self) -> list[Draw]:
        while rows := self.take(self.batch_prompts):
            sizes = self._sizes(list(rows))
            if draws := draws_of((row[0], size) for row, size in zip(rows, sizes, strict=True) if size):
                return draws
        return []

    def observe(self, groups: list[Group]) -> list[Group]:
        with users_code("observe"):
            for group in (judged for group in groups if (judged := group.judged()).rollouts):
                self._own.observe(group.problem_id, group.rewards)
        return groups

    @property
    def state(self) -> dict[str, Any]:
        return super().state | {"attributes": {name: _copy(own, name) for name, own in vars(self._own).items()}}

    def _sizes(self, rows: list[tuple[str, int]]) -> list[int]:
        with users_code("group_sizes"):
            sizes = self._own.group_sizes(list(rows))
        if not isinstance(sizes, list | tuple) or len(sizes) != len(rows):
            wanted = f"a list of {len(rows)} sizes, one for each row"
            raise InputError(f"plan.strategy: group_sizes must return {wanted}, not {reprlib.repr(sizes)}.")
        for (problem_id, _), size in zip(rows, sizes, strict=True):
            if isinstance(size, bool) or not isinstance(size, Integral) or (size and size < self.least_size):
                raise InputError(
                    f"plan.strategy: group_sizes gave {size!r} for the problem {problem_id}. "
                    f"A size is a whole number from {self.least_size} on, or 0 to skip the problem."
                )
        return list(map(int, sizes))


def _copy(value: Any, attribute: str) -> Any:
    """It refuses what would come back from JSON as something else, since a resumed run would then differ."""
    if type(value) is dict and all(type(key) is str for key in value):
        return {key: _copy(inner, attribute) for key, inner in value.items()}
    if type(value) is list:
        return [_copy(inner, attribute) for inner in value]
    if value is None or type(value) in (str, int, float, bool):
        return value
    raise InputError(
        f"plan.strategy: self.{attribute} holds the {type(value).__name__} {reprlib.repr(value)}, which cannot be "
        "saved for a resume. Use numbers, text, lists, and plain dicts with text as keys."
    )
