"""Finds the program in an answer."""

import re
import textwrap
from pathlib import PurePath

from sgpo_core.problems.cleaning.suites import Suite
from sgpo_core.rewards.math.extract import reply_of

_OPENING = re.compile(r"(?P<indent>[ \t]*)[^`]*?(?P<fence>`{3,})[ \t]*(?P<language>[\w+#-]*)[ \t]*")
_ALIASES = {"python": "py", "python3": "py", "c++": "cpp", "cc": "cpp", "rust": "rs", "javascript": "js", "bash": "sh"}
_NOT_PROGRAMS = {"text", "txt", "plaintext", "output", "console", "json", "sh", "shell"}


def program_in(answer: str, suite: Suite, file: str) -> str | None:
    """The last block that defines the entry point, or else the last in the language. With no block, the whole reply."""
    reply, language = reply_of(answer.replace("\r\n", "\n"), ""), PurePath(file).suffix[1:]
    blocks = _blocks(reply)
    own = [text for name, text in blocks if name == language] or [
        text for name, text in blocks if name not in _NOT_PROGRAMS
    ]
    defining = [text for _, text in blocks if _defines(text, suite.entry_point)]
    program = (defining or own or ["" if blocks else reply])[-1]
    return completed(program, suite) if program.strip() else None


def completed(program: str, suite: Suite) -> str:
    """A function's body gets the signature that it continues."""
    is_body = re.match(r"(?:[ \t]*(?:#.*)?\n)*[ \t]+\S", program) and not _defines(program, suite.entry_point)
    return suite.starter + program if suite.starter and is_body else textwrap.dedent(program)


def _defines(program: str, name: str | None) -> bool:
    return bool(name and re.search(rf"^[ \t]*(?:def|class) {name}\b", program, re.MULTILINE))


def _blocks(reply: str) -> list[tuple[str, str]]:
    """Each with its language. The last may be left open, and the prompt may have opened the first."""
    blocks: list[tuple[str, list[str]]] = []
    lines, opened = reply.split("\n"), None
    for line in lines:
        if opened is None:
            if "```" in line and (opened := _OPENING.fullmatch(line)):
                blocks.append((_ALIASES.get(name := opened["language"].lower(), name), []))
        elif line.strip().startswith(opened["fence"]):
            opened = None
        else:
            blocks[-1][1].append(line.removeprefix(opened["indent"]))
    if len(blocks) == 1 and opened and not opened["language"] and not "".join(blocks[0][1]).strip():
        return [("", reply.partition("```")[0])]
    return [(name, "\n".join(own)) for name, own in blocks]
