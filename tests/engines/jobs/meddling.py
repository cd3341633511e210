"""A user's episode, reward and loss, which let a test step into a running job. Files in CONTROL steer them."""

import asyncio
import os
import signal
import sys
import time
import zlib
from pathlib import Path

CONTROL = Path("where the test puts it")


def _take(name):
    """An order's text, for one caller only."""
    try:
        return (CONTROL / name).rename(CONTROL / f"{name}.taken").read_text()
    except FileNotFoundError:
        return None


async def episode(episode):
    while (CONTROL / "pause").exists():  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    if _take("hang-tool"):
        await asyncio.to_thread(time.sleep, 6000)
    if "1" in await episode.generate(max_tokens=4):
        episode.add("user", "say 7")
    reply = asyncio.create_task(episode.generate())
    await asyncio.wait([reply], timeout=0.03)
    if not reply.done() and (pid := _take("kill")):
        os.kill(int(pid), signal.SIGKILL)
    await reply


def reward(response, answer):
    """Mostly 0 or 1 by chance. The rows whose answer is 0 always get 0, so their groups are filtered."""
    if _take("raise"):
        return 1 / 0
    if _take("hang"):
        time.sleep(600)
    return (CONTROL / "all-right").exists() or (answer != "0" and zlib.crc32(response.encode()) % 2)


def loss(tokens, method):
    from reprise.engines.rl.losses import ppo

    if _take("kill-rank"):
        os.kill(os.getpid(), signal.SIGKILL)
    return ppo(tokens, method)


def _step_into_sync(sender):
    flattened = sender.flattened

    def meddle(tensors):
        while (CONTROL / "hold-sync").exists():
            (CONTROL / "sync-is-held").touch()
            time.sleep(0.05)
        return flattened(4 * each if each.dim() == 1 and (CONTROL / "corrupt").exists() else each for each in tensors)

    sender.flattened = meddle


# Only a trainer's rank has imported this by the time it loads the loss.
if module := sys.modules.get("reprise.engines.trainers.worker.sender"):
    _step_into_sync(module)
