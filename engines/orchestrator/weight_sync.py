"""Weight sync: brings the replicas to the trainer's weights, and verifies that they hold them.

No tensor passes through the driver, which runs this: sync/__init__.py says how they travel. Responses that are under
way go on afterwards (partial rollout, in inference/client.py).
"""

import asyncio
import math
import shutil
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from pathlib import Path

from reprise.artifacts.errors import EngineError
from reprise.artifacts.formats.checkpoints import Probe
from reprise.artifacts.recipe.schema import Precision
from reprise.engines.inference.base import Generator, Receiver
from reprise.engines.inference.replica_manager import ReplicaHooks
from reprise.engines.inference.router import EngineT, Replica, ReplicaLostError
from reprise.engines.models.checksums import part_of
from reprise.engines.models.probes import require_agreement
from reprise.engines.orchestrator.ranks import Ranks
from reprise.engines.sync.plan import Bucket, Lanes, Link
from reprise.engines.system.concurrency import Changes, together
from reprise.engines.trainers.base import Sent, Trainer

_SYNCS_IN_A_ROUND = 10


class WeightSync(ReplicaHooks):
    """A replica that fails during a sync is marked as lost, and the others go on. New ones join in `admit`."""

    def __init__(
        self,
        ranks: Ranks[Trainer],
        lanes: Lanes,
        folder: Path | None,
        probe_ids: Sequence[int],
        precision: Precision,
        log_info: Callable[[str], None],
    ) -> None:
        """With a folder, the weights go through the disk."""
        self._ranks = ranks
        self._lanes = lanes
        self._colocated = lanes.colocated
        self._lock = ColocationLock(ranks, lanes.colocated)
        self._folder = folder
        self._probe_ids = list(probe_ids)
        self._precision = precision
        self._log_info = log_info
        self._members: list[Replica[Receiver]] = []
        self._newcomers: list[Replica[Receiver]] = []
        self._generators: list[Replica[Generator]] = []

    async def open(self, version: int) -> None:
        """Call this once the trainer is ready, with the version of its weights."""
        self._version = version
        self._check = WeightCheck(await self._ranks.call(Trainer.plan_sync, self._lanes.count), self._log_info)
        await self._lock.open()

    @asynccontextmanager
    async def using_trainer(self) -> AsyncIterator[None]:
        """Gives the trainer to the block alone, which must end with `update_weights` if training is to go on."""
        async with self._lock.taken():
            await self._drop([each for each in self._members if each.is_lost])
            await self._take_devices()
            yield

    async def update_weights(self, version: int, checks_all: bool = False) -> None:
        self._version = version
        checked = self._check.parts if checks_all else self._check.parts_at(version)
        await self._transfer(self._members, checked, whole=self._colocated)

    async def probe(self) -> Probe:
        """The trainer's log-probabilities of a fixed text."""
        return Probe(token_ids=self._probe_ids, logprobs=await self._ranks.call(Trainer.logprobs, self._probe_ids))

    async def verify(self, probe: Probe, replicas: Sequence[Replica[Receiver]] | None = None) -> None:
        """Raises EngineError unless each replica scores the probe as the trainer did."""

        async def compare(replica: Replica[Receiver]) -> None:
            with suppress(ReplicaLostError):
                logprobs = await replica.call(lambda engine: engine.logprobs(probe.token_ids))
                require_agreement(probe, logprobs, self._precision, replica.name)

        await together(map(compare, self._members if replicas is None else replicas))

    def starting(self) -> AbstractAsyncContextManager[None]:
        return self._lock.generator_starting()

    async def started(self, replica: Replica[Generator]) -> None:
        self._generators = [replica, *(each for each in self._generators if not each.is_lost)]
        self._newcomers.append(replica)
        await self._release([replica])

    async def admit(self, replica: Replica[Receiver]) -> None:
        """Sends a new replica the weights. The first to get the trainer does this for all that wait."""
        if replica not in [*self._newcomers, *self._members]:
            self._newcomers.append(replica)
        async with self._lock.taken():
            newcomers, self._newcomers = [each for each in self._newcomers if not each.is_lost], []
            if not newcomers:
                return
            await self._take_devices()
            if not self._folder:
                await self._connect(newcomers)
            self._members += newcomers
            probe = await self.probe()
            await self._transfer(self._members if self._colocated else newcomers, self._check.parts, whole=True)
            await self.verify(probe, newcomers)

    async def dismiss(self, replica: Replica[Generator]) -> None:
        async with self._lock.taken():
            self._generators = [each for each in self._generators if each is not replica]
            await self._drop([each for each in self._members if each is replica])  # it may have been lost meanwhile

    async def _drop(self, replicas: Sequence[Replica[Receiver]]) -> None:
        for replica in replicas:
            self._members.remove(replica)
            self._lanes.release(replica.name)
            await self._ranks.call(Trainer.close_sync_links, replica.name)

    async def _take_devices(self) -> None:
        await self._release(self._generators)
        await self._lock.restore_trainer()

    async def _release(self, generators: Sequence[Replica[Generator]]) -> None:
        if self._colocated:
            _note_paused(generators, True)
            await _on_each(generators, lambda generator: generator.release_memory())

    async def _connect(self, replicas: Sequence[Replica[Receiver]]) -> None:
        routes = {each.name: self._lanes.assign(each.name, each.size) for each in replicas}
        links = await self._ranks.call(Trainer.open_sync_links, routes, self._ranks.hosts)

        async def join_on_trainer() -> None:
            failures = await self._ranks.call(Trainer.join_sync_links, list(routes))
            _fail(replicas, failures, "It did not join the trainer's collective")

        async def join(replica: Replica[Receiver], own: list[Link]) -> None:
            await _on_each([replica], lambda engine: engine.join_sync(own))

        await together([join_on_trainer(), *(join(each, links[each.name]) for each in replicas)])

    async def _transfer(self, replicas: Sequence[Replica[Receiver]], checked: list[str], whole: bool) -> None:
        """Unless the files are to be `whole`, the replicas must have had the last sync."""
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
            folder = self._folder / f"version-{self._version}"
            sent = await self._ranks.call(Trainer.write_weights, folder, whole, checked)
        await self._lock.release_trainer(keep_weights=not self._folder)
        _note_paused(replicas, True)
        await _on_each(replicas, lambda engine: engine.begin_update())
        if self._folder:
            with _receiving(replicas):
                await _on_each(replicas, lambda engine: engine.receive(self._version, folder))
            await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)
        else:
            sent = await self._send([each for each in replicas if not each.is_lost], checked)
            await self._lock.release_trainer(keep_weights=False)
        await _on_each(replicas, lambda engine: engine.end_update())
        _note_paused(replicas, False)
        await together(self._require_held(replica, sent.checksums) for replica in replicas)

    async def _require_held(self, replica: Replica[Receiver], sent: dict[str, int]) -> None:
        with suppress(ReplicaLostError):
            held = dict(zip(sent, await replica.call(lambda engine: engine.part_checksums(list(sent))), strict=True))
            self._check.require(replica.name, type(replica.engine), replica.size, sent, held)

    async def _send(self, replicas: list[Replica[Receiver]], checked: list[str]) -> Sent:
        async def send() -> Sent:
            with _receiving(replicas):
                sent = await self._ranks.call(Trainer.send_weights, [each.name for each in replicas], checked)
            _fail(replicas, sent.failures, "It did not take the trainer's weights")
            return sent

        sent, _ = await together([send(), _on_each(replicas, lambda engine: engine.receive(self._version, None))])
        assert sent
        return sent


