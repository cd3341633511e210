"""Finds the tool calls in a response, as JSON or as tags: the two forms that Qwen's chat templates teach."""

import json
import re
import uuid
from contextlib import suppress
from typing import Any

_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_FUNCTION = re.compile(r"\s*<function=([^>]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


def split_tool_calls(text: str, tools: list[dict[str, Any]]) -> tuple[str, list[dict[str, Any]]]:
    """The rest of the text, and the calls. One that cannot be read stays in the text."""
    calls: list[dict[str, Any]] = []

    def take(found: re.Match[str]) -> str:
        try:
            if (call := _from_json(found[1]) or _from_tags(found[1], tools)) is None:
                return found[0]
            # Python's JSON also reads NaN and half a surrogate pair, which no client could send back.
            json.dumps(call, ensure_ascii=False, allow_nan=False).encode()
        except (ValueError, RecursionError):
            return found[0]
        function = {"name": call[0], "arguments": json.dumps(call[1], ensure_ascii=False)}
        calls.append({"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function})
        return ""

    thinking, end, after = text.rpartition("</think>")  # a call within the thinking is not made
    rest = thinking + end + _CALL.sub(take, after)
    return rest.strip() if calls else text, calls


def _from_json(text: str) -> tuple[str, Any] | None:
    with suppress(ValueError, LookupError, TypeError):
        call = json.loads(text)
        if isinstance(call["name"], str) and isinstance(arguments := call.get("arguments", {}), dict):
            return call["name"], arguments
    return None


def _from_tags(text: str, tools: list[dict[str, Any]]) -> tuple[str, Any] | None:
    if not (found := _FUNCTION.fullmatch(text)):
        return None
    declared: Any = next((each["function"] for each in tools if each["function"]["name"] == found[1]), {})
    arguments = dict(_PARAMETER.findall(found[2]))
    for name, value in arguments.items():
        with suppress(ValueError, LookupError, TypeError):  # only the schema tells the number 7 from the text
            if "string" not in declared["parameters"]["properties"][name]["type"]:
                arguments[name] = json.loads(value)
    return found[1], arguments
