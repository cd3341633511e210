"""Finds the program in a response: a block of Markdown, plain code, or only the body of the prompt's function."""

import re
from collections.abc import Sequence
from textwrap import dedent, indent

from reprise.engines.rewards.extraction.thinking import after_thinking

_FENCE = re.compile(r"(?P<margin> *)(?:[^`]*(?=```py))?(?P<marks>```+|~~~+) *(?P<language>[\w+#-]*)[^`]*")
_LONGEST_FENCE_LINE = 300
_PYTHON = ("python", "python3", "py", "py3")
_READS_INPUT = re.compile(r"\binput\b|\bstdin\b|\bopen\(0")
_BODY = "    "


def readings(response: str, names: Sequence[str], starter: str, cut_off: bool) -> list[str]:
    """The programs that the response may mean, the likeliest first. The sandbox runs the first that is valid Python.

    `names` are what it must define, and none if it reads standard input.
    """
    defines = re.compile(rf"^(?:(?:async +)?def|class) +(?:{'|'.join(['Solution', *names])})\b", re.MULTILINE)
    code = _code_in(after_thinking(response).replace("\r\n", "\n"), defines if names else _READS_INPUT, cut_off)
    if not code.strip():
        return []
    whole = [dedent(code), code.lstrip()]
    if not starter or defines.search(code) or defines.match(code.lstrip()):
        return whole
    # A body may have lost the indentation of all its lines, or of the first.
    return [f"{starter.rstrip()}\n{body}" for body in (code, indent(code, _BODY), _BODY + code.lstrip())]


def _code_in(text: str, sought: re.Pattern[str], cut_off: bool) -> str:
    """The last block that has what is sought, since later ones often show how to use it. Or else the last block."""
    blocks: list[tuple[str, str]] = []
    opening, lines = None, list[str]()
    for line in text.split("\n"):
        if opening and line.rstrip().endswith(opening["marks"]):
            lines.append(line.rstrip().rstrip(opening["marks"][0]).removeprefix(opening["margin"]))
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
        return ""
    if opening and not (blocks or opening["language"]) and not sought.search("\n".join(lines)):
        return "\n".join(before)  # the prompt had opened the block, which this fence closes
    if opening:
        blocks.append((opening["language"].lower(), "\n".join(lines)))
    if not blocks:
        return text
    python = [code for language, code in blocks if language in _PYTHON]
    unnamed = [code for language, code in blocks if not language]
    found = [code for code in [*unnamed, *python] if sought.search(dedent(code))]
    return (found or python or unnamed or [""])[-1]
