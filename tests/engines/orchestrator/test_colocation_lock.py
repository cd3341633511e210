import asyncio

from reprise.engines.orchestrator.weight_sync import ColocationLock


class NotingRanks:
    def __init__(self, notes):
        self.notes = notes

    async def call(self, method, *arguments):
        self.notes.append(method.__name__)


def test_a_colocated_generator_starts_only_while_the_trainer_holds_no_memory():
    notes = []

    async def main():
        lock = ColocationLock(NotingRanks(notes), colocated=True)

        async def generator():
            async with lock.generator_starting():
                notes.append("starts")
                await asyncio.sleep(0.02)
                notes.append("has started")

        async def trainer():
            async with lock.taken():
                await lock.restore_trainer()
                late = asyncio.create_task(generator())
                await asyncio.sleep(0.02)
                await lock.release_trainer(keep_weights=False)
            await late

        await asyncio.gather(generator(), generator(), trainer(), lock.open())

    asyncio.run(main())
    first = ["release_memory", "starts", "starts", "has started", "has started"]
    assert notes == [*first, "restore_memory", "release_memory", "starts", "has started"]
