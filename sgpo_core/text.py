"""Keeps users' and models' text as text, wherever it is shown."""

import re
from collections.abc import Mapping

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MARKDOWN = re.compile(r"[\\`*_\[\]()<>|#~&!$]|:(?=//)|(?<=www)\.")


def filled(template: str, values: Mapping[str, str]) -> str:
    """With each `{name}` replaced in one pass, so that braces within a value stay text, as all others do."""
    return re.sub(r"\{([^{}]+)\}", lambda found: values.get(found[1], found[0]), template)


def printable(text: str) -> str:
    """With control characters spelled out, so that a terminal does not obey them."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def markdown_text(text: str) -> str:
    """On one line, with nothing that Markdown or HTML would act on."""
    return _MARKDOWN.sub(r"\\\g<0>", " ".join(printable(text).split()))


def shortened(text: str, limit: int) -> str:
    """Its start, with an ellipsis that counts towards the limit."""
    return text if len(text) <= limit else f"{text[: limit - 1]}…"
