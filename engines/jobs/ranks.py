"""The ranks of a trainer or a scorer, as Ray actors."""

import asyncio
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, Literal

import ray

from reprise.engines.accelerators import find_accelerator
from reprise.engines.jobs.actors import Place, own_place, results_of
from reprise.engines.trainers.backends import prepare_backend, start_rank
from reprise.engines.trainers.base import Rendezvous, TrainerSettings

Role = Literal["trainer", "reference", "old policy"]
# A rank's death reaches its peers through their collective, which can be before Ray knows of it.
_SECONDS_TO_NOTICE_A_DEATH = 5


class _Rank:
    def __init__(self, role: Role, settings: TrainerSettings) -> None:
        self._role = role
        self._settings = settings
        self._accelerator = find_accelerator(settings.accelerator)
        self._timeout = timedelta(seconds=settings.timeout_seconds)

    def place(self) -> Place:
        return own_place(self._settings.accelerator)

    def host_rendezvous(self) -> Rendezvous:
        from reprise.engines.trainers.rendezvous import host_store

        size, backend = self._settings.train.parallel.ranks, self._accelerator.collective_backend
        self._store, rendezvous = host_store(self.place().host, size, backend, self._timeout)
        return rendezvous

    def start(self, rendezvous: Rendezvous, rank: int) -> None:
        self._accelerator.take_device(self.place().devices[0])
        prepare_backend(self._settings)

        import torch.distributed as dist

        from reprise.engines.trainers.rendezvous import reach_store

        store = reach_store(rendezvous, self._timeout) if rank else self._store
        dist.init_process_group(
            rendezvous.backend, store=store, rank=rank, world_size=rendezvous.size, timeout=self._timeout
        )
        self._engine = start_rank(self._settings, trains=self._role == "trainer")

    def call(self, method: str, *arguments: Any) -> Any:
        with self._accelerator.computing():
            return getattr(self._engine, method)(*arguments)


class RayRanks:
    def __init__(
        self, role: Role, settings: TrainerSettings, options: Sequence[dict[str, Any]], variables: dict[str, str]
    ) -> None:
        """With an actor's options for each rank."""
        self.role = role
        self.size = len(options)
        self.host = ""
        self.places: list[Place] = []
        """By rank, once they have started."""
        self._seconds = settings.timeout_seconds
        environment = {"env_vars": variables}
        self._actors = [
            ray.remote(_Rank).options(**own, runtime_env=environment).remote(role, settings) for own in options
        ]

    async def arrange(self) -> None:
        """Numbers the ranks by node and device. A node has whole tensor-parallel groups, so none is split."""
        places = await self._results([actor.place.remote() for actor in self._actors], "start")
        order = sorted(range(self.size), key=places.__getitem__)
        self._actors, self.places = [self._actors[each] for each in order], [places[each] for each in order]

    async def start(self) -> None:
        await self.arrange()
        (rendezvous,) = await self._results([self._actors[0].host_rendezvous.remote()], "start")
        self.host = rendezvous.host
        await self._results([actor.start.remote(rendezvous, rank) for rank, actor in enumerate(self._actors)], "start")

    async def call(self, method: str, *arguments: Any) -> Any:
        return (await self._results(self._submit(method, arguments), f"`{method}`"))[0]

    def promise(self, method: str, *arguments: Any) -> Callable[[], Any]:
        return partial(_first_result, self._submit(method, arguments))

    async def dead_ranks(self) -> list[int]:
        async def is_dead(actor: Any) -> bool:
            try:
                await asyncio.wait_for(actor.place.remote(), _SECONDS_TO_NOTICE_A_DEATH)
            except (ray.exceptions.RayError, asyncio.TimeoutError) as error:
                return isinstance(error, ray.exceptions.RayError)
            return False

        return [rank for rank, dead in enumerate(await asyncio.gather(*map(is_dead, self._actors))) if dead]

    def _submit(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        """All ranks at once, so that all see calls in the same order."""
        stored = [ray.put(argument) for argument in arguments]
        return [actor.call.remote(method, *stored) for actor in self._actors]

    async def _results(self, calls: Sequence[Any], what: str) -> list[Any]:
        return await results_of(calls, f"The {self.role}'s {what}", self._seconds)


def _first_result(calls: list[Any]) -> Any:
    return ray.get(calls)[0]
