"""Whether a prompt's last message, which is the assistant's, is a turn to continue or a finished reply."""

import json
import re
from contextlib import suppress

from reprise.artifacts.data.columns import BrokenRow
from reprise.artifacts.data.conversations import Turn

# As the APIs of Mistral and DeepSeek, and of Qwen and Kimi, mark it.
_MARKS = ("prefix", "partial")
_OPEN_END = re.compile(r"([:\uff1a]|<\w+>)$")
_MID_SENTENCE = re.compile(r"([,\uff0c=(\[{]|```\w+|\b(is|are|equals|that|the|because))$")
_OPENING = re.compile(r"(\w+[,.!] )?let(['\u2019]s| us| me) [a-z -]+[.!\u2026]*", re.IGNORECASE)
# A tag, a step's number, and "A" or "I" as a word.
_NO_RESULT = re.compile(r"</?\w+>|\b[Ss]tep \d+|\b(A(?! is\b)|I|a)(?= [a-z]|')")
_RESULT = re.compile(r"\d|\\boxed\{.")


def is_started(turn: Turn, answer: str, *, in_a_conversation: bool) -> bool:
    """Its mark or its form decides, and never the answer. Raises BrokenRow where a start might give that away."""
    text = turn["content"].strip()
    if turn.get("tool_calls"):
        return False
    if marks := [turn[mark] for mark in _MARKS if isinstance(turn.get(mark), bool)]:
        return any(marks)
    # A column of conversations has finished replies as a rule.
    if not (_OPEN_END.search(text[-100:]) or (not in_a_conversation and _is_unfinished(text))):
        return False
    if answer and _may_state(_NO_RESULT.sub(" ", text), answer):
        raise BrokenRow(
            "the assistant's last message looks unfinished, and may give away the answer "
            "(`prefix: true` in it has it continued, and `prefix: false` makes it a finished reply)"
        )
    return True


def _is_unfinished(text: str) -> bool:
    is_thinking = "<think>" in text and "</think>" not in text
    return not text or is_thinking or bool(_MID_SENTENCE.search(text[-100:]) or _OPENING.fullmatch(text))


def _may_state(text: str, answer: str) -> bool:
    """Any number may, since it has many spellings."""
    answers = [answer]
    if answer.startswith('["'):
        with suppress(ValueError, RecursionError):
            answers += map(str, json.loads(answer))
    named = "|".join(map(re.escape, answers))
    return bool(_RESULT.search(text) or re.search(rf"(?<![a-z])(?:{named})(?![a-z])", text, re.IGNORECASE))
