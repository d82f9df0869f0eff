"""Earlier answers in the store: in shards of samples, and beside a training state."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq

from sgpo_core.rl.earlier_answers import EarlierAnswers
from sgpo_core.stages.made import Made
from sgpo_core.stages.shards import SAMPLES, Shards
from sgpo_core.stages.subset import Subset

_FILE = "answers.parquet"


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
            self.held.by_problem = dict(pl.read_parquet(state / _FILE, glob=False).iter_rows())
        else:
            shards = Shards.of(self.profile, problems["prompt_key"]) if self.profile else Shards([], set())
            self.held = answers_in(shards, problems)

    def writer(self) -> Callable[[Path], None]:
        """It writes them into a state's folder as they are now, whenever it is called."""
        held = dict(self.held.by_problem)

        def write(state: Path) -> None:
            if held:
                pl.DataFrame({"problem_id": held.keys(), "answers": held.values()}).write_parquet(state / _FILE)

        return write
