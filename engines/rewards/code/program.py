"""Finds the program in a response: a block of Markdown, plain code, or only the body of the prompt's function."""

import ast
import builtins
import re
from collections.abc import Sequence
from textwrap import dedent, indent

from reprise.artifacts.data.parsing.unit_tests import bound_names, parsed, used_names
from reprise.engines.rewards.extraction.thinking import after_thinking

_FENCE = re.compile(r"(?P<margin> *)(?:[^`]*(?=```\w))?(?P<marks>```+|~~~+) *(?P<language>[\w+#-]*)[^`]*")
_LONGEST_FENCE_LINE = 300
_CLOSING_TAG = re.compile(r"\s*(</\w+>\s*)?")
_PYTHON = ("python", "python3", "py", "py3")
_READS_INPUT = re.compile(r"\binput\b|\bstdin\b|\bopen\(0")
_FIRST_LINE_OF_CODE = re.compile(r"^(?:import \w|from \S+ import |(?:async )?def \w|class \w|@\w|\w+ = )", re.MULTILINE)
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Assign)
_MOST_ENDS_TRIED = 50
_BODY = "    "


def readings(response: str, names: Sequence[str], starter: str, cut_off: bool) -> list[str]:
    """The programs that the response may mean, the likeliest first. The sandbox runs the first that is valid Python.

    `names` are what it must define, and none if it reads standard input.
    """
    defines = re.compile(rf"^(?:(?:async +)?def|class) +(?:{'|'.join(['Solution', *names])})\b", re.MULTILINE)
    sought = defines if names else _READS_INPUT
    code, others = _code_in(after_thinking(response).replace("\r\n", "\n"), sought, cut_off)
    if not code.strip():
        return []
    if starter and not (defines.search(code) or defines.match(code.lstrip())):
        # A body may have lost the indentation of all its lines, or of the first.
        return [f"{starter.rstrip()}\n{body}" for body in (code, indent(code, _BODY), _BODY + code.lstrip())]
    whole = dedent(code)
    found = [_with_definitions(whole, names, others), whole, code.lstrip(), *([_without_prose(whole)] if names else [])]
    return list(dict.fromkeys(found))


def _code_in(text: str, sought: re.Pattern[str], cut_off: bool) -> tuple[str, list[str]]:
    """The last block that has what is sought, since later ones often show how to use it. Or else the last block.

    The other blocks of Python come with it.
    """
    blocks: list[tuple[str, str]] = []
    opening, lines = None, list[str]()
    for line in text.split("\n"):
        if opening and _closes(opening, line, lines):
            lines.append(line.partition(opening["marks"])[0].removeprefix(opening["margin"]))
            blocks.append((opening["language"].lower(), "\n".join(lines)))
            opening = None
        elif opening:
            lines.append(line.removeprefix(opening["margin"]))
        elif (
            len(line) < _LONGEST_FENCE_LINE and ("```" in line or "~~~" in line) and (opening := _FENCE.fullmatch(line))
        ):
            before, lines = lines, []
        else:
            lines.append(line)
    if cut_off and (opening or not blocks):
        return "", []
    if opening and not (blocks or opening["language"]) and not sought.search("\n".join(lines)):
        return "\n".join(before), []  # the prompt had opened the block, which this fence closes
    if opening:
        blocks.append((opening["language"].lower(), "\n".join(lines)))
    if not blocks:
        return text, []
    python = [code for language, code in blocks if language in _PYTHON]
    unnamed = [code for language, code in blocks if not language]
    found = [code for code in [*unnamed, *python] if sought.search(dedent(code))]
    chosen = (found or python or unnamed or [""])[-1]
    return chosen, [each for each in python or unnamed if each != chosen]


def _closes(opening: re.Match[str], line: str, lines: list[str]) -> bool:
    """Code may stand before the fence, or prose after it. An indented fence within a docstring is part of the code."""
    before, marks, after = line.removeprefix(opening["margin"]).partition(opening["marks"])
    if not marks or (before.isspace() and sum(each.count('"""') for each in lines) % 2):
        return False
    return not before.strip() or bool(_CLOSING_TAG.fullmatch(after.lstrip(marks[0])))


def _with_definitions(code: str, names: Sequence[str], others: list[str]) -> str:
    """Adds the imports, helpers and constants that the code lacks, if the response has them in other blocks."""
    if not others or not (tree := parsed(code)):
        return code
    offered = [
        (line, bound_names([line]))
        for block in others
        if (other := parsed(dedent(block)))
        for line in other.body
        if isinstance(line, _DEFINITIONS)
    ]
    latest = {name: line for line, bound in offered for name in bound}
    taken, known = set[ast.stmt](), bound_names(tree.body) | {*dir(builtins)}  # an example may call its input `list`
    lacking = {*names, *_free_names(tree.body)} - known
    while lacking:
        known.add(name := lacking.pop())
        if line := latest.get(name):
            taken.add(line)
            lacking |= _free_names([line]) - known
    try:
        return "\n".join([*(ast.unparse(line) for line, _ in offered if line in taken), code])
    except (RecursionError, ValueError):  # too deep a tree, or too long a number
        return code


def _free_names(lines: list[ast.stmt]) -> set[str]:
    return {*used_names(lines)} - bound_names(lines, nested=True)


def _without_prose(text: str) -> str:
    """From the first line of code, the most that is valid Python. It never ends within a function."""
    start = _FIRST_LINE_OF_CODE.search(text)
    if not start or parsed(text):
        return text
    code = text[start.start() :]
    ends = [*(each.start() for each in re.finditer(r"^[^\s#]", code, re.MULTILINE)), len(code)]
    return next((code[:end] for end in reversed(ends[1:_MOST_ENDS_TRIED]) if parsed(code[:end])), text)
