"""Which problems to read, how to read them, and how to turn them into prompts."""

import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, field_validator

from sgpo_core.config.section import Section


def _as_tuple(value: Any) -> Any:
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
Texts = Annotated[tuple[Text, ...], BeforeValidator(_as_tuple)]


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
    """The encoding of text files, such as `cp1251` or `gbk`. UTF-8, UTF-16 and Windows-1252 need none."""
    where: dict[str, Annotated[tuple[str, ...], Field(min_length=1)]] = Field(default_factory=dict)
    """Keep the rows whose columns have these values, as in `{"details.level" = "L3", domain = ["Biology"]}`."""
    include: Text | None = None
    """Keep only the problems that match this regular expression."""
    exclude: Text | None = None
    """Leave out the problems that match this regular expression."""
    strip: bool | Texts = False
    """`true` removes the problems' own answer instructions; regular expressions remove what they match."""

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
    """A file, a folder, a glob, a Hugging Face data set (`owner/name`) or `builtin:NAME`."""
    name: Text | None = None
    """What reports call it. By default, the file's or the data set's name."""


class TrainSource(Source):
    """Where there are several splits, reads the one meant for training."""

    default_splits = ("train",)

    holdout: float = 0.0
    """The share that is set aside as a benchmark."""
    is_holdout: bool = False
    """Whether to read that share, instead of the rest."""


class EvalSource(Source):
    """Where there are several splits, reads a held-out one."""

    default_splits = ("test", "validation")


class DataSettings(Reading):
    """The training problems and the benchmarks. The reading options here apply to `train`."""

    train: Text = "builtin:arithmetic"
    """A file, a folder, a glob, a Hugging Face data set (`owner/name`) or `builtin:NAME`."""
    eval: Annotated[tuple[Text | Source, ...], BeforeValidator(_as_tuple)] = ("builtin:arithmetic-test",)
    """The benchmarks: each a path, a table with `path` and its own reading options, or `holdout:SHARE` of `train`."""
    limit: int | None = Field(default=None, ge=1)
    """Train on a seeded subset of this many problems. A larger limit only adds problems."""
    seed: int = Field(default=0, ge=0)
    """Seeds that subset, a holdout and the built-in problems."""
    max_prompt_tokens: int | None = Field(default=None, ge=1)
    """Drop longer prompts. By default, those that leave the answer no room in the model's context."""
    keep_overlap: bool = False
    """Train on problems that are also in a benchmark."""

    def train_source(self) -> Source:
        reading = {option: getattr(self, option) for option in Reading.model_fields}
        return TrainSource(path=self.train, holdout=sum(map(_holdout_share, self.eval)), **reading)

    def eval_sources(self) -> list[Source]:
        holdout = self.train_source().model_copy(update={"name": "holdout", "is_holdout": True})
        given = (EvalSource(path=each) if isinstance(each, str) else EvalSource(**dict(each)) for each in self.eval)
        return [holdout if _holdout_share(source) else source for source in given]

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


class WorkedExample(Section):
    problem: Text
    answer: Text


class PromptSettings(Section):
    """What the model is asked."""

    template: str = "{problem}\n\nPlease reason step by step, and put your final answer within \\boxed{}."
    """The user's message. `{problem}` stands for the problem; other braces are plain text."""
    system: str | None = None
    """The system message. By default, the row's own or else the chat template's."""
    examples: tuple[WorkedExample, ...] | None = None
    """Few-shot examples, each a table of `problem` and `answer`. They come before the problem, as earlier turns."""

    @field_validator("template")
    @classmethod
    def _holds_the_problem(cls, template: str) -> str:
        if "{problem}" not in template:
            raise ValueError("the template must contain {problem}")
        if "\boxed" in template:
            raise ValueError(r"\boxed was read as a backspace: in TOML, write it in 'single quotes' or as \\boxed")
        return template
