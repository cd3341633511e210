"""Removes from an answer what changes its look and not its meaning."""

import re

from reprise.engines.rewards.chinese import in_plain_words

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
    # A doubled backslash ends a matrix's row, and starts no command.
    answer = _DELIMITERS.sub(lambda match: "" if match[1] else match[0], with_plain_signs(answer))
    answer = _SPACING.sub(lambda match: " " if match[1] else match[0], answer)
    answer = _FRACTION.sub(r"\\frac{\1\2}{\3\4}", _BOLD.sub(r"\1", answer))
    return " ".join(_TEXT.sub(r"\\text{\1}", answer).split()).strip("*`").rstrip(".。 ").strip("*` ")


def without_text_commands(answer: str) -> str:
    return _TEXT.sub(r" \1", answer).strip()
