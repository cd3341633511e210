r"""Where a response says that it gives its answer: `\boxed{}`, `<answer>`, `Answer:`, `####` or a field of JSON."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from reprise.artifacts.data.parsing.boxes import find_boxes

HEDGE = r"(?:or|maybe|perhaps|possibly|alternatively)"
_STATEMENT = re.compile(
    r"<answer>(?P<tagged>(?:(?!<answer>).)*?)</answer>"
    r"|<answer>(?P<open>(?:(?!</?answer>).){0,1000})\Z"  # `</answer>` may be a stop string
    r"""|["'](?:final[_ ]?)?(?:answer|choice|option|答案|选项)["']\s*:\s*"""
    r"""(?P<field>"(?:[^"\\]|\\.){0,1000}"|'[^']{0,1000}'|\[[^\]]{0,1000}\]|-?[\d.e]+(?=\s*[,}]))"""
    # `#### 2. Add them` is a heading.
    r"|(?:(?P<hashes>(?<!#)####(?!#| *\d+[.)] +[a-z*]))|\banswer\**[ \t]*[:\N{FULLWIDTH COLON}]|\bfinal answer is\b:?)"
    r"[\s*]*(?P<line>\\\[.{0,1000}?\\\]|\$\$.{0,1000}?\$\$|(?:(?!\banswer\**:|####)[^\n])*)",
    re.IGNORECASE | re.DOTALL,
)
# What stands between the items of a list, as opposed to a sentence that leads to a correction.
_JOINT = re.compile(rf"(?:[\W\d_]|\b(?:and|text|q?quad|[a-z])\b)*|.*\b{HEDGE}\b.*", re.IGNORECASE | re.DOTALL)
_LONGEST_JOINT = 60
_END_OF_A_STATEMENT = re.compile(r"\n|。|[.!]\**\s|\s(?:because|since)\s")
_SUPPOSES = re.compile(
    r"(?:\b(?:if|suppos(?:e|ing)|assum(?:e|ing)|whether)\b|如果|假[设如定]|若|是否"
    r"|(?:\bnot|n't) (?:think|believe|say|sure)\b|不(?:认为|觉得|相信|确定)|以为|误认为"
    r"|\b(?:(?:you|one|some|many|people|students) (?:might|may|could|often)|some|many|tempting to)"
    r" (?:think|say|believe|guess|argue|claim)\b|(?:有的?|有些|[很许]多)(?:人|同学|学生)(?:可能)?会?(?:认为|觉得|说))"
    r"(?:(?!\b(?:then|so|but)\b|那么|所以|[则但])[^.,;。\n])*\Z",
    re.IGNORECASE,
)
_GUESSES = re.compile(r"(?:\b(?:maybe|perhaps)|可能| or) +(?:the )?\Z", re.IGNORECASE)
_REACH = 60
_OPENS_A_LIST = re.compile(r"\n\W*1[.)] +\S")


class Marked(NamedTuple):
    """A final answer that a marker introduces, and its place in the response."""

    text: str
    start: int
    end: int
    may_be_a_heading: bool = False
    is_closed: bool = False
    """A tag or a quote ends it, so that nothing can be added to it."""


def boxes(text: str) -> list[Marked] | None:
    """The boxed answers, or None if a box is left open. An empty one only repeats the prompt's instruction."""
    found = list(find_boxes(text))
    if any(box.content is None for box in found):
        return None
    return [Marked(content, box.start, box.end) for box in found if (content := (box.content or "").strip())]


def statements(text: str) -> Iterator[Marked]:
    """The answers after every marker other than a box."""
    for match in _STATEMENT.finditer(text):
        if match[0].lower().startswith("final answer is") and is_supposed(text, match.start()):
            continue
        field = (match["field"] or "").strip("\"'").replace("\\\\", "\\")
        if content := (match["tagged"] or match["open"] or match["line"] or field).strip(" \t\r\n*"):
            yield Marked(content, match.start(), match.end(), bool(match["hashes"]), bool(match["tagged"] or field))


def is_supposed(text: str, start: int) -> bool:
    """Whether the clause only tries out what stands here, doubts it, or gives it as the view of others."""
    return bool(_SUPPOSES.search(text, max(0, start - _REACH), start))


def finished(text: str, marked: Sequence[Marked]) -> list[Marked]:
    """The marked answers of a cut-off response that are complete: `Answer: 12` may be the start of 125.

    One that is cut while it repeats itself stands by its answer. One that has begun to give another has none.
    """
    marked = [each for each in marked if not _OPENS_A_LIST.search(text, each.start, each.end)]
    marked = [each for each in marked if not _GUESSES.search(text, max(0, each.start - _REACH), each.start)]
    if not marked or marked[-1].is_closed or _END_OF_A_STATEMENT.search(text, _start_of_text(text, marked[-1])):
        return list(marked)
    *earlier, last = marked
    return earlier if earlier and earlier[-1].text.startswith(last.text) else []


def given(text: str, marked: Sequence[Marked], key: Callable[[str], object]) -> list[str]:
    """The different answers that the response stands by, where `key` tells which are the same.

    That is the last, with any that are listed with it. One correction is allowed, but three answers are a list.
    """
    if len(marked) == 1:
        return [marked[0].text]
    first = len(marked) - 1
    while first and _is_joint(text[marked[first - 1].end : marked[first].start]):
        first -= 1
    everything = {key(each.text): each.text for each in marked}
    return list(
        (everything if len(everything) > 2 else {key(each.text): each.text for each in marked[first:]}).values()
    )


def _start_of_text(text: str, marked: Marked) -> int:
    return text.rfind(marked.text, marked.start, marked.end)


def _is_joint(gap: str) -> bool:
    return len(gap) <= _LONGEST_JOINT and bool(_JOINT.fullmatch(gap))
