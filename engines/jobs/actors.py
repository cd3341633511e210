"""Ray actors: thin wrappers that put a trainer rank or a generator on a device."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from typing import Any

import ray

from reprise.artifacts.errors import EngineError
from reprise.engines.accelerators import find_accelerator
from reprise.engines.generators.base import Generator, GeneratorSettings
from reprise.engines.generators.sglang.client import SglangGenerator
from reprise.engines.generators.sglang.server import SglangServer
from reprise.engines.trainers.base import Rendezvous, TrainerSettings


def _on_a_device(actor: type, accelerator_name: str, busy_processes: int) -> Any:
    accelerator = find_accelerator(accelerator_name)
    resources = {accelerator.ray_resource: 1}
    return ray.remote(actor).options(
        # Ray wants its two built-in resources by name.
        num_cpus=resources.pop("CPU", 0),
        num_gpus=resources.pop("GPU", 0),
        resources=resources,
        runtime_env={"env_vars": accelerator.environment(busy_processes)},
    )


class _TrainerRank:
    def __init__(self, settings: TrainerSettings, rank: int) -> None:
        self._settings = settings
        self._rank = rank
        self._timeout = timedelta(seconds=settings.timeout_seconds)

    def host_rendezvous(self) -> Rendezvous:
        from reprise.engines.trainers.rendezvous import host_store

        size = self._settings.train.parallel.ranks
        self._store, rendezvous = host_store(ray.util.get_node_ip_address(), size, self._timeout)
        return rendezvous

    def start(self, rendezvous: Rendezvous) -> None:
        accelerator = find_accelerator(self._settings.accelerator)
        accelerator.prepare_megatron()

        import torch.distributed as dist

        from reprise.engines.trainers.megatron.trainer import MegatronTrainer
        from reprise.engines.trainers.rendezvous import reach_store

        store = reach_store(rendezvous, self._timeout) if self._rank else self._store
        dist.init_process_group(
            accelerator.collective_backend,
            store=store,
            rank=self._rank,
            world_size=rendezvous.size,
            timeout=self._timeout,
        )
        self._trainer = MegatronTrainer(self._settings)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._trainer, method)(*arguments)


class RayRanks:
    def __init__(self, settings: TrainerSettings, busy_processes: int) -> None:
        self._seconds = settings.timeout_seconds
        actor = _on_a_device(_TrainerRank, settings.accelerator, busy_processes)
        self._actors = [actor.remote(settings, rank) for rank in range(settings.train.parallel.ranks)]
        self.host = ""

    async def start(self) -> None:
        rendezvous = await _first_of([self._actors[0].host_rendezvous.remote()], "The trainer's start", self._seconds)
        self.host = rendezvous.host
        await _first_of(
            [actor.start.remote(rendezvous) for actor in self._actors], "The trainer's start", self._seconds
        )

    async def call(self, method: str, *arguments: Any) -> Any:
        stored = [ray.put(argument) for argument in arguments]
        calls = [actor.call.remote(method, *stored) for actor in self._actors]
        return await _first_of(calls, f"The trainer's `{method}`", self._seconds)


class _GeneratorHost:
    def start(self, settings: GeneratorSettings) -> str:
        self._server = SglangServer(settings, ray.util.get_node_ip_address())
        return self._server.wait_until_ready()

    def stop(self) -> None:
        self._server.stop()


@asynccontextmanager
async def running_generator(settings: GeneratorSettings) -> AsyncIterator[Generator]:
    host = _on_a_device(_GeneratorHost, settings.accelerator, settings.busy_processes).remote()
    try:
        # Longer than the server's own deadline, whose error can say more.
        url = await _first_of([host.start.remote(settings)], "The generator's start", settings.timeout_seconds + 30)
        yield SglangGenerator(url, settings)
    finally:
        # If this fails, the server still ends with its actor, which ends with the job.
        with suppress(ray.exceptions.RayError, EngineError):
            await _first_of([host.stop.remote()], "The generator's stop", 15)


async def _first_of(calls: list[Any], what: str, seconds: int) -> Any:
    """Waits for all calls, and gives the first one's result."""
    try:
        return (await asyncio.wait_for(asyncio.gather(*calls), seconds))[0]
    except asyncio.TimeoutError:
        raise EngineError(
            f"{what} took more than {seconds} s. If it needs that, raise `pool.timeout_seconds`."
        ) from None
    except ray.exceptions.RayActorError as error:
        raise EngineError(f"{what} failed because its process died. {error}") from None