class ColocationLock:
    """Gives the trainer to one caller at a time, with the devices' memory if it shares that with the generators.

    While nobody holds the lock, a colocated trainer is offloaded.
    """

    def __init__(self, ranks: Ranks[Trainer], colocated: bool) -> None:
        self._ranks = ranks
        self._colocated = colocated
        self._opened = asyncio.Event()
        self._lock = asyncio.Lock()
        self._starting = 0
        self._changes = Changes()

    async def open(self) -> None:
        await self.release_trainer(keep_weights=False)
        self._opened.set()

    @asynccontextmanager
    async def taken(self) -> AsyncIterator[None]:
        await self._opened.wait()
        async with self._lock:
            await self._changes.until(lambda: not self._starting)
            yield

    @asynccontextmanager
    async def generator_starting(self) -> AsyncIterator[None]:
        """A colocated generator takes its memory as it starts. Several may at once, but not beside the trainer."""
        if self._colocated:
            await self._opened.wait()
            async with self._lock:
                self._starting += 1
        try:
            yield
        finally:
            self._starting -= self._colocated
            self._changes.notify()

    async def release_trainer(self, keep_weights: bool) -> None:
        if self._colocated:
            await self._ranks.call(Trainer.release_memory, keep_weights)

    async def restore_trainer(self) -> None:
        if self._colocated:
            await self._ranks.call(Trainer.restore_memory)


