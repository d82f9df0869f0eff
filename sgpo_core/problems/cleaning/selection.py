"""The filters and the stripping that a source's settings ask for."""

import re
from typing import Any

import polars as pl

from sgpo_core.config.data import Source
from sgpo_core.errors import InputError
from sgpo_core.problems.cells import as_text, lookup
from sgpo_core.problems.formats.rows import Values
from sgpo_core.problems.prompts.instructions import unwrapped

_EXAMPLES = 12
_RANGE = re.compile(r"(?P<prefix>\D*)(?P<first>\d{1,18})\.\.(?P<last>\d{1,18})")


def _is_among(text: str, wanted: set[str], ranges: list[re.Match[str]]) -> bool:
    numbers = ((re.fullmatch(rf"{re.escape(own['prefix'])}(\d{{1,18}})", text), own) for own in ranges)
    return text in wanted or any(
        found and int(own["first"]) <= int(found[1]) <= int(own["last"]) for found, own in numbers
    )


class Selection:
    """Patterns run in polars' engine, which takes linear time and knows classes such as \\p{Han}."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.patterns = () if isinstance(source.strip, bool) else source.strip
        self.wanted = {column: {each.casefold() for each in values} for column, values in source.where.items()}
        self.ranges = {column: list(filter(None, map(_RANGE.fullmatch, own))) for column, own in self.wanted.items()}
        self.examples: dict[str, set[str]] = {column: set() for column in source.where}
        for pattern in filter(None, (source.include, source.exclude, *self.patterns)):
            try:
                pl.Series([""]).str.contains(pattern)
            except pl.exceptions.PolarsError as error:
                cause = str(error).partition("This error occurred")[0].strip()
                raise InputError(f"'{pattern}' is not a valid regular expression: {cause}") from error

    def keeps(self, values: Values) -> bool:
        """Whether the row meets `where`. A list, such as tags, needs one wanted item."""
        verdicts = []
        for column, wanted in self.wanted.items():
            value: Any = lookup(values, column)
            texts = [as_text(each) for each in (value if isinstance(value, list) else [value])]
            if len(self.examples[column]) < _EXAMPLES:
                self.examples[column].update(text[:40] for text in texts if text)
            verdicts.append(any(_is_among(text.casefold(), wanted, self.ranges[column]) for text in texts))
        return all(verdicts)

    def explain(self) -> str:
        """What the filtered columns hold, for when nothing is left."""
        return "".join(
            f" The column {column!r} holds values such as {', '.join(map(repr, sorted(seen)))}."
            if seen
            else f" No row has a value in {column!r}."
            for column, seen in self.examples.items()
        )

    def apply(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Strip first, so that the filters see the problem and not its wrapper."""
        problem = pl.col("problem")
        if self.source.strip is True:
            bare = pl.Series([unwrapped(text) for text in rows["problem"]], dtype=pl.String)
            rows = rows.with_columns(problem=bare)
        for pattern in self.patterns:
            rows = rows.with_columns(problem.str.replace_all(pattern, "").str.strip_chars())
        if self.source.include:
            rows = rows.filter(problem.str.contains(self.source.include))
        if self.source.exclude:
            rows = rows.filter(~problem.str.contains(self.source.exclude))
        return rows
