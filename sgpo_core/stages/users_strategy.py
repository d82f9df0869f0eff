"""A strategy of the user's own: a function that makes the plan, or a class that reacts to rewards."""

import reprlib
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import polars as pl

from sgpo_core.config.strategies import USERS_CLASS, USERS_FUNCTION, Strategy
from sgpo_core.curriculum.difficulty import difficulty_table
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.plugins import UserFunction
from sgpo_core.rl.strategies.users import UsersSizes, users_code
from sgpo_core.training.groups import Completion, Group

_REHEARSED_PROBLEMS = 64


@dataclass(frozen=True)
class UsersStrategy:
    function: UserFunction

    def load(self) -> Any:
        """Anew for each use, so that nothing of a rehearsal or of another run stays in the module."""
        with users_code(f"loading {self.function.name}"):
            code = self.function.load()
        if not callable(code):
            raise InputError(f"plan.strategy: {self.function.name} is neither a function nor a class.")
        for name, value in vars(code).items() if isinstance(code, type) else ():
            if isinstance(value, dict | list | set) and not name.startswith("__"):
                raise InputError(
                    f"plan.strategy: {name} belongs to the class, and would not be saved. Set it in __init__."
                )
        return code

    @cached_property
    def method(self) -> Strategy:
        return USERS_CLASS if isinstance(self.load(), type) else USERS_FUNCTION

    def identity(self) -> dict[str, str]:
        return {"name": self.function.name, "digest": self.function.digest}

    def require_unchanged(self) -> None:
        with suppress(InputError):
            if self.function.is_unchanged():
                return
        raise SgpoError(f"{self.function.file} or a module that it imports changed during the run. Run it again.")

    def rows(self, table: pl.DataFrame, least_size: int) -> pl.DataFrame:
        """What the function plans from the table: problem_id, group_size and phase."""
        name, function = self.function.name, self.load()
        with users_code(name):
            rows = function(table.sort("problem_id"))
            rows = rows.collect() if isinstance(rows, pl.LazyFrame) else rows
        if not isinstance(rows, pl.DataFrame):
            raise InputError(f"plan.strategy: {name} must return a polars DataFrame, not {reprlib.repr(rows)}.")
        if missing := [column for column in ("problem_id", "group_size") if column not in rows.columns]:
            raise InputError(f"plan.strategy: {name} returned no column {missing[0]}, only: {', '.join(rows.columns)}.")
        rows = rows.select("problem_id", "group_size", phase="phase" if "phase" in rows.columns else 1)
        for column, kind in rows.schema.items() if len(rows) else ():
            if not (kind == pl.String if column == "problem_id" else kind.is_numeric()):
                wanted = "the table's ids" if column == "problem_id" else "whole numbers"
                raise InputError(f"plan.strategy: {name} returned {kind} in {column}, which must hold {wanted}.")
        size = pl.col("group_size")
        faults = {
            "has an empty value": pl.any_horizontal(pl.all().is_null()),
            "names a problem that is not in the table": ~pl.col("problem_id").is_in(table["problem_id"].implode()),
            "has a number that is not whole": (size % 1 != 0) | (pl.col("phase") % 1 != 0),
            f"has a group_size below {least_size}, which teaches nothing. Leave the row out": size < least_size,
        }
        for fault, test in faults.items() if len(rows) else ():
            if len(bad := rows.select(test).to_series().arg_true()):
                raise InputError(f"plan.strategy: row {bad[0] + 1} of {name}, {rows.row(bad[0], named=True)}, {fault}.")
        return rows.cast({"problem_id": pl.String, "group_size": pl.Int32, "phase": pl.Int64})

    def rehearse_function(self, problems: pl.DataFrame, samples: int, least_size: int) -> None:
        """On the real problems with made-up counts, so that a mistake shows before they are profiled."""
        grades = problems.select("problem_id", prompt_tokens=pl.col("prompt_ids").list.len()).with_row_index("place")
        grades = grades.join(pl.DataFrame({"index": range(samples)}), how="cross")
        verdict = (
            pl.when(pl.col("index") < pl.col("place") % (samples + 1)).then(pl.lit("right")).otherwise(pl.lit("wrong"))
        )
        grades = grades.with_columns(verdict=verdict, finished=True, tokens=1 + pl.col("index") + pl.col("place") % 7)
        self.rows(difficulty_table(grades), least_size)

    def rehearse_class(self, problems: pl.DataFrame, group_size: int, batch_prompts: int, least_size: int) -> None:
        """Three epochs over a few problems, with made-up rewards and a resume after each."""
        rows = [(problem_id, group_size) for problem_id in problems["problem_id"].head(_REHEARSED_PROBLEMS)]
        attributes = None
        for _ in range(3):
            source = UsersSizes(
                rows, batch_prompts, users_class=self.load(), least_size=least_size, attributes=attributes
            )
            while draws := source.next():
                source.observe([_made_up(draw.problem_id, draw.size, place % 3) for place, draw in enumerate(draws)])
            attributes = source.state["attributes"]


def _made_up(problem_id: str, size: int, halves_right: int) -> Group:
    right = [2 * index < halves_right * size for index in range(size)]
    return Group(problem_id, [0], [Completion([0], [0.0])] * size, list(map(float, right)), right)
