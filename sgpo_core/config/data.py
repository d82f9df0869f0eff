"""Which problems to read, and how to read them."""

import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, JsonValue, field_validator

from sgpo_core.config.section import Section

GYM = "gym:"


def as_tuple(value: Any) -> Any:
    return (value,) if isinstance(value, str | Mapping) else value


def _as_text(value: Any) -> Any:
    """`--set data.split=2024` arrives as a number, and callers in Python pass paths."""
    return str(value) if isinstance(value, PurePath) or type(value) is int else value


def _conditions(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, tuple[str, ...]]]:
    """TOML reads `details.level = "L3"` as nested tables: give it back its dotted name."""
    for column, wanted in table.items():
        if isinstance(wanted, Mapping):
            yield from _conditions(wanted, f"{prefix}{column}.")
        else:
            yield f"{prefix}{column}", tuple(map(str, wanted if isinstance(wanted, list | tuple) else [wanted]))


Text = Annotated[str, Field(min_length=1), BeforeValidator(_as_text)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(as_tuple)]


class Reading(Section):
    """How a source is read. Common shapes need none of this."""

    config: Text | None = None
    """The config of a Hugging Face data set."""
    split: Text | None = None
    """The split of a data set or folder, or the sheet of a workbook."""
    problem_column: Texts = ()
    """The column that holds the problem, or several to join. Dots reach nested columns."""
    answer_column: Text | None = None
    """The column that holds the gold answer, or a solution that ends in it."""
    choices_column: Texts = ()
    """The column that holds a list of options, or a column for each option."""
    encoding: Text | None = None
    """The encoding of text files that are not UTF-8 and have no byte-order mark, such as `cp1252` or `gbk`."""
    decimal_comma: bool | None = None
    """Whether the gold `7,5` is 7.5, for a file that leaves this unclear."""
    where: dict[str, Annotated[tuple[str, ...], Field(min_length=1)]] = Field(default_factory=dict)
    """Keep the rows with these values, as in `{"details.level" = "L3", domain = ["Biology"], id = "11..510"}`."""
    include: Text | None = None
    """Keep only the problems that match this regular expression."""
    exclude: Text | None = None
    """Leave out the problems that match this regular expression."""
    strip: bool | Texts = False
    """`true` removes the problems' own answer instructions; regular expressions remove what they match."""
    gym: dict[str, JsonValue] = Field(default_factory=dict)
    """The options of a `gym:TASK` source: `size`, and any of the task's own."""

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError(f"Python knows no text encoding {encoding!r}") from None
        return encoding

    @field_validator("where", mode="before")
    @classmethod
    def _flatten(cls, value: Any) -> Any:
        return dict(_conditions(value)) if isinstance(value, Mapping) else value


class Source(Reading):
    """A set of problems and how to read it."""

    default_splits: ClassVar[tuple[str, ...]] = ()

    path: Text
    """A file, a folder, a glob, a Hugging Face data set (`owner/name`), `builtin:NAME` or `gym:TASK`."""
    name: Text | None = None
    """What reports call it. By default, the file's or the data set's name."""


class ProblemSource(Source):
    """Its tables replace single settings of the sections of the same names, for its own problems."""

    prompt: dict[str, Any] = Field(default_factory=dict)
    reward: dict[str, Any] = Field(default_factory=dict)


class WeightedSource(ProblemSource):
    weight: float = Field(default=1.0, gt=0, le=100)
    """How often an epoch visits each of its problems, on average."""


class TrainSource(WeightedSource):
    """Where there are several splits, reads the one meant for training."""

    default_splits = ("train",)

    holdout: float = 0.0
    """The share that is set aside as a benchmark."""
    is_holdout: bool = False
    """Whether to read that share, instead of the rest."""


class EvalSource(ProblemSource):
    """Where there are several splits, reads a held-out one."""

    default_splits = ("test", "validation")


class DataSettings(Reading):
    """The training problems and the benchmarks. The reading options here apply to `train`."""

    train: Text | Annotated[tuple[Text | WeightedSource, ...], BeforeValidator(as_tuple), Field(min_length=1)] = (
        "builtin:arithmetic"
    )
    """A file, a folder, a glob, a data set (`owner/name`), `builtin:NAME` or `gym:TASK`; or a list of sources."""
    eval: Annotated[tuple[Text | ProblemSource, ...], BeforeValidator(as_tuple)] = ("builtin:arithmetic-test",)
    """The benchmarks: each a path, a table with `path` and its own options, or `holdout:SHARE` of `train`."""
    limit: int | None = Field(default=None, ge=1)
    """Train on a seeded subset of this many problems of each source. A larger limit only adds problems."""
    seed: int = Field(default=0, ge=0)
    """Seeds that subset, a holdout and the built-in problems."""
    max_prompt_tokens: int | None = Field(default=None, ge=1)
    """Drop longer prompts. By default, those that leave the answer no room in the model's context."""
    keep_overlap: bool = False
    """Train on problems that are also in a benchmark."""

    def train_sources(self) -> list[TrainSource]:
        shared = self.model_dump(include=set(Reading.model_fields))
        shared["holdout"] = sum(map(_holdout_share, self.eval))
        given = [self.train] if isinstance(self.train, str) else self.train
        own = ({"path": each} if isinstance(each, str) else each.model_dump(exclude_unset=True) for each in given)
        return [TrainSource(**shared | options) for options in own]

    def eval_sources(self) -> list[ProblemSource]:
        """A holdout is one benchmark for each training source."""
        sources: list[ProblemSource] = []
        for each in self.eval:
            if _holdout_share(each):
                sources += [source.model_copy(update={"is_holdout": True}) for source in self.train_sources()]
            else:
                sources.append(EvalSource(path=each) if isinstance(each, str) else EvalSource(**dict(each)))
        return sources

    @field_validator("eval")
    @classmethod
    def _one_plain_holdout(cls, benchmarks: tuple[str | Source, ...]) -> tuple[str | Source, ...]:
        holdouts = [each for each in benchmarks if _holdout_share(each)]
        if len(holdouts) > 1 or any(isinstance(each, Source) for each in holdouts):
            raise ValueError('takes one "holdout:SHARE" at most, which is read as `train` is and has no options')
        return benchmarks


def _holdout_share(benchmark: str | Source) -> float:
    name = benchmark if isinstance(benchmark, str) else benchmark.path
    if not name.startswith("holdout:"):
        return 0.0
    if not re.fullmatch(r"holdout:0?\.\d*[1-9]\d*", name):
        raise ValueError(f"{name} needs a share between 0 and 1, as in holdout:0.2")
    return float(name.removeprefix("holdout:"))
