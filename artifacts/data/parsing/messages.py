"""Prompts and conversations as chat messages: from text, a template over columns, OpenAI's form or ShareGPT's."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from reprise.artifacts.data.parsing.columns import BrokenRow, Columns, unpacked, value_at, without_nulls

Message = dict[str, str]
Turn = dict[str, Any]
"""A message that may also have tool calls, thinking or a weight."""
IMAGE = "<image>"
"""Where in its text a prompt has its next image."""
STARTED = "prefix"
"""True in a prompt's last message if that is the start of the assistant's turn, which the model continues."""

_SAVED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
# The braces of a LaTeX command are its own: in \boxed{answer}, a column would give the answer away.
_PLACEHOLDER = re.compile(r"(\{\{|\}\})|\\[a-zA-Z]{2,}(?:\{[^{}]*\})+|(?<![_^])\{([^\W\d][\w .-]*)\}")
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "function_call"),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
_WEIGHTS = ("weight", "step_loss_mask")  # the second is slime's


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
    """Empty if the value is not a message. Further keys, such as `tool_calls`, stay for the chat template."""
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
        """A column of messages gives the text of its last one, and the earlier ones stay before the result."""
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


class Reply(NamedTuple):
    """The assistant's message that follows a prompt."""

    message: Turn
    trained: list[int]
    """The messages that carry loss, by their index in the prompt with this one after it."""


def roles_in(value: Any) -> list[str]:
    """The role of each message, or nothing if the value is not a list of messages."""
    value = unpacked(value)
    names = [_speaker(each) for each in value] if isinstance(value, list) else []
    return [_ROLE_OF.get(name, name) for name in names] if all(names) else []


def turns_in(value: Any, column: str, has_images: bool = False) -> list[Turn]:
    if not roles_in(value := unpacked(value)):
        raise BrokenRow(f"`{column}` must be a list of messages, with `role` and `content`, or `from` and `value`")
    return [_turn(each, f"message {number} of `{column}`", has_images) for number, each in enumerate(value, 1)]


def split_at_reply(turns: list[Turn], column: str, first: int = 0) -> tuple[list[Turn], Reply]:
    """Splits a conversation before its last message that carries loss. Those before index `first` carry none."""
    trained = [
        index for index, turn in enumerate(turns) if index >= first and turn["role"] == "assistant" and _weight(turn)
    ]
    if not trained:
        raise BrokenRow(f"`{column}` has no reply of the assistant, or only ones with `weight: 0`")
    if not any(turn["role"] == "user" for turn in turns[: trained[0]]):
        raise BrokenRow(f"`{column}` has no message of the user before the assistant's reply")
    if not all(turns[index]["content"].strip() or turns[index].get("tool_calls") for index in trained):
        raise BrokenRow(f"`{column}` has an empty reply")
    return turns[: trained[-1]], Reply(turns[trained[-1]], trained)


def answer_of(reply: Turn) -> Any:
    """The gold answer in a reply: its text after any thinking, or its tool calls as canonical JSON."""
    if calls := [call["function"] for call in reply.get("tool_calls", ())]:
        return json.dumps(calls if calls[1:] else calls[0], ensure_ascii=False, sort_keys=True, default=str)
    return reply["content"].rpartition("</think>")[2]


def _speaker(value: Any) -> str:
    name = (value.get("role") or value.get("from")) if isinstance(value, dict) else None
    return name.strip().lower() if isinstance(name, str) else ""


def _weight(turn: Turn) -> bool:
    weight = next((turn[key] for key in _WEIGHTS if key in turn), 1)
    if weight not in (0, 1, "0", "1"):
        raise BrokenRow(f"a message's `weight` must be 0 or 1, not {weight}")
    return bool(int(weight))


def _turn(value: Turn, place: str, has_images: bool) -> Turn:
    speaker, turn = _speaker(value), without_nulls(value)
    if speaker not in _ROLE_OF:  # a template may leave out such a message and raise no error
        raise BrokenRow(f"{place} has the role `{speaker[:40]}`, which is none of {', '.join(_ROLES)}")
    turn.pop("from", None)
    turn["role"] = _ROLE_OF[speaker]
    if "value" in turn:
        turn["content"] = turn.pop("value")
    if isinstance(turn.get("reasoning"), str):
        turn.setdefault("reasoning_content", turn.pop("reasoning"))
    if not turn.get("reasoning_content"):  # with an empty one, templates overlook <think> in the content
        turn.pop("reasoning_content", None)
    if turn["role"] == "tool" and isinstance(turn.get("content"), dict):
        turn["content"] = json.dumps(turn["content"], ensure_ascii=False, default=str)
    calls = turn.pop("tool_calls", None) or turn.pop("function_call", None)
    if speaker == "function_call":
        calls = turn.pop("content", "")
    if calls and calls != "[]":
        calls = unpacked(calls)
        turn["tool_calls"] = [_call(each, place) for each in (calls if isinstance(calls, list) else [calls])]
    if not (message := message_in(turn, has_images)):
        raise BrokenRow(f"{place} must have text as its content")
    return message


def _call(value: Any, place: str) -> Turn:
    function = value.get("function", value) if isinstance(value, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BrokenRow(f"{place} has a tool call that is not a JSON object with a `name`")
    # Some templates go through the arguments, and cannot take OpenAI's text.
    written = function.get("arguments") or {}
    arguments = {} if isinstance(written, str) and written.strip() == "{}" else unpacked(written)
    if not isinstance(arguments, dict):
        raise BrokenRow(f"{place} has a tool call whose `arguments` are not a JSON object")
    identity = {"id": value["id"]} if "id" in value else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
