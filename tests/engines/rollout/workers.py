"""Replicas whose rollout workers run in the test's own process."""

from reprise.engines.inference.router import Replica, ReplicaLostError
from reprise.engines.inference.sessions import LocalSessions
from reprise.engines.rollout.worker import RolloutWorker


class LocalWorker(LocalSessions):
    def __init__(self, generator, sampler):
        super().__init__(generator)
        self._worker = RolloutWorker(sampler, [])

    async def sample(self, *arguments):
        report, table = await self._worker.sample(self, *arguments)
        return report, lambda: table


def add_replica(router, background, name, generator, sampler):
    async def follow():
        try:
            while True:
                router.note_progress(replica, await replica.call(LocalWorker.progress))
        except ReplicaLostError:
            router.open.remove(replica)

    router.open.append(replica := Replica(name, 1, LocalWorker(generator, sampler), router.note_change))
    router.note_change()
    background.start(follow())
    return replica
