"""A user's episode, reward and loss, which let a test step into a running job. Files in CONTROL steer them."""

import asyncio
import sys
import time
import zlib
from pathlib import Path

CONTROL = Path("where the test puts it")


async def episode(episode):
    while (CONTROL / "pause").exists():  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    if "1" in await episode.generate(max_tokens=4):
        episode.add("user", "say 7")
    await episode.generate()


def reward(response, answer):
    """Mostly 0 or 1 by chance. The rows whose answer is 0 always get 0, so their groups are filtered."""
    for fault, act in [("raise", lambda: 1 / 0), ("hang", lambda: time.sleep(600))]:
        try:
            (CONTROL / fault).unlink()
        except FileNotFoundError:
            continue
        act()
    return answer != "0" and zlib.crc32(response.encode()) % 2


def loss(tokens, method):
    from reprise.engines.rl.losses import ppo

    return ppo(tokens, method)


def _step_into_sync(sender):
    gather = sender._gather

    def meddle(self, weights):
        for number, tensor in enumerate(gather(self, weights)):
            while number == 0 and (CONTROL / "hold-sync").exists():
                (CONTROL / "sync-is-held").touch()
                time.sleep(0.05)
            yield 4 * tensor if tensor.dim() == 1 and (CONTROL / "corrupt").exists() else tensor

    sender._gather = meddle


# Only a trainer's rank has imported this by the time it loads the loss.
if module := sys.modules.get("reprise.engines.trainers.megatron.sender"):
    _step_into_sync(module.WeightSender)
