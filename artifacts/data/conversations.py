"""Conversations, as OpenAI and ShareGPT write them, in the one form that chat templates take."""

import json
from typing import Any, NamedTuple

from reprise.artifacts.data.columns import BrokenRow, unpacked, without_nulls
from reprise.artifacts.data.messages import message_in

Turn = dict[str, Any]

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "function_call"),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
_WEIGHTS = ("weight", "step_loss_mask")  # the second is slime's


class Reply(NamedTuple):
    """The assistant's message that follows a prompt."""

    message: Turn
    trained: list[int]
    """The messages that carry loss, by their index in the prompt with this one after it."""


def roles_in(value: Any) -> list[str]:
    """Empty unless it is a list of messages."""
    value = unpacked(value)
    names = [_speaker(each) for each in value] if isinstance(value, list) else []
    return [_ROLE_OF.get(name, name) for name in names] if all(names) else []


def turns_in(value: Any, column: str, has_images: bool = False) -> list[Turn]:
    if not roles_in(value := unpacked(value)):
        raise BrokenRow(f"`{column}` must be a list of messages, with `role` and `content`, or `from` and `value`")
    return [_turn(each, f"message {number} of `{column}`", has_images) for number, each in enumerate(value, 1)]


def split_at_reply(turns: list[Turn], column: str, first: int = 0) -> tuple[list[Turn], Reply]:
    """At the last message that carries loss, which none before the index `first` does."""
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
    """What it says after any thinking, or its tool calls as JSON that is the same however they were written."""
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
        raise BrokenRow(f"{place} has a tool call that is no JSON object with a `name`")
    # Some templates go through the arguments, and cannot take OpenAI's text.
    written = function.get("arguments") or {}
    arguments = {} if isinstance(written, str) and written.strip() == "{}" else unpacked(written)
    if not isinstance(arguments, dict):
        raise BrokenRow(f"{place} has a tool call whose `arguments` are no JSON object")
    identity = {"id": value["id"]} if "id" in value else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
