"""A submission as plain turns of text, in which the model that reads them finds none of its special tokens."""

import json
import re
from typing import Any, NamedTuple

from reprise.engines.rewards.base import Submission
from reprise.engines.rewards.extraction.thinking import without_leading_thought

# A server turns the text of a special token into that token, even within a message. The judge's tokenizer is unknown,
# so this finds the first character of anything in the shape of one.
_SPECIAL = re.compile(
    r"<(?=[|\uff5c]|[^\s<>]+>)"  # <|im_end|>, </s>, <start_of_turn>, and DeepSeek's with wide bars
    r"|\[(?=\||/?(?=\w*\])\w*?[A-Z]{2}|e~)"  # [|endofturn|], [/INST], [gMASK], [e~[
    r"|\](?=~)"  # ]~b]
    r"|[\u25c1\u2329\u3008](?=[|/A-Za-z])"  # other angle brackets
)


class Turn(NamedTuple):
    role: str
    text: str


def defused(text: str) -> str:
    """Breaks each special token with a zero-width space, and replaces what UTF-8 cannot hold."""
    return _SPECIAL.sub("\\g<0>\u200b", text.encode(errors="replace").decode())


def turns_of(submission: Submission) -> list[Turn]:
    """The whole conversation, without the model's thinking: rewarding that would teach it to think for the judge."""
    messages = json.loads(submission.conversation) or [
        {"role": "user", "content": submission.prompt},
        {"role": "assistant", "content": submission.response},
    ]
    return [_turn(each, submission.prompt) for each in messages]


def _turn(message: dict[str, Any], prompt: str) -> Turn:
    role, content = re.sub(r"\W", "", str(message.get("role"))), message.get("content") or ""
    if isinstance(content, list):
        content = "\n".join(part.get("text") or f"({part.get('type')})" for part in content)
    text = without_leading_thought(content, prompt).strip() if role == "assistant" else content
    calls = [json.dumps(call.get("function", call), ensure_ascii=False) for call in message.get("tool_calls") or ()]
    return Turn(role, defused("\n".join(filter(None, [text, *(f"Tool call: {each}" for each in calls)]))))
