"""Which replica gets a group. These replicas only note what they are asked."""

import asyncio

from reprise.artifacts.errors import EngineError
from reprise.engines.inference.base import Completion
from reprise.engines.inference.router import Replica, Router


class Noting:
    def __init__(self):
        self.seeds, self.may_answer = [], asyncio.Event()

    async def complete(self, prompt, sampling, seed):
        self.seeds.append(seed)
        await self.may_answer.wait()
        return Completion([seed], [0.0], [0], False)


def add_replica(router, size):
    router.open.append(Replica("name", size, Noting(), router.note_change))
    router.note_change()
    return router.open[-1]


def test_groups_go_to_the_least_loaded_by_device_and_wait_when_all_are_full():
    async def main():
        router = Router(concurrency=16)
        small, large = add_replica(router, 1), add_replica(router, 2)
        seats = [await router.seat(4) for _ in range(6)]
        assert (small.answers, large.answers) == (8, 16)
        seats += [await router.seat(4) for _ in range(2)]
        waiting = asyncio.create_task(router.seat(4))
        for _ in range(4):
            await asyncio.sleep(0.01)
            assert not waiting.done()
            seats[0].finish_response()
        await waiting
        assert (small.answers, large.answers) == (16, 16)

    asyncio.run(main())


def test_a_group_stays_on_one_replica_and_moves_whole_if_that_is_lost():
    async def main():
        router = Router(concurrency=2)
        first, second = add_replica(router, 1), add_replica(router, 1)
        seat = await router.seat(3)
        answers = asyncio.gather(*(seat.complete([1], None, seed) for seed in range(3)))
        await asyncio.sleep(0.01)
        assert (first.engine.seeds, second.engine.seeds) == ([0, 1, 2], [])
        for replica in (second, first):
            replica.fail(EngineError("gone"))
        await asyncio.sleep(0.01)
        third = add_replica(router, 1)
        third.engine.may_answer.set()
        assert [answer.token_ids for answer in await answers] == [[0], [1], [2]]
        assert (third.answers, router.tokens) == (3, 3)

    asyncio.run(main())
