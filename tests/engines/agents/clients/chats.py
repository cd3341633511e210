"""All that the tiny policy can say: a search for one of two people, and without tools one of two greetings."""

from pathlib import Path

TEMPLATE = (Path(__file__).parents[4] / "flows/recipes/directory.jinja").read_text()
QUESTION = {"role": "user", "content": "Where is King?"}
_PARAMETERS = {"type": "object", "properties": {"query": {"type": "string"}}}
_TOOLS = [
    {"type": "function", "function": {"name": "search", "description": "Finds staff.", "parameters": _PARAMETERS}}
]


def _search(query, result, reply):
    call = {"type": "function", "function": {"name": "search", "arguments": {"query": query}}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": result}]
    return [QUESTION, *turns, {"role": "assistant", "content": reply}], _TOOLS


def _greeting(reply):
    return [{"role": "user", "content": "Echo environment ready!"}, {"role": "assistant", "content": reply}], None


FOUND, MISSED = _search("King", "room 7", "Room 7."), _search("Hill", "no match", "Nobody.")
SHORT, LONG = _greeting("Hi."), _greeting("Hello there, everyone.")
CHATS = [FOUND, MISSED, SHORT, LONG]
