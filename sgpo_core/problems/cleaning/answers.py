"""From one row to its options and its gold."""

import re
from typing import Any

from sgpo_core.problems.cells import as_text, lookup, plain_name, structured
from sgpo_core.problems.cleaning.choices import Options, options_of, shuffled
from sgpo_core.problems.cleaning.golds import PLACEHOLDER, gold_of, is_object
from sgpo_core.problems.cleaning.messages import messages_in
from sgpo_core.problems.cleaning.numerals import comparable
from sgpo_core.problems.cleaning.questions import Question, competing
from sgpo_core.problems.columns import Layout, holds_working
from sgpo_core.problems.formats.rows import Values
from sgpo_core.problems.problem_set import Unusable

_LONGEST_PLAIN_GOLD = 200
_ASKS_FOR_ORDER = re.compile(
    r"\b(?:(?:as|in|return|output) (?:a|the) (?:\w+ )?list|sort|(?:\w+ing|in|what) order|ordered"
    r"|(?:give|find|is) the (?:\w+ )?(?:point|pair|matrix)|vector|(?<!-)coordinates|tuple|array|permutation"
    r"|respectively|(?:smallest|least|lowest|largest|greatest|highest) (?:first|to))\b",
    re.IGNORECASE,
)
# "Find the quotient and remainder" and "solve for x and y", but not "find the real and complex roots".
ASKS_FOR_SEVERAL = re.compile(
    r"\b(?:(?:find|give|compute|calculate|determine|state|what (?:is|are)) (?:the|its|their) (?:\w+,? ){1,3}?and "
    r"(?!(?:\w+ ){1,2}(?:roots|solutions|zeros|values of [a-z] |factors|divisors)\b)"
    r"|(?:find|solve for|values of|what are) (?:\$?[a-z]\$?,? ){1,4}and \$?[a-z]\b"
    r"|and (?:its|their|how (?:many|much)|what is|(?:the )?remainder)\b)",
    re.IGNORECASE,
)
# A lone sign marks an empty cell, unless the problem asks for a sign.
_LONE_SIGN = re.compile(r"(?:\\text\{)?[-–—−_/]\}?")
_ASKS_FOR_SIGN = re.compile(
    r"\b(?:sign|symbol|operator|operation|character|punctuation|morse|print|plus or minus|positive or negative)s?\b"
    r"""|["'`(][-–—−_/]["'`)]|\+ ?(?:,|or) ?[-−]|符号""",
    re.IGNORECASE,
)
_CHARGE = re.compile(r"charge|\b(?:an)?ions?\b|oxidation|valenc", re.IGNORECASE)


def options_in(values: Values, layout: Layout, question: Question) -> Options | None:
    gold = next(filter(None, (as_text(lookup(values, path)) for path in layout.answer)), "")
    if wrong := [text for name in layout.distractors if (text := as_text(values[name]))]:
        return shuffled(question.text, [*wrong, gold])
    if layout.may_be_parameters:
        letters = set(re.findall(r"\w", gold.upper())) if gold.isupper() else {gold.strip("(). ").upper()}
        is_an_option = gold[:2].isalpha() and gold in (as_text(values[name]) for name in layout.choices)
        if not (is_an_option or letters <= set(map(str.upper, layout.choices))):
            return None
    objects = (cell for path in layout.problem[-1:] if isinstance(cell := structured(lookup(values, path)), dict))
    nested = [lookup(cell, "choices") or lookup(cell, "options") for cell in objects]
    return options_of([lookup(values, name) for name in layout.choices] or nested)


def gold_in(values: Values, layout: Layout, question: Question, options: Options | None) -> tuple[str, str]:
    """The gold, and the column that gave it."""
    if layout.code and (output := as_text(values[layout.answer[0]])):
        return output, layout.answer[0]
    golds: dict[str, str] = {}
    failure = Unusable("empty gold")
    filled = (rank for rank in (layout.answer, *layout.spare_answers) if any(_is_filled(values, each) for each in rank))
    for path in next(filled, ()):
        value = lookup(values, path)
        try:
            if holds_working(path) and (messages := messages_in(value)):
                reply = messages[-1]["content"] if messages[-1]["role"] != "user" else ""
                given = (lookup(each, key) for each in structured(value) for key in ("ground_truth", "answer"))
                value = next((each for each in given if each is not None), reply)
            worked = not options and _may_be_working(path, value, layout)
            brackets = _brackets(values, question) if isinstance(structured(value), list | dict) else ""
            # The cell may repeat an option's text, with the dollar signs that a gold loses.
            if options and (gold := as_text(value)) in options.texts and gold:
                golds[path] = options.letter_of_text(gold) if layout.distractors else options.letters(value, gold)
            elif gold := gold_of(value, worked=worked, brackets=brackets):
                if not options:
                    _require_clear_sign(gold, question.text)
                golds[path] = options.letters(value, gold) if options else gold
        except Unusable as error:
            failure = error
    if not golds:
        raise failure
    # Countdown repeats one key of its object, the `target`, as a column.
    golds = {path: gold for path, gold in golds.items() if is_object(gold)} or golds
    if len(golds) > 1 and len(set(map(comparable, golds.values()))) > 1:
        raise competing("answer", golds)
    return next((gold, path) for path, gold in golds.items())


def _require_clear_sign(gold: str, problem: str) -> None:
    if _LONE_SIGN.fullmatch(gold) and not _ASKS_FOR_SIGN.search(problem):
        raise Unusable(PLACEHOLDER)
    # (7) may also be the number of an option that the problem lists, and 2- an ion's charge.
    in_brackets = re.fullmatch(r"\([\d.]+\)", gold) and not re.search(rf"(?<![\d.]){re.escape(gold[1:])}", problem)
    if in_brackets or (re.fullmatch(r"[\d.]+-", gold) and not _CHARGE.search(problem)):
        raise Unusable("gold may be an accountant's negative: write (7) and 7- as -7 or 7")


def _brackets(values: Values, question: Question) -> str:
    """Those of a list or a tuple, where the order of a gold's parts counts."""
    if as_text(lookup(values, "answer_type")).startswith("list") or _ASKS_FOR_ORDER.search(question.text):
        return "[]"
    return "()" if ASKS_FOR_SEVERAL.search(question.text) else ""


def _is_filled(values: Values, path: str) -> bool:
    return as_text(lookup(values, path)).casefold() not in ("", "[]", "null", "nan")


def _may_be_working(path: str, value: Any, layout: Layout) -> bool:
    """An `answer` may be the working too: when it is long, or stands next to a `final_answer`."""
    if holds_working(path):
        return True
    rivalled = len(layout.answer) > 1 and plain_name(path) == "answer"
    return not layout.answer_named and isinstance(value, str) and (rivalled or len(value) > _LONGEST_PLAIN_GOLD)
