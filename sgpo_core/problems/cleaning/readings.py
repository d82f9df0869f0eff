"""Golds that can be read in two ways. The rest of their column settles which, or reading stops."""

import re
from typing import Any

import polars as pl

from sgpo_core.problems.cleaning.answers import ASKS_FOR_SEVERAL
from sgpo_core.problems.formats.rows import Malformed, Request, unclear_comma

_NUMBER = r"(?:\d+(?:(?:[., ]|\{,\})\d{3})*(?:\.\d+)?|(?:\d+ )?\d+/\d+)(?: ?(?:[·×*x]|\\cdot|\\times) ?10\^?\S+)?"
_UNIT = r"(?:\\?%|[°\p{Sc}]\pL?|\\(?:text|mathrm)\{[^,]*|\pL(?:\^?[23²³]|[ /.]*\pL)*)"
_QUANTITY = rf"^(?:\pL ?= ?)?(?:\pL{{0,3}}\\?\p{{Sc}}|\p{{Lu}}{{3}})? ?[-+]?{_NUMBER}(?: ?{_UNIT})?\.?$"
# 1,250 and 1.250 are numbers with either decimal sign.
_EITHER_SIGN = r"^\D*[1-9]\d{0,2}(?:[.,]|\{,\})\d{3}(?:\.?$|\.?[^\d.,])"
_ASKS_FOR_LIST = re.compile(
    r"\bseparated by (?:a )?comma|\bcomma.separated|\bwhich (?:\w+ ){0,5}are\b"
    r"|\b(?:find|list|enter|give|name|select|determine|compute|what are) "
    r"(?:all|every|both|the (?:\w+ ){0,2}(?:roots|solutions|zeros|values|numbers|integers|factors|divisors))\b",
    re.IGNORECASE,
)
_MAY_HAVE_ROOTS = re.compile(r"(?i)\bsolve\b.{0,200}(?:\^|²|\*\*|\|)")


def with_decimal_points(rows: pl.DataFrame, request: Request, *, strict: bool) -> pl.DataFrame:
    """7,5 is 7.5 in a column of numbers, and a list where the problem asks for one, unless both or neither hold.

    Without `strict`, only the setting or the file's own convention changes a gold.
    """
    gold, with_point, stated = pl.col("answer"), pl.col("with_point"), request.source.decimal_comma
    changes = (with_point != gold).fill_null(False)
    if strict and stated is None:
        changes &= pl.col("row").is_in(_decimal_rows(rows.with_columns(changes=changes), request))
    else:
        changes &= pl.lit(stated or request.decimal_comma)
    for example, read in rows.filter(changes).select(gold, with_point).head(1).rows():
        request.notes.append(f"Commas in golds were read as decimal signs, so {example} is {read}.")
    return rows.with_columns(answer=pl.when(changes).then(with_point).otherwise(gold))


def _decimal_rows(rows: pl.DataFrame, request: Request) -> list[int]:
    changes, either_sign = pl.col("changes"), pl.col("answer").str.contains(_EITHER_SIGN)
    others = rows.filter(~changes | either_sign)["answer"]
    holds_numbers = len(others) > 0 and others.str.contains(_QUANTITY).all()
    rows = rows.filter(changes).with_columns(is_quantity=pl.col("with_point").str.contains(_QUANTITY))
    decimals = [row["row"] for row in rows.filter(~either_sign).to_dicts() if _is_decimal(row, holds_numbers, request)]
    grouped = rows.filter(either_sign)
    if not (len(grouped) and (decimals or request.decimal_comma)):
        return decimals
    # 3,125 follows the decimals around it, unless it outnumbers them or the column has points too.
    if not request.decimal_comma and (len(grouped) > len(decimals) or others.str.contains(r"\.\d").any()):
        raise unclear_comma(grouped["answer"][0], grouped["row"][0], request)
    return [*decimals, *grouped["row"]]


def _is_decimal(row: dict[str, Any], holds_numbers: bool, request: Request) -> bool:
    problem = row["problem"]
    asks_for_list = "," in row["answer"] and bool(_ASKS_FOR_LIST.search(problem) or ASKS_FOR_SEVERAL.search(problem))
    is_number = holds_numbers or request.decimal_comma
    if not row["is_quantity"]:
        # Such as 2,3\sqrt{2}, which only a column of numbers puts in doubt.
        if holds_numbers and not asks_for_list:
            raise unclear_comma(row["answer"], row["row"], request)
        return False
    if not problem:
        return is_number  # Only `sgpo grade` takes such a row.
    if is_number == asks_for_list or (is_number and not request.decimal_comma and _MAY_HAVE_ROOTS.search(problem)):
        raise unclear_comma(row["answer"], row["row"], request)
    return is_number


def with_one_kind_of_option(rows: pl.DataFrame, request: Request) -> pl.DataFrame:
    """Among the options 1, 2 and 4, the gold 2 is a position or a text: whichever the column's other golds are."""
    position, text = pl.col("by_position"), pl.col("by_text")
    doubtful = (position != text).fill_null(False)
    has_positions, has_texts = (
        len(rows.filter(one.is_not_null() & other.is_null())) > 0 for one, other in ((position, text), (text, position))
    )
    if has_positions != has_texts:
        chosen = position if has_positions else text
        return rows.with_columns(answer=pl.when(doubtful).then(chosen).otherwise("answer"))
    # A cell that is typed as a number is a position by default. Text may be either, since CSV has nothing else.
    for row in rows.filter(doubtful & (pl.col("answer") == text)).head(1).to_dicts():
        raise Malformed(
            f"the gold is option {row['by_text']} by its text, and {row['by_position']} as a position from 0. "
            "Give golds as letters.",
            row["row"],
            request.unit,
        )
    return rows
