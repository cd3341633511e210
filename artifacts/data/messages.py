"""A prompt as messages: from text, from a list of messages, or from a template over columns."""

import re
from collections.abc import Sequence
from typing import Any

from reprise.artifacts.data.columns import BrokenRow, Columns, unpacked, value_at

Message = dict[str, str]
IMAGE = "<image>"
"""Where in its text a prompt has its next image."""
STARTED = "prefix"
"""True in a prompt's last message if that is the start of the assistant's turn, which the model continues."""

_SAVED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
# The braces of a LaTeX command are its own: in \boxed{answer}, a column would give the answer away.
_PLACEHOLDER = re.compile(r"(\{\{|\}\})|\\[a-zA-Z]{2,}(?:\{[^{}]*\})+|(?<![_^])\{([^\W\d][\w .-]*)\}")


def asked_in(messages: Sequence[Message]) -> str:
    """The text that tells one problem from another: without system messages and a started turn."""
    if len(messages) == 1:
        return messages[0]["content"]
    return "".join(each["content"] for each in messages if each["role"] != "system" and not each.get(STARTED))


def system_in(messages: Sequence[Message]) -> str:
    return "".join(each["content"] for each in messages if each["role"] == "system") if messages[1:] else ""


def messages_in(value: Any, column: str, has_images: bool = False) -> list[Message]:
    if isinstance(value, str):
        if value.strip() and not _SAVED_MESSAGES.match(value):
            return [{"role": "user", "content": value}]
        value = unpacked(value)
    messages = [message_in(each, has_images) for each in value] if isinstance(value, list) else []
    if not messages or not all(messages) or not messages[-1]["content"].strip():
        raise BrokenRow(f"`{column}` must be text, or a list of messages with `role` and `content` of text")
    if messages[-1]["role"] == "assistant":
        raise BrokenRow(f"`{column}` ends with the assistant's reply (one to continue takes `prefix: true`)")
    return messages


def message_in(value: Any, has_images: bool) -> Message:
    """Empty if it is none. Further keys, such as `tool_calls`, stay for the chat template."""
    if not isinstance(value, dict) or not isinstance(value.get("role"), str):
        return {}
    content = value.get("content")
    if isinstance(content, str) and len(value) == 2:
        return {"role": value["role"], "content": content}
    if has_images and isinstance(content, list):
        content = [{"text": IMAGE} if value_at(part, "type") == "image" else part for part in content]
    if isinstance(content, list) and all(isinstance(value_at(part, "text"), str) for part in content):
        content = "".join(value_at(part, "text") for part in content)
    elif content is None and value.get("tool_calls"):
        content = ""
    # Parquet gives each message the keys of all.
    present = {key: item for key, item in value.items() if item is not None and key != "content"}
    return {"role": value["role"], "content": content} | present if isinstance(content, str) else {}


class PromptTemplate:
    """Text with `{column}` in it. `{{` and `}}` are braces."""

    def __init__(self, text: str, key: str = "prompt_template") -> None:
        self._text = text
        self.key = key
        self.columns = [found[2] for found in _PLACEHOLDER.finditer(text) if found[2]]

    @property
    def ends(self) -> tuple[str, str]:
        """Its own text before the first column, and after the last."""
        filled = _PLACEHOLDER.sub(lambda found: "\0" if found[2] else found[1][0] if found[1] else found[0], self._text)
        return filled.partition("\0")[0], filled.rpartition("\0")[2]

    def fill(self, columns: Columns, has_images: bool = False) -> list[Message]:
        """Of a column of messages it takes the last one's text, and keeps those before."""
        earlier: list[Message] = []

        def replacement(found: re.Match[str]) -> str:
            if not (name := found[2]):
                return found[1][0] if found[1] else found[0]
            value = value_at(columns, name)
            if isinstance(value, list) or (isinstance(value, str) and _SAVED_MESSAGES.match(value)):
                *earlier[:], last = messages_in(value, name, has_images)
                return last["content"]
            if value is None or isinstance(value, dict | bytes) or value != value:  # the last is NaN
                raise BrokenRow(f"`{name}`, which `{self.key}` uses, must be text or a number")
            return str(value)

        text = _PLACEHOLDER.sub(replacement, self._text)
        return [*earlier, *messages_in(text, self.key)]
