"""Which replica gets a group. These replicas only note what they are asked."""

import asyncio

from reprise.artifacts.errors import EngineError
from reprise.engines.inference.base import Completion
from reprise.engines.inference.router import Replica, Router


class Noting:
    def __init__(self):
        self.seeds, self.may_reply = [], asyncio.Event()

    async def complete(self, prompt, sampling, seed):
        self.seeds.append(seed)
        await self.may_reply.wait()
        return Completion([seed], [0.0], [0], False)


def add_replica(router, size):
    router.open.append(Replica("name", size, Noting(), router.note_change))
    router.note_change()
    return router.open[-1]


def test_groups_go_to_the_least_loaded_by_device_and_wait_when_all_are_full():
    async def main():
        router = Router(concurrency=16)
        small, large = add_replica(router, 1), add_replica(router, 2)
        sessions = [await router.open_session(4) for _ in range(6)]
        assert (small.responses, large.responses) == (8, 16)
        sessions += [await router.open_session(4) for _ in range(2)]
        waiting = asyncio.create_task(router.open_session(4))
        for _ in range(4):
            await asyncio.sleep(0.01)
            assert not waiting.done()
            sessions[0].finish_response()
        await waiting
        assert (small.responses, large.responses) == (16, 16)

    asyncio.run(main())


def test_a_group_stays_on_one_replica_and_moves_whole_if_that_is_lost():
    async def main():
        router = Router(concurrency=2)
        first, second = add_replica(router, 1), add_replica(router, 1)
        session = await router.open_session(3)
        responses = asyncio.gather(*(session.complete([1], None, seed) for seed in range(3)))
        await asyncio.sleep(0.01)
        assert (first.engine.seeds, second.engine.seeds) == ([0, 1, 2], [])
        for replica in (second, first):
            replica.fail(EngineError("gone"))
        await asyncio.sleep(0.01)
        third = add_replica(router, 1)
        third.engine.may_reply.set()
        assert [response.token_ids for response in await responses] == [[0], [1], [2]]
        assert (third.responses, router.tokens) == (3, 3)

    asyncio.run(main())
