"""The Ray job of weight_sync.py."""

import asyncio
import json
import os
import random
import re
import subprocess
import sys
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import psutil
import ray
import torch
import transformers

from reprise.artifacts.data.tokens.prompts import Prompt
from reprise.artifacts.recipe.sections.algorithm import Algorithm
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.artifacts.recipe.sections.rollout import Rollout
from reprise.artifacts.recipe.sections.train import Optimizer, Parallel, Train
from reprise.engines.accelerators import host_accelerator, worker_environment
from reprise.engines.inference.base import GeneratorSettings
from reprise.engines.inference.router import Replica
from reprise.engines.jobs.actors import RayRanks, on_devices
from reprise.engines.jobs.replicas import running_generator
from reprise.engines.orchestrator.batches import fine_tune
from reprise.engines.orchestrator.weight_sync import WeightSync
from reprise.engines.rl.methods import Method
from reprise.engines.sync.plan import Lanes
from reprise.engines.trainers.base import Trainer, TrainerSettings

POOL = Pool(timeout_seconds=600)
BUSY_PROCESSES = 64  # so that each has one thread
CONFIG = transformers.Qwen3MoeConfig(
    vocab_size=256,
    hidden_size=128,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=32,
    num_experts=32,
    num_experts_per_tok=4,
    moe_intermediate_size=128,
    norm_topk_prob=True,
)
CONNECTION = re.compile(r"(\S+:\d+) +(\S+:\d+) +users:\S*?pid=(\d+).*\n.*?bytes_sent:(\d+)")


def bytes_sent() -> Counter[tuple[int, int]]:
    """So far, from each process to each other, over the connections that are open."""
    listing = subprocess.run(["ss", "-tinpH"], capture_output=True, text=True, check=True).stdout
    owners = {
        (own, peer): int(pid) for own, peer, pid in re.findall(r"(\S+:\d+) +(\S+:\d+) +users:\S*?pid=(\d+)", listing)
    }
    sent = Counter[tuple[int, int]]()
    for own, peer, pid, count in CONNECTION.findall(listing):
        sent[int(pid), owners.get((peer, own), 0)] += int(count)
    return sent


def bytes_written(pids: list[int]) -> list[int]:
    return [psutil.Process(pid).io_counters().write_bytes for pid in pids]


def schedulers(log: Path) -> list[int]:
    found = [each.pid for each in psutil.process_iter(["name"]) if each.info["name"].startswith("sglang::sched")]
    return [pid for pid in found if os.path.realpath(f"/proc/{pid}/fd/1") == str(log)]


def examples() -> list[Prompt]:
    tokens = [random.choices(range(CONFIG.vocab_size), k=33) for _ in range(8)]
    return [Prompt(0, "", each[:1], "", response_ids=each[1:], loss_mask=[True] * 32) for each in tokens]


async def start_trainer(model: Path, size: int) -> RayRanks[Trainer]:
    train = Train(parallel=Parallel(data=size, expert=size), optimizer=Optimizer(learning_rate=1e-6))
    method = Method.of(Algorithm(name="sft"), Rollout())
    settings = TrainerSettings(model, "cpu", "bfloat16", train, method, 1, 0, POOL.timeout_seconds)
    variables = worker_environment(host_accelerator(), BUSY_PROCESSES, False)
    ranks = RayRanks[Trainer]("trainer", settings, [on_devices(POOL, 1)] * size, variables)
    await ranks.start()
    return ranks


async def measure(ranks: RayRanks[Trainer], replicas: list[Replica[Any]], folder: Path, whole: int) -> dict[str, Any]:
    """Bytes are in copies of the model."""
    trainers = await asyncio.gather(*(each.handle.__ray_call__.remote(lambda _: os.getpid()) for each in ranks._actors))
    generators = [pid for each in replicas for pid in schedulers(folder / f"{each.name}.log")]
    figures: dict[str, Any] = {"nodes_of_trainer": len({place.node for place in ranks.places})}

    def shares(sizes: list[int]) -> list[float]:
        return [round(size / whole, 3) for size in sizes]

    for through in (None, folder / "sync"):
        lanes = Lanes(ranks.size, [replicas[0].size], len(replicas))
        sync = WeightSync(ranks, lanes, through, range(2, 30), "bfloat16", lambda _: None)
        await sync.open(version=0)
        for replica in replicas:
            await sync.admit(replica)
        await fine_tune(ranks, examples())
        before, written, started = bytes_sent(), bytes_written(trainers), time.monotonic()
        await sync.update_weights(version=1, checks_all=True)
        seconds, sent = time.monotonic() - started, defaultdict(int, bytes_sent() - before)
        if lost := [each.failure.result() for each in replicas if each.is_lost]:
            raise lost[0]
        if through:
            figures["disk"] = shares([now - then for now, then in zip(bytes_written(trainers), written, strict=True)])
            continue
        figures |= {
            "trainer_to_generators": shares([sum(sent[own, peer] for peer in generators) for own in trainers]),
            "trainer_to_trainer": shares([sum(sent[own, peer] for peer in trainers) for own in trainers]),
            "generator_from_trainer": shares([sum(sent[peer, own] for peer in trainers) for own in generators]),
            "generator_from_its_replica": shares([sum(sent[peer, own] for peer in generators) for own in generators]),
            "driver_bytes": sum(count for pair, count in sent.items() if os.getpid() in pair),
            "seconds": round(seconds, 2),
        }
        for replica in replicas:
            await sync.dismiss(replica)
    return figures


async def main(folder: Path, tensor: int, cases: list[tuple[int, ...]]) -> None:
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16)
    model.save_pretrained(saved := folder / "model")
    whole = sum(each.nbytes for each in model.parameters())
    async with AsyncExitStack() as stack:

        async def start_replica(number: int) -> Replica[Any]:
            name, seconds = f"generator-{number}", POOL.timeout_seconds
            log = folder / f"{name}.log"
            settings = GeneratorSettings(
                saved, "cpu", "bfloat16", 64, 512, BUSY_PROCESSES, seconds, log, tensor, 2, starts_empty=True
            )
            running = running_generator(settings, on_devices(POOL, tensor))
            return Replica(name, tensor, await stack.enter_async_context(running))

        replicas = await asyncio.gather(*map(start_replica, range(max(count for _, count in cases))))
        for size in sorted({size for size, _ in cases}):
            ranks = await start_trainer(saved, size)
            for count in (count for own, count in cases if own == size):
                figures = await measure(ranks, replicas[:count], folder, whole)
                print(json.dumps({"ranks": size, "replicas": count, "model_bytes": whole, **figures}), flush=True)
            for actor in ranks._actors:
                ray.kill(actor.handle)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), int(sys.argv[2]), [tuple(map(int, each.split("x"))) for each in sys.argv[3:]]))
