"""OpenEnv's echo environment, through its own clients. It pays 0.1 for each character of a message, up to 1."""

from openenv.core import GenericEnvClient
from openenv.core.llm_client import OpenAIClient


async def solve(row, base_url, api_key, model):
    policy = OpenAIClient(base_url, None, model, api_key)
    async with GenericEnvClient(base_url=row["environment"]) as environment:
        start = await environment.reset()
        message = await policy.complete(start.observation["echoed_message"])
        return (await environment.step({"message": message})).reward
