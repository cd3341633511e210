"""Which replica gets a group. These replicas only note what they are asked."""

import asyncio

from reprise.artifacts.errors import EngineError
from reprise.engines.inference.base import Progress
from reprise.engines.inference.router import Replica, Router
from reprise.engines.models.flops import Work


class Noting:
    def __init__(self):
        self.asked, self.may_reply = 0, asyncio.Event()

    async def work(self):
        self.asked += 1
        await self.may_reply.wait()
        return self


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
            router.note_progress(sessions[0].replica, Progress([sessions[0].number], 1, Work(), is_generating=True))
        await waiting
        assert (small.responses, large.responses) == (16, 16)

    asyncio.run(main())


def test_a_group_stays_on_one_replica_and_starts_again_whole_if_that_is_lost():
    async def main():
        router = Router(concurrency=2)
        first, second = add_replica(router, 1), add_replica(router, 1)
        session = await router.open_session(3)
        result = asyncio.create_task(session.finish_with(Noting.work))
        await asyncio.sleep(0.01)
        one_is_done = Progress([session.number], 1, Work(), is_generating=True)
        router.note_progress(first, one_is_done)
        assert (first.engine.asked, second.engine.asked, first.responses) == (1, 0, 2)
        for replica in (second, first):
            replica.fail(EngineError("gone"))
        await asyncio.sleep(0.01)
        third = add_replica(router, 1)
        await asyncio.sleep(0.01)
        router.note_progress(first, one_is_done)
        assert (third.responses, third.sessions) == (3, 1)
        third.engine.may_reply.set()
        assert await result is third.engine
        router.note_progress(third, one_is_done)  # news can arrive after the group
        assert (third.responses, third.sessions, router.sessions) == (0, 0, {})

    asyncio.run(main())
