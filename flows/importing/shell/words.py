"""Where bash's words, quotes and expansions end.

tree-sitter gives the statements. It cuts words such as `a=[1,2]` or `$A/$B` in ways of its own, so they are cut here.
"""

from collections.abc import Iterator

_CLOSERS = {"$(": ")", "${": "}", "$[": "]"}


def parts(text: str, quoted: bool = False) -> Iterator[str]:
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
