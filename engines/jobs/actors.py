"""The Ray actors of a job: where they are placed, typed calls to them, and the ranks that they hold."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Concatenate, Generic, Literal, ParamSpec, TypeVar

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from reprise.artifacts.errors import EngineError, RepriseError
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.engines.accelerators import find_accelerator
from reprise.engines.accelerators.devices import DEVICE_TYPE_LABEL
from reprise.engines.jobs.object_store import stored
from reprise.engines.orchestrator.ranks import ShareT, Started
from reprise.engines.system.concurrency import together
from reprise.engines.system.transfer import Rendezvous
from reprise.engines.trainers.backends import prepare_backend, start_rank
from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.shares import DataRank

Role = Literal["trainer", "reference", "old policy"]
WorkerT = TypeVar("WorkerT")
P = ParamSpec("P")
T = TypeVar("T")

# A rank's death reaches its peers through their collective, which can be before Ray knows of it.
_SECONDS_TO_NOTICE_A_DEATH = 5


class Actor(Generic[WorkerT]):
    """An object in a Ray actor. Unlike with Ray's own handle, the type checker sees each call."""

    def __init__(
        self, kind: Callable[P, WorkerT], options: dict[str, Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        self.handle = ray.remote(kind).options(**options).remote(*args, **kwargs)

    def call(self, method: Callable[Concatenate[WorkerT, P], T], /, *args: P.args, **kwargs: P.kwargs) -> Awaitable[T]:
        """The call starts at once, whether or not its result is awaited."""
        return getattr(self.handle, method.__name__).remote(*args, **kwargs)


@dataclass(frozen=True)
class Place:
    """Where an actor is. Places sort by node and device."""

    node: str
    host: str
    devices: tuple[str, ...]

    def __lt__(self, other: "Place") -> bool:
        return self._order() < other._order()

    def _order(self) -> tuple[Any, ...]:
        return self.host, self.node, [_in_numeric_order(device) for device in self.devices]


def _in_numeric_order(device: str) -> tuple[int, str]:
    return len(device), device


def own_place(accelerator: str) -> Place:
    """The place of the calling actor, which must hold devices."""
    kind, context = find_accelerator(accelerator), ray.get_runtime_context()
    devices = ["0"]  # for a type whose devices have no ids
    if kind.visible_devices_variable:
        devices = sorted(map(str, context.get_accelerator_ids().get(kind.ray_resource, [])), key=_in_numeric_order)
        if not devices:
            raise EngineError(f"Ray gave no ids for the resource `{kind.ray_resource}`. Use one that Ray numbers.")
    return Place(context.get_node_id(), ray.util.get_node_ip_address(), tuple(devices))


def on_devices(pool: Pool, count: int) -> dict[str, Any]:
    """An actor's options, for that many free devices of any one node."""
    return _holding(pool, count) | {"label_selector": _selector(pool)}


def _holding(pool: Pool, count: int) -> dict[str, Any]:
    resources = {find_accelerator(pool.accelerator).ray_resource: count}
    # Ray wants its two built-in resources by name.
    return {"num_cpus": resources.pop("CPU", 0), "num_gpus": resources.pop("GPU", 0), "resources": resources}


def _selector(pool: Pool) -> dict[str, str]:
    return {DEVICE_TYPE_LABEL: pool.device_type} if pool.device_type else {}


@contextmanager
def reserved(pool: Pool, sizes: Sequence[int], groups: Sequence[int] = ()) -> Iterator[list[dict[str, Any]]]:
    """Reserves a placement group, and gives the options of one actor for each size.

    Placed one by one, small actors could leave no node for a large one.
    Each of `groups` is a number of one-device actors that must share a node. Their options come first.
    """
    resource, bundles = find_accelerator(pool.accelerator).ray_resource, [*groups, *sizes]
    selectors = [_selector(pool)] * len(bundles) if pool.device_type else None
    group = ray.util.placement_group([{resource: size} for size in bundles], bundle_label_selector=selectors)

    def in_bundle(bundle: int, size: int) -> dict[str, Any]:
        return _holding(pool, size) | {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, bundle)}

    try:
        if not group.wait(pool.timeout_seconds):
            raise EngineError(_no_room(pool, resource, bundles))
        yield [
            *(in_bundle(bundle, 1) for bundle, members in enumerate(groups) for _ in range(members)),
            *(in_bundle(bundle, size) for bundle, size in enumerate(sizes, start=len(groups))),
        ]
    finally:
        ray.util.remove_placement_group(group)


def _no_room(pool: Pool, resource: str, bundles: Sequence[int]) -> str:
    typed = f" of type {pool.device_type}" if pool.device_type else ""
    nodes = [node for node in ray.nodes() if node["Alive"] and _selector(pool).items() <= node["Labels"].items()]
    have = sorted((int(node["Resources"].get(resource, 0)) for node in nodes), reverse=True)
    return (
        f"The pool had no room within {pool.timeout_seconds} s for groups of {list(bundles)} {resource}{typed}, "
        f"each on one node. Its nodes{typed} have {have}, and {ray.available_resources().get(resource, 0):.0f} "
        "of the whole pool's are free."
    )


async def results_of(calls: Sequence[Awaitable[T]], what: str, seconds: float | None) -> list[T]:
    """Waits for calls to actors, and turns Ray's errors into ours."""
    try:
        return await asyncio.wait_for(together(calls), seconds)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, RepriseError):
            raise error.cause from error
        raise EngineError(f"{what} failed: {type(error.cause).__name__}: {error.cause}") from error
    except ray.exceptions.RayError as error:
        raise EngineError(f"{what} failed because its process died. {' '.join(str(error).split())}") from None
    except asyncio.TimeoutError:
        raise EngineError(
            f"{what} took more than {seconds} s. If it needs that, raise `pool.timeout_seconds`."
        ) from None


