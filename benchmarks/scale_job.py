"""The Ray job of scale.py. All is the product's, but for the generators, whose clients get prepared replies.

Each node has one rollout worker, which serves its part of the replicas. Times are CPU times. Bytes are counted where
Ray hands them to Python, so they include every argument, result and fetched object.
"""

import asyncio
import json
import random
import re
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import httpx
import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from reprise.artifacts.data.tokens.prompts import Prompt, write_prompts
from reprise.artifacts.formats.checkpoints import DataPosition
from reprise.artifacts.formats.events import EventLog
from reprise.artifacts.formats.rollouts import TRAINED, Sample
from reprise.artifacts.recipe.schema import Alarms
from reprise.artifacts.recipe.sections.algorithm import Algorithm
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.artifacts.recipe.sections.rollout import Rollout
from reprise.artifacts.recipe.sections.train import Parallel, Train
from reprise.engines.accelerators import find_accelerator, worker_environment
from reprise.engines.inference.replica_manager import Replacements, ReplicaHooks, ReplicaManager
from reprise.engines.inference.sessions import LocalSessions
from reprise.engines.inference.sglang.client import SglangGenerator
from reprise.engines.jobs.actors import RayRanks, reserved
from reprise.engines.jobs.object_store import store
from reprise.engines.jobs.replicas import HostedReplica
from reprise.engines.jobs.sample_writer import SampleWriter
from reprise.engines.orchestrator.alerts import group_rewards
from reprise.engines.orchestrator.batches import fine_tune, train_step
from reprise.engines.orchestrator.metrics import batch_metrics
from reprise.engines.rl.methods import Method
from reprise.engines.rollout.buffer import Buffer
from reprise.engines.rollout.dispatcher import Dispatcher
from reprise.engines.rollout.groups import Group, responses_of, summarise
from reprise.engines.rollout.producer import Producer
from reprise.engines.rollout.prompt_order import PromptOrder
from reprise.engines.rollout.worker import GroupRequest, RolloutWorker, WorkerSettings
from reprise.engines.system.concurrency import Background
from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.shares import DataRank

SAMPLES, GROUPS_FOR_A_RANK, IDLE_SECONDS = 8, 8, 6


def usage(_: object = None) -> list[float]:
    """This process's CPU seconds, and the bytes that Ray has handed it since the first call."""
    worker = ray._private.worker.global_worker
    if not hasattr(worker, "received"):
        worker.received, deserialize = 0, worker.deserialize_objects

        def counting(objects: Any, *more: Any, **named: Any) -> Any:
            worker.received += sum(len(each[0]) for each in objects if each[0] is not None)
            return deserialize(objects, *more, **named)

        worker.deserialize_objects = counting
    return [time.process_time(), worker.received]


async def used_by(work: Any, actors: Sequence[Any]) -> tuple[Any, list[list[float]]]:
    """The work's result, and what `usage` has grown by in the driver and in each of the actors."""

    async def of_actors() -> list[list[float]]:
        return await asyncio.gather(*(actor.__ray_call__.remote(usage) for actor in actors))

    before = [*reversed([*await of_actors(), usage()])]
    result = await work
    after = [usage(), *reversed(await of_actors())]
    return result, [[b - a for a, b in zip(*pair, strict=True)] for pair in zip(before, after, strict=True)]


