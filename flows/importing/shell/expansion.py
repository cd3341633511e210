"""Expands words as they are written into the arguments that bash would pass. Globs and braces stay as they are.

The words are split here, since tree-sitter splits some, such as `a=[1,2]` or `$A/$B`, differently from bash.
"""

import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from reprise.artifacts.errors import InputError
from reprise.flows.importing.shell.arithmetic import calculate
from reprise.flows.importing.shell.gaps import as_tested, first_gap, unknown, unset

Variables = dict[str, list[str]]
"""Each is an array, as in bash, where `$A` is `${A[0]}`. The arguments are under `@`."""

_BARE = re.compile(r"[A-Za-z_]\w*|[\d@*#?$!]", re.ASCII)
_BRACED = re.compile(r"([#!](?=[\w@]))?(\w+|[@*#?$!])(?:\[(.*?)\])?(:?[-=+?]|##?|%%?|//?|\^\^|,,|:|$)(.*)", re.DOTALL)
_CLOSERS = {"$(": ")", "${": "}", "$[": "]"}
_MOST_STATEMENTS = 100_000
_MOST_CHARACTERS = 2_000_000


class OverBudget(InputError):
    """Ends the import, even from inside a sourced file or a command whose other errors are ignored."""


class Budget:
    """Limits the work of following a script, since a few lines of bash can ask for any amount."""

    def __init__(self) -> None:
        self._statements = self._characters = 0
        self._place = ""

    def begin_statement(self, place: str) -> None:
        self._statements, self._place = self._statements + 1, place
        if self._statements > _MOST_STATEMENTS:
            raise OverBudget(f"{place}: the script repeats too much to follow. Import a copy without that loop.")

    def spend(self, characters: int) -> None:
        """Called before they are read or made."""
        self._characters += characters
        if self._characters > _MOST_CHARACTERS:
            raise OverBudget(
                f"{self._place}: the script expands to more than {_MOST_CHARACTERS:,} characters. "
                "Import a copy without the loop or the variable that grows."
            )


class _Piece(NamedTuple):
    text: str
    splits: bool = False


_NEXT_WORD = _Piece(" ", splits=True)