class WeightCheck:
    """Compares the weights in a replica's memory with the trainer's, to the bit, by checksums.

    Log-probabilities cannot do that: in bfloat16, rounding moves them further than a small update does.

    An engine may hold a part of the model once, on every rank, or in a form of its own that no checksum can follow.
    Its first sync shows which. That one replaces random weights, so the probe is enough to verify it.
    """

    def __init__(self, buckets: Sequence[Bucket], log_info: Callable[[str], None]) -> None:
        self._sizes = Counter[str]()
        for name, shape in (each for bucket in buckets for each in bucket.shapes.items()):
            self._sizes[part_of(name)] += math.prod(shape)
        self._log_info = log_info
        self._copies: dict[Hashable, dict[str, int]] = {}

    @property
    def parts(self) -> list[str]:
        return list(self._sizes)

    def parts_at(self, version: int) -> list[str]:
        """The parts to check at this sync: a different tenth each time, since checking all would slow each step."""
        size = math.ceil(len(self._sizes) / _SYNCS_IN_A_ROUND)
        start = version % math.ceil(len(self._sizes) / size) * size
        return self.parts[start : start + size]

    def require(self, name: str, engine: type, ranks: int, sent: Mapping[str, int], held: Mapping[str, int]) -> None:
        """The first call for an engine with that many ranks must have the checksums of all parts."""
        if (copies := self._copies.get((engine, ranks))) is None:
            # Zeros would fit any number of copies.
            copies = {part: n for part, value in sent.items() for n in (1, ranks) if value and held[part] == n * value}
            self._copies[engine, ranks] = copies
            share = sum(self._sizes[part] for part in copies) / self._sizes.total()
            self._log_info(f"checksums follow {share:.1%} of the weights in {name}")
        if wrong := [part for part, value in sent.items() if part in copies and held[part] != copies[part] * value]:
            raise EngineError(
                f"{name} does not hold the trainer's weights: after a sync, the checksum of {wrong[0]} differs"
                + (f", and {len(wrong) - 1} more." if len(wrong) > 1 else ".")
            )


async def _on_each(replicas: Sequence[Replica[EngineT]], request: Callable[[EngineT], Awaitable[None]]) -> None:
    async def call(replica: Replica[EngineT]) -> None:
        with suppress(ReplicaLostError):
            await replica.call(request)

    await together(map(call, replicas))


@contextmanager
def _receiving(replicas: Sequence[Replica[Receiver]]) -> Iterator[None]:
    for replica in replicas:
        replica.is_receiving = True
    try:
        yield
    finally:
        for replica in replicas:
            replica.is_receiving = False


def _fail(replicas: Sequence[Replica[Receiver]], reasons: Mapping[str, str], problem: str) -> None:
    for replica in replicas:
        if replica.name in reasons:
            replica.fail(EngineError(f"{problem}: {reasons[replica.name]}"))


def _note_paused(replicas: Sequence[Replica[Receiver]], paused: bool) -> None:
    for replica in replicas:
        replica.note_paused(paused)