class Replicas:
    """As `ReplicaHost`, for several replicas without servers."""

    async def start(self, settings: WorkerSettings) -> None:
        self._stack = AsyncExitStack()
        self._worker = await self._stack.enter_async_context(RolloutWorker.running(settings))

    async def prepare(self, tokens: int, vocabulary: range) -> None:
        """Responses have from half to one and a half times `tokens`, and end in random order."""
        source, meta = random.Random(0), {"finish_reason": {"type": "length"}, "weight_version": "0"}
        written = [[-source.random(), source.choice(vocabulary), None] for _ in range(2 * tokens)]
        lengths = [0, *(tokens * tenths // 10 for tenths in range(5, 16))]
        empty, *whole = (json.dumps({"meta_info": meta | {"output_token_logprobs": written[:n]}}) for n in lengths)

        async def reply(request: httpx.Request) -> httpx.Response:
            if not re.search(rb'"return_logprob": ?true', request.content):
                return httpx.Response(200, content=empty)
            await asyncio.sleep(5 * source.random())
            return httpx.Response(200, content=source.choice(whole))

        settings: Any = SimpleNamespace(timeout_seconds=3600, raw={}, log=None, key="key")
        transport = httpx.MockTransport(reply)
        self._sessions = cache(lambda _: LocalSessions(SglangGenerator("http://replica", settings, transport)))

    async def call(self, slot: int, method: str) -> Any:
        return await getattr(self._sessions(slot).generator, method)()

    async def progress(self, slot: int) -> Any:
        return await self._sessions(slot).progress()

    @ray.method(num_returns=2)
    async def sample(self, slot: int, *arguments: Any) -> Any:
        return await self._worker.sample(self._sessions(slot), *arguments)


def with_mixed_rewards(_: int, group: list[Sample]) -> list[Sample]:
    return [replace(each, reward=float(place % 2)) for place, each in enumerate(group)]


class MixedProducer(Producer):
    def _request(self, prompt_index: int) -> GroupRequest:
        return replace(super()._request(prompt_index), adjust=with_mixed_rewards)


class Cluster:
    def __init__(self, folder: Path) -> None:
        self.folder, self.events = folder, EventLog(folder / "events.jsonl")
        self.job: Any = SimpleNamespace(
            seed=0,
            prompts=folder / "prompts.parquet",
            model=SimpleNamespace(stop_ids=(), template_options={}),
            **{kind.__name__.lower(): kind() for kind in (Algorithm, Rollout, Train, Pool, Alarms)},
            reward=Reward(name="exact"),
        )
        write_prompts([Prompt(row, "word " * 50, [row % 99, *range(49)], "1") for row in range(999)], self.job.prompts)
        ray.init()
        self.workers = [
            ray.remote(Replicas)
            .options(max_concurrency=10**6, scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], False))
            .remote()
            for node in ray.nodes()
        ]

    async def on_workers(self, method: str, *arguments: Any) -> None:
        await asyncio.gather(*(getattr(worker, method).remote(*arguments) for worker in self.workers))

    async def batch(self, rollout: Rollout, idles: bool = False) -> tuple[list[Group], list[list[float]], float]:
        """One step's groups, what they took of the driver and of each worker, and the driver's cores while idle."""

        @asynccontextmanager
        async def launch(slot: int, _: str) -> AsyncIterator[Any]:
            worker = self.workers[slot % len(self.workers)]
            host: Any = SimpleNamespace(
                call=lambda method, *arguments: getattr(worker, method.__name__).remote(slot, *arguments),
                handle=SimpleNamespace(sample=SimpleNamespace(remote=partial(worker.sample.remote, slot))),
            )
            yield HostedReplica(host, 600)

        async def run() -> tuple[list[Group], list[list[float]], float]:
            replicas.scale(rollout.replicas)
            await replicas.wait_for_all()
            await asyncio.sleep(idles)
            _, ((idle, *_),) = await used_by(asyncio.sleep(idles * IDLE_SECONDS), [])
            return *await used_by(produce(), self.workers), idle / IDLE_SECONDS

        async def produce() -> list[Group]:
            dispatcher = Dispatcher(replicas.router, self.job, self.events)
            buffer = Buffer(DataPosition(), range(1, 2), size, 0)
            producer = MixedProducer(self.job, PromptOrder(999, seed=0), dispatcher, None, buffer)
            background.start(producer.run(background))
            return (await producer.next_batch()).groups

        self.job.rollout, size, background = rollout, rollout.prompts, Background()
        replicas = ReplicaManager(launch, ReplicaHooks(), rollout, Replacements(600, 0), background, self.events)
        return await background.run(run())


async def rollouts(cluster: Cluster, writer: SampleWriter, load: str) -> dict[str, Any]:
    replicas, prompts, tokens = map(int, load.split("x"))
    await cluster.on_workers("prepare", tokens, range(300, 20000))
    rollout = Rollout(replicas=replicas, prompts=prompts, samples=SAMPLES, max_new_tokens=2 * tokens)
    groups, (driver, *workers), idle = await cluster.batch(rollout, idles=True)
    responses, written = prompts * SAMPLES, sum(each.written for each in responses_of(groups))
    await writer.write(TRAINED, 1, groups[:1])
    assert writer._actor
    _, (_, of_writer) = await used_by(writer.write(TRAINED, 1, groups), [writer._actor.handle])
    return {
        "load": load,
        "driver_ms_a_response": round(1e3 * driver[0] / responses, 2),
        "driver_bytes_a_response": round(driver[1] / responses),
        "driver_idle_cores": round(idle, 3),
        "worker_microseconds_a_token": round(1e6 * sum(each[0] for each in workers) / written, 2),
        "writer_microseconds_a_token": round(1e6 * of_writer[0] / written, 3),
        "stored_bytes_a_token": round(sum(group.table().nbytes for group in groups) / written, 1),
    }


