"""The words of a text, as SQuAD's evaluation finds them."""

import re
import string
import unicodedata

UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7af\U00020000-\U0003134f"
"""For a character class: Thai, Lao, Chinese, Japanese and Korean, where spaces do not mark off words."""
_WORD = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")
_ARTICLES = frozenset(("a", "an", "the"))


def words(text: str) -> list[str]:
    """Without case, punctuation and articles. In a script without spaces, each character is a word."""
    text = unicodedata.normalize("NFKC", text).casefold()
    marks = [each for each in set(text) if each in string.punctuation or unicodedata.category(each).startswith("P")]
    return [word for word in _WORD.findall(text.translate(dict.fromkeys(map(ord, marks)))) if word not in _ARTICLES]
