"""The `openai` package: synchronous and asynchronous, with and without streaming. Its clients read the environment."""

import json

from openai import AsyncOpenAI, OpenAI, pydantic_function_tool
from pydantic import BaseModel


class Query(BaseModel):
    query: str


TOOLS = [pydantic_function_tool(Query, name="search", description="Finds staff.")]
client, async_client = OpenAI(), AsyncOpenAI()


async def reply_to(style, **request):
    if style == "sync":
        return client.chat.completions.create(**request)
    if style == "async":
        return await async_client.chat.completions.create(**request)
    if style == "stream":
        with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
            return stream.get_final_completion()
    async with async_client.chat.completions.stream(**request) as stream:
        return await stream.get_final_completion()


async def solve(row, messages, model):
    while True:
        (choice,) = (await reply_to(row["style"], model=model, messages=messages, tools=TOOLS)).choices
        if choice.finish_reason != "tool_calls":
            return float(choice.message.content == "Room 7.")
        messages.append(choice.message)
        for call in choice.message.tool_calls:
            result = "room 7" if json.loads(call.function.arguments)["query"] == "King" else "no match"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
