"""Earlier answers in the store: in shards of samples, and beside a training state."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from sgpo_core.rl.earlier_answers import EarlierAnswers
from sgpo_core.stages.made import Made
from sgpo_core.stages.shards import SAMPLES, Shards
from sgpo_core.stages.subset import Subset

_FILE, _SCHEMA = "earlier_answers.parquet", pa.schema({"problem_id": pa.string(), "answers": pa.binary()})
_PROBLEMS_AT_ONCE = 1024


def answers_in(shards: Shards, problems: pl.DataFrame) -> EarlierAnswers:
    answers, ids = EarlierAnswers.shared_by(len(problems)), dict(problems.select("prompt_key", "problem_id").rows())
    with_tokens = [own for own in shards.shards if "token_ids" in pq.read_schema(own.path / SAMPLES).names]
    for _, part in Shards(with_tokens, shards.wanted).read("prompt_key", "token_ids"):
        for prompt_key, tokens in part.iter_rows():
            answers.add(ids[prompt_key], tokens)
    return answers


@dataclass
class TrainingAnswers:
    """They go with the learner's state, since other drafts round otherwise, and a resumed run would then drift."""

    problems: Subset
    profile: Made | None = None
    """Its samples."""
    held: EarlierAnswers = field(default_factory=EarlierAnswers)

    def restore(self, state: Path | None) -> None:
        problems = self.problems.frame
        if state and (state / _FILE).exists():
            self.held = EarlierAnswers.shared_by(len(problems))
            with pq.ParquetFile(state / _FILE) as file:
                rows = (row for part in file.iter_batches(_PROBLEMS_AT_ONCE) for row in part.to_pylist())
                self.held.by_problem = {row["problem_id"]: row["answers"].decode() for row in rows}
        else:
            shards = Shards.of(self.profile, problems["prompt_key"]) if self.profile else Shards([], set())
            self.held = answers_in(shards, problems)

    def writer(self) -> Callable[[Path], None]:
        """It writes them into a state's folder as they are now, whenever it is called."""
        return partial(write_answers, list(self.held.by_problem.items()))


def write_answers(answers: list[tuple[str, str]], state: Path) -> None:
    """A few at a time and as bytes, since a string that Arrow has read keeps a second copy of itself."""
    if not answers:
        return
    with pq.ParquetWriter(state / _FILE, _SCHEMA, compression="zstd") as file:
        for first in range(0, len(answers), _PROBLEMS_AT_ONCE):
            part = answers[first : first + _PROBLEMS_AT_ONCE]
            file.write_table(pa.table([[name for name, _ in part], [own.encode() for _, own in part]], schema=_SCHEMA))
