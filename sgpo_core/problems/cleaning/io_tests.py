"""Tests that are an input with its output: a program's streams, or the calls of a function."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from sgpo_core.problems.cleaning.assertions import parsed
from sgpo_core.problems.problem_set import Unusable

_GIVEN = ("inputs", "input", "stdin")
_WANTED = ("outputs", "output", "expected_output", "expected", "stdout")
_NAMES_NO_FUNCTION = "so name the function that they call in a column `entry_point`"
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,99}")
_KEYWORD = re.compile(r"\s*[A-Za-z_]\w*\s*=")


class Pair(NamedTuple):
    given: Any
    wanted: Any
    function: str | None
    is_apps: bool
    """Whether it has the form of APPS, which TACO and DeepCoder kept together with its habits."""

    @property
    def is_call_as_text(self) -> bool:
        """LeetCodeDataset's `n = 3`."""
        return bool(self.function and isinstance(self.given, str) and _KEYWORD.match(self.given))


class Call(NamedTuple):
    function: str
    arguments: list[Any]
    keywords: dict[str, Any]
    results: list[Any]
    """One for each way to read the row's results. A program must fit one way throughout."""


def pairs_in(test: dict[str, Any], own_function: str | None, rows_function: str | None) -> Iterator[Pair]:
    """From one test, or from a table that lists all inputs and all outputs."""
    given, wanted = ([test[name] for name in names if test.get(name) is not None] for names in (_GIVEN, _WANTED))
    kind = str(test.get("testtype") or test.get("type") or "")
    function = None if kind.startswith("stdin") else own_function or rows_function
    if not given or not (wanted or (function and any(name in test for name in _WANTED))):
        raise Unusable("a test lacks its `input` or its `output`")
    if kind.startswith("function") and not function:
        raise Unusable(f"tests are calls, {_NAMES_NO_FUNCTION}")
    inputs, outputs = given[0], wanted[0] if wanted else None
    # CodeContests lists all inputs under `input`.
    lists_texts = not (function or kind) and isinstance(inputs, list) and all(isinstance(own, str) for own in inputs)
    if test.get("inputs") is None and not lists_texts:
        yield Pair(inputs, outputs, function, is_apps=bool(own_function))
    elif isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs):
        yield from (Pair(*own, function, is_apps=True) for own in zip(inputs, outputs, strict=True))
    else:
        raise Unusable("tests have unequal numbers of inputs and outputs")


def stream_of(pair: Pair) -> tuple[str, str]:
    return _text(pair.given, "stdin").removesuffix("\n") + "\n", _text(pair.wanted, "stdout")


def _text(value: Any, stream: str) -> str:
    if isinstance(value, dict) and stream in value:
        if any(own for name, own in value.items() if name != stream):
            raise Unusable("a test asks for more than `stdin` and `stdout`")
        value = value[stream]
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        value = "\n".join(value)
    if type(value) not in (str, int, float):
        raise Unusable(f"tests hold values that are no text, {_NAMES_NO_FUNCTION}")
    return str(value).replace("\r\n", "\n")


def calls_of(pairs: Sequence[Pair], starter: str) -> tuple[Call, ...]:
    """The signature in the row's starter code settles what its values leave open."""
    signature = re.search(rf"^[ \t]*def {pairs[0].function}\((.*?)(?:->([^:]*))?:[ \t]*$", starter, re.M | re.S)
    takes, returns = signature.groups("") if signature else ("", "")
    if re.search(r"Node\b", takes + returns):
        raise Unusable("the function takes or returns nodes, which pairs cannot hold, so it needs a `test`")
    calls = [_call(pair, returns.strip()) for pair in pairs]
    if all(pair.is_apps and not isinstance(pair.given, str) for pair in pairs):
        calls = _with_results_unwrapped(calls, returns.strip())
        calls = calls if "ict[str" in takes else _with_whole_number_keys(calls)
    return tuple(calls)


def _call(pair: Pair, returns: str) -> Call:
    given, wanted, function = pair.given, pair.wanted, str(pair.function)
    if pair.is_call_as_text:
        return Call(function, [], _keywords(given), [wanted if returns == "str" else _literal(wanted)])
    if not isinstance(given, str):
        return Call(function, given if isinstance(given, list) else [given], {}, [wanted])
    try:
        # LiveCodeBench writes each argument as a line of JSON.
        arguments = [json.loads(line) for line in given.split("\n") if line.strip()]
        return Call(function, arguments, {}, [json.loads(wanted)])
    except (ValueError, TypeError):
        raise Unusable("a call's arguments or result are not JSON") from None


def _keywords(text: str) -> dict[str, Any]:
    match tree.body if (tree := parsed(f"f({text})")) else None:
        case [ast.Expr(ast.Call(ast.Name(), [], keywords))]:
            with suppress(ValueError, TypeError):
                return {str(own.arg): ast.literal_eval(own.value) for own in keywords}
    raise Unusable("a call's arguments are not Python's literals")


def _literal(text: Any) -> Any:
    """As `print` wrote it, so a string has no quotes."""
    match tree.body if isinstance(text, str) and (tree := parsed(text)) else None:
        case [ast.Expr(value)]:
            with suppress(ValueError, TypeError):
                return ast.literal_eval(value)
    return text


def _with_results_unwrapped(calls: list[Call], returns: str) -> list[Call]:
    """Some rows put every result in a list of one, and nothing says which rows."""
    results = [call.results[0] for call in calls]
    if not all(isinstance(result, list) and len(result) == 1 for result in results):
        return calls
    if returns.lower().startswith("list") and not all(isinstance(result[0], list) for result in results):
        return calls
    only_inner = returns in ("int", "float", "str", "bool")
    return [call._replace(results=call.results[0] + ([] if only_inner else call.results)) for call in calls]


def _with_whole_number_keys(calls: list[Call]) -> list[Call]:
    """JSON made texts of them. They stay texts in an argument that has any other key, in any test."""
    texts = {place for call in calls for place, own in enumerate(call.arguments) if not _has_only_number_keys(own)}
    return [
        call._replace(arguments=[own if place in texts else _numbered(own) for place, own in enumerate(call.arguments)])
        for call in calls
    ]


def _has_only_number_keys(value: Any) -> bool:
    return not isinstance(value, dict) or all(_WHOLE_NUMBER.fullmatch(str(key)) for key in value)


def _numbered(value: Any) -> Any:
    if not (isinstance(value, dict) and _has_only_number_keys(value)):
        return value
    return {int(key): _numbered(own) for key, own in value.items()}
