"""Strings of several tokens that end an answer. They are looked for in its text, however that was tokenised."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

_CLOSING_TAG = re.compile(r"\s*</[\w:-]+>\s*")


@dataclass(frozen=True)
class StopStrings:
    """It names its tokenizer by the folder, since it travels to the ranks with every request."""

    strings: tuple[str, ...]
    folder: str
    trust_remote_code: bool = False

    def end(self, tokens: Sequence[int], start: int = 0) -> int | None:
        """The count of tokens that completes the first of them. The first `start` are known to complete none."""
        for end in range(start + 1, len(tokens) + 1):
            if _may_complete(self, tokens[end - 1]):
                # No token is shorter than a byte, and some tokenizers drop the first one's leading space.
                reach = 1 + max(len(string.encode()) for string in self.strings)
                if any(map(self.text(tokens[max(0, end - reach) : end]).__contains__, self.strings)):
                    return end
        return None

    def cut(self, text: str) -> str:
        """Before the first of them. A closing tag stays, since it is part of the answer's format."""
        found = ((text.find(string) + len(string), string) for string in self.strings if string in text)
        end, string = min(found, default=(len(text), ""))
        return text[: end if _CLOSING_TAG.fullmatch(string) else end - len(string)]

    def text(self, tokens: Sequence[int]) -> str:
        tokenizer = _tokenizer(self.folder, self.trust_remote_code)
        return str(tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))


@cache
def _tokenizer(folder: str, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)


@cache
def _may_complete(stops: StopStrings, token: int) -> bool:
    """Few tokens can, which saves decoding at nearly every step."""
    piece = stops.text([token, token])
    return not piece or "\ufffd" in piece or any(string[-1] in piece for string in stops.strings)
