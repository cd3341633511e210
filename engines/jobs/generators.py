"""Generators on the pool. Each is a server under a Ray actor, which holds its devices."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from reprise.artifacts.errors import EngineError
from reprise.engines.accelerators import find_accelerator
from reprise.engines.generators.backends import GENERATORS
from reprise.engines.generators.base import Generator, GeneratorSettings
from reprise.engines.jobs.actors import Place, own_place, results_of

_STOP_SECONDS = 15


class _GeneratorHost:
    def start(self, settings: GeneratorSettings, borrowed: Sequence[str]) -> None:
        # Ray would set it too, but not for borrowed devices, nor on a cluster that was told not to.
        if variable := find_accelerator(settings.accelerator).visible_devices_variable:
            os.environ[variable] = ",".join(borrowed or own_place(settings.accelerator).devices)
        self._server = GENERATORS[settings.backend].server(settings, ray.util.get_node_ip_address())

    def wait_until_ready(self) -> str:
        return self._server.wait_until_ready()

    def stop(self) -> None:
        self._server.stop()


@asynccontextmanager
async def running_generator(
    settings: GeneratorSettings, where: dict[str, Any] | Sequence[Place]
) -> AsyncIterator[Generator]:
    """`where` is an actor's options, or the places of the ranks whose devices it shares."""
    if isinstance(where, dict):
        options, borrowed = where, []
    else:
        options = {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(where[0].node, soft=False)}
        borrowed = [device for place in where for device in place.devices]
    # Two threads, so that a server can be stopped while it starts.
    host = ray.remote(_GeneratorHost).options(**options, max_concurrency=2).remote()
    try:
        await results_of([host.start.remote(settings, borrowed)], "The wait for devices", settings.timeout_seconds)
        # Longer than the server's own deadline, whose error can say more.
        (url,) = await results_of([host.wait_until_ready.remote()], "Its start", settings.timeout_seconds + 30)
        yield GENERATORS[settings.backend].client(url, settings)
    finally:
        # If this fails, the server still ends with its actor, unless it is frozen.
        with suppress(EngineError):
            await results_of([host.stop.remote()], "Its stop", _STOP_SECONDS)
        ray.kill(host)