class _Rank:
    """Holds one device, and runs a `Trainer` or a `RefWorker` on it."""

    def __init__(self, role: Role, settings: TrainerSettings) -> None:
        self._role = role
        self._settings = settings
        self._accelerator = find_accelerator(settings.accelerator)
        self._timeout = timedelta(seconds=settings.timeout_seconds)

    def place(self) -> Place:
        return own_place(self._settings.accelerator)

    def host_rendezvous(self) -> Rendezvous:
        from reprise.engines.system.process_groups import host_store

        size, backend = self._settings.train.parallel.ranks, self._accelerator.collective_backend
        self._store, rendezvous = host_store(self.place().host, size, backend, self._timeout)
        return rendezvous

    def start(self, rendezvous: Rendezvous, rank: int) -> DataRank:
        self._accelerator.take_device(self.place().devices[0])
        prepare_backend(self._settings)

        from reprise.engines.system.process_groups import join_world

        join_world(None if rank else self._store, rendezvous, rank, self._timeout)
        self._worker = start_rank(self._settings, trains=self._role == "trainer")
        return self._worker.data_rank()

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        with self._accelerator.computing():
            return getattr(self._worker, method)(*args, **kwargs)

    @ray.method(num_returns=2)
    def call_with_share(self, method: str, *args: Any, **kwargs: Any) -> tuple[None, Any]:
        """The first result tells the caller of the end, without bringing it the second."""
        result = self.call(method, *args, **kwargs)
        return None, result if self._worker.data_rank().reports else None


class RayRanks(Generic[WorkerT]):
    """The `Ranks` of a trainer or a reference worker, as Ray actors."""

    def __init__(
        self, role: Role, settings: TrainerSettings, options: Sequence[dict[str, Any]], variables: dict[str, str]
    ) -> None:
        """`options` has an actor's options for each rank."""
        self.role = role
        self.size = len(options)
        self.hosts: list[str] = []
        self.places: list[Place] = []
        """By rank. Empty until they are arranged."""
        self.data_ranks: list[DataRank] = []
        self._seconds = settings.timeout_seconds
        environment = {"env_vars": variables}
        self._actors = [Actor(_Rank, {**own, "runtime_env": environment}, role, settings) for own in options]

    async def arrange(self) -> None:
        """Numbers the ranks by node and device. A node has whole tensor-parallel groups, so none is split."""
        places = await self._results([actor.call(_Rank.place) for actor in self._actors], "start")
        order = sorted(range(self.size), key=places.__getitem__)
        self._actors, self.places = [self._actors[each] for each in order], [places[each] for each in order]

    async def start(self) -> None:
        await self.arrange()
        (rendezvous,) = await self._results([self._actors[0].call(_Rank.host_rendezvous)], "start")
        self.hosts = [place.host for place in self.places]
        starts = [actor.call(_Rank.start, rendezvous, rank) for rank, actor in enumerate(self._actors)]
        self.data_ranks = await self._results(starts, "start")

    async def call(self, method: Callable[Concatenate[WorkerT, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return (await self._results(self._submit(method.__name__, args, kwargs), f"`{method.__name__}`"))[0]

    async def call_each(
        self,
        method: Callable[Concatenate[WorkerT, ShareT, P], T],
        shares: Sequence[ShareT],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[T]:
        ends, results = self._submit_shares(method.__name__, shares, args, kwargs)
        return (await self._results([*ends, *results], f"`{method.__name__}`"))[len(ends) :]

    def start_each(
        self,
        method: Callable[Concatenate[WorkerT, ShareT, P], T],
        shares: Sequence[ShareT],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Started[T]:
        ends, results = self._submit_shares(method.__name__, shares, args, kwargs)
        return Started(list(map(stored, results)), self._results(ends, f"`{method.__name__}`"))

    async def dead_ranks(self) -> list[int]:
        async def is_dead(actor: Actor[_Rank]) -> bool:
            try:
                await asyncio.wait_for(actor.call(_Rank.place), _SECONDS_TO_NOTICE_A_DEATH)
            except (ray.exceptions.RayError, asyncio.TimeoutError) as error:
                return isinstance(error, ray.exceptions.RayError)
            return False

        return [rank for rank, dead in enumerate(await asyncio.gather(*map(is_dead, self._actors))) if dead]

    def _submit(self, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Awaitable[Any]]:
        """To all ranks at once, so that all see calls in the same order. Each argument is serialised only once."""
        put, named = [ray.put(each) for each in args], {name: ray.put(each) for name, each in kwargs.items()}
        return [actor.call(_Rank.call, method, *put, **named) for actor in self._actors]

    def _submit_shares(
        self, method: str, shares: Sequence[Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Awaitable[Any]], list[Awaitable[Any]]]:
        """Gives each rank's end, and each copy's result."""
        put, ends, results = [ray.put(share) for share in shares], [], {}
        for actor, rank in zip(self._actors, self.data_ranks, strict=True):
            end, result = actor.handle.call_with_share.remote(method, put[rank.copy], *args, **kwargs)
            ends.append(end)
            if rank.reports:
                results[rank.copy] = result
        return ends, [results[copy] for copy in range(len(shares))]

    async def _results(self, calls: Sequence[Awaitable[T]], what: str) -> list[T]:
        return await results_of(calls, f"The {self.role}'s {what}", self._seconds)
