"""Finds the program in an answer, in time that is linear in its length."""

import ast
import re
import textwrap
from pathlib import PurePath
from typing import NamedTuple

from sgpo_core.problems.cleaning.assertions import bound_names, free_names, parsed
from sgpo_core.problems.cleaning.suites import Suite
from sgpo_core.rewards.math.extract import reply_of

_FENCE = re.compile(r"`{3,}|~{3,}")
_LANGUAGE = re.compile(r"[{.]*(?:\w+\.(?=[a-z]))?([a-z+#]*)")
_TAG = re.compile(r"</?(answer|code|solution)>")
_ALIASES = {"python": "py", "c++": "cpp", "cc": "cpp", "rust": "rs", "javascript": "js", "bash": "sh", "golang": "go"}
_READS = re.compile(r"\binput\(|\bstdin\b|open\(0\)|\bmain\s*\(|__main__")
_FEEDS_INPUT = re.compile(
    r"\bstdin ?= ?(?:(?:io\.)?StringIO\((?!.{0,40}\.read\()|open\(['\"](?!/dev))|\bpatch\(|\bsubprocess\.\w+\("
)
_NOT_PROGRAMS = {"text", "txt", "plaintext", "output", "console", "json", "sh", "shell", "pycon"}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class _Block(NamedTuple):
    language: str
    text: str


def program_in(answer: str, suite: Suite, file: str) -> str | None:
    """The last block in the language that defines what is tested or reads input, or else the last one."""
    reply, language = reply_of(answer.replace("\r\n", "\n"), ""), PurePath(file).suffix[1:]
    blocks = [block for block in _blocks(reply) if block.text.strip()]
    own = [block for block in blocks if block.language == language or _may_be(language, block)]
    own = own or [block for block in blocks if block.language not in _NOT_PROGRAMS]
    if suite.streams:
        own = [block for block in own if not _FEEDS_INPUT.search(block.text)] or own
    is_whole = _READS.search if suite.streams else lambda text: any(_defines(text, name) for name in suite.names)
    if not own:
        return None
    whole = [place for place, block in enumerate(own) if is_whole(block.text)]
    place = (whole or [place for place, block in enumerate(own) if block.language == language] or [len(own) - 1])[-1]
    program = completed(own[place].text, suite)
    # The nearest come first, so that a corrected helper wins over its draft.
    others = [block.text for block in (*reversed(own[:place]), *own[place + 1 :])]
    return _with_what_it_needs(program, others, suite) if language == "py" and others else program


def completed(program: str, suite: Suite) -> str:
    """A function's body gets the signature that it continues."""
    first = next((line for line in program.split("\n") if line.strip() and not line.lstrip().startswith("#")), "")
    is_body = first.startswith((" ", "\t")) and not _defines(program, suite.entry_point)
    return suite.starter + program if suite.starter and is_body else textwrap.dedent(program)


def _may_be(language: str, block: _Block) -> bool:
    return not block.language and (language != "py" or parsed(textwrap.dedent(block.text)) is not None)


def _defines(program: str, name: str | None) -> bool:
    name = name and re.escape(name)
    return bool(name and re.search(rf"^[ \t]*(?:(?:async def|def|class) {name}\b|{name} ?= ?lambda\b)", program, re.M))


def _with_what_it_needs(program: str, others: list[str], suite: Suite) -> str:
    """Adds the imports, constants and helpers that other blocks explain on their own."""
    if (tree := parsed(program)) is None or "__future__" in program:
        return program
    defined, added = bound_names(tree), []
    missing = (free_names(tree) | suite.names) - defined
    for other in filter(None, (parsed(textwrap.dedent(text)) for text in others)):
        statements = [node for node in other.body if not _is_example(node, suite)]
        part = ast.Module(statements, [])
        if missing & bound_names(part) or all(map(_only_prepares, other.body)):
            added.append(ast.unparse(part))
            defined |= bound_names(part)
            missing -= bound_names(part)
            missing |= free_names(part) - defined
    return "\n".join([*reversed(added), program])


def _only_prepares(statement: ast.stmt) -> bool:
    """It can matter without binding a name that we see."""
    match statement:
        case ast.Import() | ast.ImportFrom() | ast.Expr(ast.Call(ast.Attribute(attr="setrecursionlimit"))):
            return True
    return False


def _is_example(statement: ast.stmt, suite: Suite) -> bool:
    if isinstance(statement, _DEFINITIONS):
        return False
    names = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    return isinstance(statement, ast.Assert) or bool(names & {"print", "input", "__name__", "Solution", *suite.names})


def _blocks(reply: str) -> list[_Block]:
    """The last may be left open, and the prompt may have opened the first. Without any, the reply is one."""
    found: list[tuple[str, list[str]]] = []
    prose: list[str] = []
    fence = indent = ""
    for line in reply.split("\n"):
        if not fence:
            prose.append(line)
            if opening := _opening(line):
                fence, indent, prose = opening[0], line[: len(line) - len(line.lstrip())], []
                found.append((opening[1], []))
        elif line.lstrip().startswith(fence):
            fence = ""
        elif (end := line.rstrip().removesuffix("</answer>").rstrip()).endswith(fence) and fence[0] == "`":
            found[-1][1].append(end.removeprefix(indent).rstrip("`"))
            fence = ""
        else:
            found[-1][1].append(line.removeprefix(indent))
    blocks = [_Block(language, "\n".join(lines)) for language, lines in found]
    if len(blocks) == 1 and fence and not blocks[0].language:
        before = reply.partition(fence)[0]
        if not blocks[0].text.strip() or (before.strip() and parsed(textwrap.dedent(before))):
            return [_Block("", before)]
    if fence:
        blocks[-1] = _Block(blocks[-1].language, blocks[-1].text.rstrip().removesuffix("</answer>"))
    return [*blocks, *_tagged("\n".join(prose))] or [_Block("", reply)]


def _opening(line: str) -> tuple[str, str] | None:
    """Its fence and its language. Words such as a title may follow those, unless prose comes before them."""
    if not (fence := _FENCE.search(line)):
        return None
    before, words = _TAG.sub("", line[: fence.start()]).strip(), line[fence.end() :].lower().split()
    if "`" in line[fence.end() :] or (before and (fence[0][0] == "~" or len(words) > 1)):
        return None
    language = name[1] if words and (name := _LANGUAGE.match(words[0])) else ""
    return fence[0], _ALIASES.get(language, language)


def _tagged(prose: str) -> list[_Block]:
    """What the last <answer> holds, unless the text is a program that only quotes such a tag."""
    openings = [tag for tag in _TAG.finditer(prose) if "/" not in tag[0]]
    if not openings or parsed(textwrap.dedent(prose)):
        return []
    text = prose[openings[-1].end() :].partition(f"</{openings[-1][1]}>")[0]
    return [_Block("", text.lstrip(" ") if text.partition("\n")[0].strip() else text)]
