"""Removes from an answer what changes its look and not its meaning, and turns calculators' notation into LaTeX."""

import re

from reprise.engines.rewards.extraction.chinese import in_plain_words

INEQUALITY = re.compile(r"[<>]|!=|\\(?:[lg]eq?(?:slant)?|neq?|[lg]t)(?![a-z])")
SET_BUILDER = re.compile(
    r"\\?\{ *(?P<head>(?P<variable>[a-z]) *(?:\\in[^|:]*?)?) *(?:(?:\\middle|\\[bB]igg?)?\||\\mid|\\vert|:)"
    r"(?P<condition>.+?)\\?\}"
)
_SIGNS = str.maketrans(
    {
        **{chr(0xFEE0 + code): chr(code) for code in range(ord("!"), ord("~") + 1)},  # the full-width forms
        "\N{FULLWIDTH COMMA}": ", ",  # it never marks thousands
        "\N{IDEOGRAPHIC COMMA}": ", ",
        "\N{IDEOGRAPHIC SPACE}": " ",
        "\N{LEFT BLACK LENTICULAR BRACKET}": "[",
        "\N{RIGHT BLACK LENTICULAR BRACKET}": "]",
        "\N{SMALL HYPHEN-MINUS}": "-",
        "\N{RATIO}": ":",
        "\N{DIVIDES}": "|",
        "\N{ELEMENT OF}": r"\in ",
        "\N{EMPTY SET}": r"\emptyset ",
        "\N{NOT EQUAL TO}": r"\ne ",
        "\N{LESS-THAN OR SLANTED EQUAL TO}": r"\le ",
        "\N{GREATER-THAN OR SLANTED EQUAL TO}": r"\ge ",
        "\N{DEGREE CELSIUS}": r"^\circ C",
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{NO-BREAK SPACE}": " ",
        "\N{THIN SPACE}": " ",
        "\N{NARROW NO-BREAK SPACE}": " ",
        "\N{MULTIPLICATION SIGN}": r"\times ",
        "\N{MIDDLE DOT}": r"\cdot ",
        "\N{DIVISION SIGN}": "/",
        "\N{PLUS-MINUS SIGN}": r"\pm ",
        "\N{GREEK SMALL LETTER PI}": r"\pi ",
        "\N{INFINITY}": r"\infty ",
        "\N{UNION}": r"\cup ",
        "\N{LESS-THAN OR EQUAL TO}": r"\le ",
        "\N{GREATER-THAN OR EQUAL TO}": r"\ge ",
        "\N{DEGREE SIGN}": r"^\circ ",
        "\N{VULGAR FRACTION ONE HALF}": r"\frac{1}{2}",
        "\N{VULGAR FRACTION ONE QUARTER}": r"\frac{1}{4}",
        "\N{VULGAR FRACTION THREE QUARTERS}": r"\frac{3}{4}",
    }
)
_RAISED, _LOWERED = re.compile("[⁻⁰¹²³⁴⁵⁶⁷⁸⁹]+"), str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "-0123456789")
_ROOT = re.compile(r"\N{SQUARE ROOT}(?:\(([^()]*)\)|(\d+|[a-z]))")
_THOUSANDS = re.compile(r"\{,\}|,\\! *|(?<=\d)\\,(?=\d{3}(?!\d))")
_DELIMITERS = re.compile(r"\\\\|(\\?\$|\\[()\[\]!]|\\(?:left|right|displaystyle|boxed|fbox)(?![a-zA-Z]))")
_SPACING = re.compile(r"\\\\|(\\[,;: ]|\\q?quad|~)")
_BOLD = re.compile(r"\\(?:mathbf|boldsymbol|bm)\s*\{([^{}]*)\}")
_TEXT = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|mathrm|mbox)\s*\{([^{}]*)\}")
_FRACTION = re.compile(r"\\[dtc]?frac\s*(?:\{([^{}]*)\}|(\d))\s*(?:\{([^{}]*)\}|(\d))")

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


def with_plain_signs(text: str) -> str:
    """For a whole response, so that a number is found in one piece."""
    if not text.isascii():
        text = _ROOT.sub(r"\\sqrt{\1\2}", text.translate(_SIGNS))
        text = in_plain_words(_RAISED.sub(_as_a_power, text))
    return _THOUSANDS.sub(",", text)


def _as_a_power(raised: re.Match[str]) -> str:
    exponent = raised[0].translate(_LOWERED)
    return f"^{exponent}" if len(exponent) == 1 else f"^{{{exponent}}}"


def tidied(answer: str) -> str:
    """Without delimiters, spacing and fonts. The other functions of this package expect an answer in this form."""
    # A doubled backslash ends a matrix's row, and starts no command.
    answer = _DELIMITERS.sub(lambda match: "" if match[1] else match[0], with_plain_signs(answer))
    answer = _SPACING.sub(lambda match: " " if match[1] else match[0], answer)
    answer = _FRACTION.sub(r"\\frac{\1\2}{\3\4}", _BOLD.sub(r"\1", answer))
    return " ".join(_TEXT.sub(r"\\text{\1}", answer).split()).strip("*`").rstrip(".。 ").strip("*` ")


def without_text_commands(answer: str) -> str:
    return _TEXT.sub(r" \1", answer).strip()


def as_latex(answer: str) -> str:
    """From the notation of calculators and programs, such as `exp(2)*sqrt(3)`."""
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
