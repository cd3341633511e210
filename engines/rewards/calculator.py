"""Turns the notation of calculators and programs, such as `exp(2)*sqrt(3)`, into LaTeX."""

import re

FUNCTION = r"(?:sqrt|cbrt|exp|abs|factorial|ln|lg|log(?:2|10)?|(?:arc|a)?(?:sin|cos|tan)h?|cot|sec|csc)"
_CALL = re.compile(r"(?:\\|(?<![a-zA-Z]))(sqrt|cbrt|abs|factorial) ?\(", re.IGNORECASE)
_AROUND = {"sqrt": (r"\sqrt{", "}"), "cbrt": (r"\sqrt[3]{", "}"), "abs": ("|", "|"), "factorial": ("(", ")!")}
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\*\*", "^"),
        (r"(?<![\\a-zA-Z])log(2|10)(?=\()", r"\\log_{\1}"),
        (r"(?:\\|(?<![a-zA-Z]))lg(?![a-zA-Z])", r"\\log "),
        (r"(?<![\\a-zA-Z])a(sin|cos|tan)(?=\()", r"\\arc\1"),
        (r"(?<![\\a-zA-Z])(exp|ln|log|(?:arc)?(?:sin|cos|tan)h?|cot|sec|csc)(?=[(^_]| ?[\w\\])", r"\\\1 "),
        (r"(?<![\\a-zA-Z])[pP]i\b", r"\\pi "),
        (r"(?<![\\a-zA-Z])(?:oo|infinity)\b", r"\\infty "),
        (r"(?<=[)\]]) ?U ?(?=[(\[])", r"\\cup "),
        (r"\\varnothing", r"\\emptyset"),
        # `2e-1` is more likely Euler's number than a fifth.
        (r"(?<![\d.])(\d+\.\d+|1|\d+(?=[eE](?:\d|[-+](?:[5-9]|\d\d))))[eE]\+?(-?\d+)", r"(\1\\cdot 10^{\2})"),
        (r"\^ ?(?:0\.5(?!\d)|[({]0\.5[)}])", r"^{1/2}"),
        (r"\^ ?(-[a-z]\b|-\d+(?:\.\d+)?|\d+\.\d+)", r"^{\1}"),
        (r"(?<=\d)\.0+(?!\d)", ""),
        (r"\\text\{ ?([ei]) ?\}", r" \1"),
        (r"(?<=\d)[iI]\b|\bI\b(?=\*)|(?<=\*)I\b", " i"),  # the parser takes only an `i` that stands apart as imaginary
    )
]


def as_latex(answer: str) -> str:
    while (call := _CALL.search(answer)) and (closing := _closing_bracket(answer, call.end())) is not None:
        before, after = _AROUND[call[1].lower()]
        answer = f"{answer[: call.start()]}{before}{answer[call.end() : closing]}{after}{answer[closing + 1 :]}"
    for pattern, replacement in _REWRITES:
        answer = pattern.sub(replacement, answer)
    return answer


def _closing_bracket(text: str, start: int) -> int | None:
    depth = 1
    for position in range(start, len(text)):
        depth += {"(": 1, ")": -1}.get(text[position], 0)
        if depth == 0:
            return position
    return None
