"""What the driver spends on each token and each waiting sample, as the load grows: a line of JSON for each load.

The real producer, sampler, router, SGLang client and buffer run alone. The client's transport has a prepared reply.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import re
import time
from concurrent.futures import ProcessPoolExecutor
from resource import RUSAGE_SELF, getrusage
from types import SimpleNamespace
from typing import Any

import httpx
import psutil

from reprise.artifacts.data.tokens.prompts import Prompt
from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.files.model_files import locate_model
from reprise.artifacts.formats.checkpoints import DataPosition
from reprise.artifacts.formats.rollouts import joined
from reprise.artifacts.recipe.schema import Alarms
from reprise.artifacts.recipe.sections.algorithm import Algorithm
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.artifacts.recipe.sections.rollout import Rollout
from reprise.engines.inference.base import Sampling
from reprise.engines.inference.router import Replica, Router
from reprise.engines.inference.sglang.client import SglangGenerator
from reprise.engines.orchestrator.metrics import batch_metrics
from reprise.engines.rewards.base import Grade
from reprise.engines.rewards.grader import Failures
from reprise.engines.rollout.buffer import Buffer
from reprise.engines.rollout.producer import Producer
from reprise.engines.rollout.sampler import Sampler
from reprise.engines.system.concurrency import Background

SAMPLES, RESPONSES_ON_A_REPLICA = 8, 256
LOADS = ["320x200", "32x2000", "320x2000", "3200x200", "32x20000", "320x20000"]


def generator(tokens: int) -> SglangGenerator:
    """Responses end in random order, so nearly all arrive before the first group is whole, which takes most memory."""
    source = random.Random(0)
    written = [[-source.random(), source.randrange(300, 20000), None] for _ in range(tokens)]
    meta = {"finish_reason": {"type": "length"}, "weight_version": "0"}
    empty, whole = (
        json.dumps({"meta_info": meta | {"output_token_logprobs": each}}).encode() for each in ([], written)
    )

    async def reply(request: httpx.Request) -> httpx.Response:
        await asyncio.sleep(source.random())
        is_prefill = re.search(rb'"return_logprob": ?false', request.content)
        return httpx.Response(200, content=empty if is_prefill else whole)

    settings: Any = SimpleNamespace(timeout_seconds=3600, raw={}, log=None, key="key")
    return SglangGenerator("http://replica", settings, httpx.MockTransport(reply))


async def grade(_: object) -> Grade:
    return Grade(1.0)


async def one_batch(prompts: int, tokens: int) -> dict[str, float]:
    grader: Any = SimpleNamespace(grade=grade)
    rollout, router = Rollout(prompts=prompts, samples=SAMPLES, max_new_tokens=tokens), Router(RESPONSES_ON_A_REPLICA)
    replicas, engine = range(0, prompts * SAMPLES, RESPONSES_ON_A_REPLICA), generator(tokens)
    router.open += [Replica("", 1, engine, router.note_change) for _ in replicas]
    tokenizer, failures = Tokenizer(locate_model("HuggingFaceTB/SmolLM2-135M-Instruct")), Failures(0, grader)
    sampler = Sampler(router, tokenizer, grader, failures, rollout, Sampling(tokens, 1.0, ()), SAMPLES)
    job: Any = SimpleNamespace(seed=0, parts=(), algorithm=Algorithm(), rollout=rollout, pool=Pool(), alarms=Alarms())
    rows = [Prompt(row, "word " * 200, [row, *range(300, 500)], "1") for row in range(prompts)]
    producer, background = (
        Producer(job, rows, sampler, None, Buffer(DataPosition(), range(1, 2), prompts, 0)),
        Background(),
    )

    async def take() -> Any:
        background.start(producer.run(background))
        return (await producer.next_batch()).samples

    memory, start = psutil.Process().memory_info().rss, time.process_time()
    batch = await background.run(take())
    batch_metrics(batch, joined([]), 1)
    seconds, grown = time.process_time() - start, 1024 * getrusage(RUSAGE_SELF).ru_maxrss - memory
    assert len(batch) == prompts * SAMPLES
    return {
        "microseconds_a_token": round(1e6 * seconds / len(batch) / tokens, 2),
        "held_bytes_a_token": round(batch.nbytes / len(batch) / tokens, 1),
        "peak_kib_a_sample": round(grown / 1024 / len(batch)),
    }


def measure(prompts: int, tokens: int) -> dict[str, float]:
    asyncio.run(one_batch(2, 100))  # so that imports and first uses do not count
    return asyncio.run(one_batch(prompts, tokens))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loads", nargs="*", default=LOADS, metavar="PROMPTSxTOKENS")
    for load in parser.parse_args().loads:
        prompts, tokens = map(int, load.split("x"))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as new_process:
            figures = new_process.submit(measure, prompts, tokens).result()
        print(json.dumps({"prompts": prompts, "tokens": tokens, **figures}), flush=True)
