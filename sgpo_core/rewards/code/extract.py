"""Finds the program in an answer."""

import ast
import re
import textwrap
from pathlib import PurePath

from sgpo_core.problems.cleaning.suites import Suite, parsed
from sgpo_core.rewards.math.extract import reply_of

_OPENING = re.compile(r"(?P<indent>[ \t]*)[^`]*?(?P<fence>`{3,})[ \t]*(?P<language>[\w+#-]*)[ \t]*")
_ALIASES = {"python": "py", "python3": "py", "c++": "cpp", "cc": "cpp", "rust": "rs", "javascript": "js", "bash": "sh"}
_READS = re.compile(r"\binput\(|\bstdin\b|open\(0\)|\bmain\s*\(")
_NOT_PROGRAMS = {"text", "txt", "plaintext", "output", "console", "json", "sh", "shell"}


def program_in(answer: str, suite: Suite, file: str) -> str | None:
    """The last block that defines what is tested or reads input, or else the last one, or the whole reply."""
    reply, language = reply_of(answer.replace("\r\n", "\n"), ""), PurePath(file).suffix[1:]
    blocks = _blocks(reply) or [("", reply)]
    texts = [text for name, text in blocks if name == language or name not in _NOT_PROGRAMS]
    is_whole = _READS.search if suite.streams else lambda text: any(_defines(text, name) for name in suite.names)
    tagged = [text for name, text in blocks if name == language]
    program = ([*filter(is_whole, texts)] or tagged or texts or [""])[-1]
    if not program.strip():
        return None
    earlier = [text for text in texts[: texts.index(program)] if language == "py" and _only_defines(text)]
    return "\n".join([*(earlier if "__future__" not in program else ()), completed(program, suite)])


def _only_defines(block: str) -> bool:
    """Such as the imports, or a helper that is explained on its own."""
    tree, kinds = parsed(block), ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef
    return tree is not None and all(isinstance(node, kinds) for node in tree.body)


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
        elif line.rstrip().endswith(opened["fence"]):
            blocks[-1][1].append(line.removeprefix(opened["indent"]).rstrip().rstrip("`"))
            opened = None
        else:
            blocks[-1][1].append(line.removeprefix(opened["indent"]))
    if len(blocks) == 1 and opened and not opened["language"]:
        before = reply.partition("```")[0]
        if not "".join(blocks[0][1]).strip() or (before.strip() and parsed(textwrap.dedent(before))):
            return [("", before)]
    return [(name, "\n".join(own)) for name, own in blocks]