async def plan(load: str) -> dict[str, Any]:
    """The driver's work at a step, on summaries of 8,000 tokens on average. No rank is there to be called."""
    ranks, prompts = map(int, load.split("x"))
    source, memory = random.Random(0), psutil.Process().memory_info().rss
    (summary,), example = summarise(
        [Sample(0, 0, "word " * 50, "word " * 50, "1", 1.0, False, [0] * 200, [0], [0], [0])]
    )

    def group(number: int) -> Group:
        lengths = [min(20_000, int(source.lognormvariate(8.8, 0.7))) for _ in range(SAMPLES)]
        fields = [{"reward": source.random(), "written": n, "response_tokens": n, "reward_parts": {}} for n in lengths]
        return Group([summary._replace(group=number, **own) for own in fields], f"{example}{number}", store(None))

    groups, shares = list(map(group, range(prompts))), []
    held = psutil.Process().memory_info().rss - memory

    async def call(*_: object) -> list[list[int]]:
        return [list(range(prompts * SAMPLES))]

    async def call_each(_: Callable[..., Any], given: list[Any], *__: object) -> list[Any]:
        shares.extend(given)
        return [store(share) for share in given]

    trainer: Any = SimpleNamespace(
        call=call, call_each=call_each, data_ranks=[DataRank(n, True, True) for n in range(ranks)]
    )
    start, responses = time.process_time(), responses_of(groups)
    batch_metrics(responses, [], 1), group_rewards(responses), await train_step(trainer, groups)
    seconds = time.process_time() - start
    tokens = [sum(responses[index].written for index in share.updates[0]) for share in shares]
    return {
        "plan": load,
        "driver_seconds": round(seconds, 2),
        "driver_held_bytes_a_response": round(held / len(responses)),
        "busiest_rank_over_mean": round(max(tokens) * ranks / sum(tokens), 3),
        "most_groups_fetched_over_mean": round(max(len(share.rows) for share in shares) * ranks / prompts, 2),
    }


async def ranks_bytes(cluster: Cluster, model: Path, ranks: int) -> dict[str, Any]:
    """The batch grows with the ranks. Its groups are large enough for Ray to put each into the object store."""
    await cluster.on_workers("prepare", 120, range(3, 99))
    rollout = Rollout(replicas=len(cluster.workers), prompts=GROUPS_FOR_A_RANK * ranks, samples=64, concurrency=4096)
    groups, *_ = await cluster.batch(rollout)
    train, method = Train(parallel=Parallel(data=ranks)), Method.of(Algorithm(), rollout)
    settings = TrainerSettings(model, "cpu", "float32", train, method, 1.0, 0, 600)
    examples = [
        Prompt(row, "", [row % 99] * 50, "", response_ids=[5] * 120, loss_mask=[True] * 120)
        for row in range(64 * ranks)
    ]
    with reserved(Pool(), [], [1] * ranks) as options:
        trainer: Any = RayRanks("trainer", settings, options, worker_environment(find_accelerator("cpu"), ranks, False))
        await trainer.start()
        handles = [actor.handle for actor in trainer._actors]
        metrics, (driver, *in_rl) = await used_by(train_step(trainer, groups), handles)
        _, (_, *in_sft) = await used_by(fine_tune(trainer, examples), handles)
    assert metrics["trained_tokens"] == sum(each.written for each in responses_of(groups))
    return {
        "ranks": ranks,
        "nodes_with_ranks": len({place.node for place in trainer.places}),
        "batch_kb": round(sum(group.table().nbytes for group in groups) / 1e3),
        "kb_of_each_rank": [round(each[1] / 1e3) for each in in_rl],
        "driver_kb": round(driver[1] / 1e3),
        "sft_kb_of_each_rank": [round(each[1] / 1e3) for each in in_sft],
    }


async def main(folder: Path, settings: dict[str, Any]) -> None:
    cluster = Cluster(folder)
    await cluster.on_workers("start", WorkerSettings(cluster.job, Path(settings["tokenizer"]), checks_services=True))
    for load in settings["plans"]:  # first, while the process has freed no memory that it could use again
        print(json.dumps(await plan(load)))
    with SampleWriter.running(folder, 600) as writer:
        for number, load in enumerate(["3x6x200", *settings["loads"]] if settings["loads"] else []):
            figures = await rollouts(cluster, writer, load)
            if number:  # the first is there so that imports and first uses do not count
                print(json.dumps(figures))
    for ranks in settings["ranks"]:
        print(json.dumps(await ranks_bytes(cluster, Path(settings["model"]), ranks)))


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), json.loads(sys.argv[2])))
