"""The OpenAI Agents SDK, with and without streaming."""

from agents import Agent, Runner, function_tool, set_default_openai_api, set_tracing_disabled
from agents.exceptions import MaxTurnsExceeded, ModelBehaviorError

set_tracing_disabled(True)  # or it would send each episode to OpenAI
set_default_openai_api("chat_completions")


@function_tool
def search(query: str) -> str:
    """Finds staff."""
    return "room 7" if query == "King" else "no match"


async def run(style, agent, messages):
    if style != "stream":
        return await Runner.run(agent, messages)
    result = Runner.run_streamed(agent, messages)
    async for _ in result.stream_events():
        pass
    return result


async def solve(row, messages, model):
    try:
        result = await run(row["style"], Agent(name="reception", model=model, tools=[search]), messages)
    except (MaxTurnsExceeded, ModelBehaviorError):  # the model's fault, so it is to learn from it
        return 0.0
    return float(result.final_output == "Room 7.")
