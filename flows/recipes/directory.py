"""An agent that tells visitors where someone's room is. It is plain `openai` code, and imports nothing of Reprise."""

import json
from typing import Any

from openai import AsyncOpenAI

MAX_REQUESTS = 3
SEARCH: Any = {
    "type": "function",
    "function": {
        "name": "search",
        "description": "Finds staff.",
        "parameters": {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]},
    },
}


def search(rooms: dict[str, int], query: object) -> str:
    """It knows only surnames, which its description does not say."""
    return f"room {rooms[query]}" if isinstance(query, str) and query in rooms else "no match"


async def answer(row: dict[str, Any], messages: list[Any], base_url: str, api_key: str, model: str) -> None:
    """Returns nothing, so the recipe's reward grades the last reply."""
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(MAX_REQUESTS):
            completion = await client.chat.completions.create(model=model, messages=messages, tools=[SEARCH])
            reply: Any = completion.choices[0].message
            if not reply.tool_calls:
                return
            messages.append(reply)
            for call in reply.tool_calls:
                query = json.loads(call.function.arguments).get("query")
                result = search(row["rooms"], query) if call.function.name == "search" else "no such tool"
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
