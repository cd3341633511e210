"""The Ray actor of one generator replica: it runs the server, the server's client, and the replica's rollout worker."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any, cast

import pyarrow as pa
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from reprise.artifacts.errors import EngineError
from reprise.engines.accelerators import find_accelerator
from reprise.engines.inference.backends import GENERATORS
from reprise.engines.inference.base import Generator, GeneratorSettings, Progress, RemoteGenerator
from reprise.engines.inference.sessions import LocalSessions
from reprise.engines.jobs.actors import Actor, Place, own_place, results_of
from reprise.engines.jobs.entry import allow_many_threads
from reprise.engines.jobs.object_store import stored
from reprise.engines.rollout.worker import GroupRequest, Report, RolloutWorker, WorkerSettings
from reprise.engines.system.log_redaction import hide_secrets_in_output
from reprise.engines.system.stored import Stored

_STOP_SECONDS = 15
# Added to the server's and the client's own deadlines, whose errors can say more.
_GRACE_SECONDS = 30
# A weight update must never queue behind the groups that it is to interrupt.
_CALLS_AT_ONCE = 1_000_000


class ReplicaHost:
    """Holds a replica's devices, and runs its server as a child process."""

    def __init__(self) -> None:
        hide_secrets_in_output()  # Ray keeps what a user's function prints in a file of its own too
        self._stack = AsyncExitStack()

    async def start(self, settings: GeneratorSettings, borrowed: Sequence[str]) -> None:
        # Ray would set it too, but not for borrowed devices, nor on a cluster that was told not to.
        if variable := find_accelerator(settings.accelerator).visible_devices_variable:
            os.environ[variable] = ",".join(borrowed or own_place(settings.accelerator).devices)
        allow_many_threads()  # for the tools of episodes
        self._settings = settings
        self._server = GENERATORS[settings.backend].server(settings, ray.util.get_node_ip_address())

    async def start_worker(self, settings: WorkerSettings) -> None:
        accelerator, here = find_accelerator(settings.job.pool.accelerator), ray.get_runtime_context().get_node_id()
        accelerator.prepare_driver()
        (devices,) = (node["Resources"][accelerator.ray_resource] for node in ray.nodes() if node["NodeID"] == here)
        on_node = min(settings.job.rollout.replicas, int(devices) // self._settings.tensor)
        self._worker = await self._stack.enter_async_context(RolloutWorker.running(settings, on_node))

    async def wait_until_ready(self) -> None:
        url = await asyncio.to_thread(self._server.wait_until_ready)
        self._sessions = LocalSessions(GENERATORS[self._settings.backend].client(url, self._settings))

    async def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return await getattr(self._sessions.generator, method)(*args, **kwargs)

    async def progress(self) -> Progress:
        return await self._sessions.progress()

    @ray.method(num_returns=2)
    async def sample(self, request: GroupRequest, session: int, replicas: int) -> tuple[Report, pa.Table]:
        """As results of the driver's call, and unlike what an actor puts there itself, both outlive this actor."""
        return await self._worker.sample(self._sessions, request, session, replicas)

    async def stop(self) -> None:
        self._server.stop()
        await self._stack.aclose()


class HostedReplica:
    """Implements RemoteGenerator and RemoteWorker, by calls to a `ReplicaHost`."""

    def __init__(self, host: Actor[ReplicaHost], seconds: int) -> None:
        self._host = host
        self._seconds = seconds

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        """The methods of `Generator`."""
        if not hasattr(Generator, method):
            raise AttributeError(method)
        return partial(self._forward, method)

    async def progress(self) -> Progress:
        return await _result_of(self._host.call(ReplicaHost.progress), None)

    async def sample(self, request: GroupRequest, session: int, replicas: int) -> tuple[Report, Stored[pa.Table]]:
        report, table = self._host.handle.sample.remote(request, session, replicas)
        return await _result_of(report, None), stored(table)

    async def _forward(self, method: str, *args: Any, **kwargs: Any) -> Any:
        # A response can take long, so it has no timeout. Pings watch the replica.
        seconds = None if method == "complete" else self._seconds + _GRACE_SECONDS
        return await _result_of(self._host.call(ReplicaHost.call, method, *args, **kwargs), seconds)


async def _result_of(call: Any, seconds: int | None) -> Any:
    try:
        return (await results_of([call], "A call to its actor", seconds))[0]
    except asyncio.CancelledError:
        ray.cancel(call, recursive=False)
        raise


@asynccontextmanager
async def running_generator(
    settings: GeneratorSettings, where: dict[str, Any] | Sequence[Place], worker: WorkerSettings | None = None
) -> AsyncIterator[RemoteGenerator]:
    """`where` is an actor's options, or the places of the ranks whose devices it shares."""
    if isinstance(where, dict):
        options, borrowed = where, []
    else:
        options = {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(where[0].node, soft=False)}
        borrowed = [device for place in where for device in place.devices]
    host, seconds = Actor(ReplicaHost, {**options, "max_concurrency": _CALLS_AT_ONCE}), settings.timeout_seconds
    try:
        await results_of([host.call(ReplicaHost.start, settings, borrowed)], "The wait for devices", seconds)
        starts = [host.call(ReplicaHost.wait_until_ready)]
        if worker:
            starts.append(host.call(ReplicaHost.start_worker, worker))
        await results_of(starts, "Its start", seconds + _GRACE_SECONDS)
        yield cast(RemoteGenerator, HostedReplica(host, seconds))
    finally:
        # If this fails, the server still ends with its actor, unless it is frozen.
        with suppress(EngineError):
            await results_of([host.call(ReplicaHost.stop)], "Its stop", _STOP_SECONDS)
        ray.kill(host.handle)