class Expander:
    """Expands variables, arithmetic and `$(...)`, whose text it gets from `output_of`."""

    def __init__(self, variables: Variables, output_of: Callable[[str], str], budget: Budget) -> None:
        self.variables, self._output_of, self._budget = variables, output_of, budget

    def words(self, written: str) -> list[str]:
        fields: list[str | None] = []
        for word in split_words(written)[0]:
            fields.append(None)
            for text, splits in self._pieces(word, quoted=False):
                for index, chunk in enumerate(re.split(r"[ \t\n]+", text) if splits else [text]):
                    fields += [None] * bool(index)
                    if chunk or not splits:
                        fields[-1] = (fields[-1] or "") + chunk
        return [each for each in fields if each is not None]

    def text(self, written: str, quoted: bool = False) -> str:
        """As on the right of an assignment."""
        return "".join(piece.text for piece in self._pieces(written, quoted))

    def number(self, expression: str) -> str:
        def value(name: re.Match[str]) -> str:
            return f"({self.text(f'${name[0]}') or 0})"

        expanded = self.text(expression, quoted=True)
        expanded = expanded if first_gap(expanded) else re.sub(r"\b[A-Za-z_]\w*", value, expanded)
        result = calculate(expanded)
        return first_gap(expanded) or (unknown("arithmetic that is not understood") if result is None else str(result))

    def _pieces(self, written: str, quoted: bool) -> Iterator[_Piece]:
        self._budget.spend(len(written))
        place, skipped_to = 0, 0
        for part in _parts(written, quoted):
            start, place = place, place + len(part)
            if start < skipped_to or part == "\\\n":
                continue
            if part == "$" and (name := _BARE.match(written, place)):
                skipped_to = name.end()
                yield from self._parameter(name[0], quoted)
            elif part.startswith("${"):
                yield from self._parameter(part[2:-1], quoted)
            elif part.startswith(("$((", "$[")):
                yield _Piece(self.number(part[2:-1] if part[1] == "[" else part[3:-2]))
            elif part.startswith(("$(", "`")):
                yield _Piece(self._output_of(part.removeprefix("$")[1:-1]), not quoted)
            elif part.startswith('"'):
                yield from self._pieces(part[1:-1], quoted=True) if part != '""' else [_Piece("")]
            elif part.startswith("'") and not quoted:
                yield _Piece(part[1:-1])
            elif part.startswith("\\"):
                yield _Piece(part if quoted and part[1:] not in '"$`\\' else part[1:])
            else:
                yield _Piece(part, splits=part.isspace() and not quoted)

    def _parameter(self, written: str, quoted: bool) -> Iterator[_Piece]:
        if not (found := _BRACED.fullmatch(written)) or found[1] == "!":
            yield _Piece(unknown("an expansion that is not understood"))
            return
        prefix, name, index, operator, operand = found.groups()
        index = name if name in "@*" else index
        values, is_array = self._values(name, index), index in ("@", "*")
        self._budget.spend(len(values) + sum(map(len, values)))
        is_empty = not (as_tested("".join(values)) if operator.startswith(":") else values)
        if prefix:
            values = [first_gap(*map(as_tested, values)) or str(len(values if is_array else "".join(values)))]
        elif operator in (":-", "-", ":+", "+"):
            if is_empty == operator.endswith("-"):
                doubt = "" if is_empty else _only_a_gap(as_tested("".join(values)))
                yield from [_Piece("", not quoted), *self._pieces(operand, quoted), _Piece(doubt, splits=True)]
                return
            values = [] if is_empty else values
        elif operator in (":=", "=") and is_empty:
            values = self.variables[name] = [self.text(operand, quoted)]
        elif not values and not is_array:
            values = [unset(name)]
        elif operator == ":":
            values = self._sliced(values, operand, is_array, first=int(name == "@"))
        elif operator and operator[-1] not in "=?":
            values = [first_gap(each) or self._edited(each, operator, operand) for each in values]
        for position, value in enumerate(values if index == "@" else [" ".join(values)]):
            yield from [_NEXT_WORD] * bool(position)
            yield _Piece(value, not quoted)

    def _values(self, name: str, index: str | None) -> list[str]:
        arguments = self.variables.get("@", [])
        if name in "@*#":
            return [str(len(arguments))] if name == "#" else arguments
        if name in "?$!":
            return [unknown(f"${name}")]
        if name.isdecimal() and 0 < int(name) <= len(arguments):
            return [arguments[int(name) - 1]]
        values = self.variables.get(name, [])
        if index in ("@", "*"):
            return values
        position = self.number(index or "0")
        return [position] if first_gap(position) else values[int(position) :][:1]

    def _sliced(self, values: list[str], operand: str, is_array: bool, first: int) -> list[str]:
        bounds = [self.number(each.strip() or "0") for each in operand.split(":")[:2]]
        if gap := first_gap(*bounds, *values * (not is_array)):
            return [gap]
        start, length = int(bounds[0]), int(bounds[1]) if bounds[1:] else None
        return (
            values[max(0, start - first) if start >= 0 else start :][:length]
            if is_array
            else [values[0][start:][:length]]
        )

    def _edited(self, value: str, operator: str, operand: str) -> str:
        if operator in ("^^", ",,"):
            return value.upper() if operator == "^^" else value.lower()
        if operator[0] == "/":
            old, new = map(self.text, [*re.split(r"(?<!\\)/", operand, maxsplit=1), ""][:2])
            if re.search(r"[*?[]|^[#%]", old) or first_gap(old):
                return unknown("a replacement that is not understood")
            self._budget.spend(len(new) * (value.count(old) if operator == "//" else 1))
            return value.replace(old, new, 1 if operator == "/" else -1)
        pattern, cuts = self.text(operand), range(len(value) + 1)
        for cut in cuts if operator in ("#", "%%") else reversed(cuts):
            removed, kept = (value[:cut], value[cut:]) if operator[0] == "#" else (value[cut:], value[:cut])
            self._budget.spend(1 + len(value) * len(pattern) // 1000)
            if fnmatchcase(removed, pattern):
                return kept
        return first_gap(pattern) or value


def _parts(text: str, quoted: bool = False) -> Iterator[str]:
    """Each is a character, an escape, a quoted text, or an expansion in brackets."""
    start = 0
    while start < len(text):
        end = _end_of(text, start, quoted)
        yield text[start:end]
        start = end


def split_words(text: str, *, one_line: bool = False) -> tuple[list[str], str]:
    """The words as they are written, without comments, and with `one_line` what follows the first line."""
    words, word, start = [], "", 0
    while start < len(text):
        if text[start] == "#" and not word:
            start += len(text[start:].partition("\n")[0])
            continue
        end = _end_of(text, start, False)
        part, start = text[start:end], end
        if part in (" ", "\t", "\n"):
            words.append(word)
            word = ""
            if part == "\n" and one_line:
                break
        elif part != "\\\n":
            word += part
    return [each for each in (*words, word) if each], text[start:]


def _end_of(text: str, start: int, quoted: bool) -> int:
    first, pair = text[start], text[start : start + 2]
    if first == "\\":
        return start + 2
    if first == "`" or (first == "'" and not quoted):
        return text.find(first, start + 1) + 1 or len(text)
    if first == '"':
        return _after(text, start + 1, '"', quoted=True)
    if pair in _CLOSERS:
        return _after(text, start + 2, _CLOSERS[pair], quoted and pair == "${")
    return start + 1


def _after(text: str, place: int, closer: str, quoted: bool) -> int:
    while place < len(text) and text[place] != closer:
        is_nested = text[place] + closer in ("()", "[]")
        place = _after(text, place + 1, closer, quoted) if is_nested else _end_of(text, place, quoted)
    return place + 1


def _only_a_gap(text: str) -> str:
    """Such text may be empty or not."""
    return text if text == first_gap(text) else ""
