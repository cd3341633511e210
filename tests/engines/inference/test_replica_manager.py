"""The rules for replicas, on launches that a test makes fail. Real generators fail in tests/engines/jobs."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from reprise.artifacts.errors import EngineError
from reprise.artifacts.formats.events import EventLog
from reprise.artifacts.recipe.sections.rollout import Rollout
from reprise.engines.inference.replica_manager import Replacements, ReplicaHooks, ReplicaManager
from reprise.engines.inference.router import Replica
from reprise.engines.system.concurrency import Background


def with_replicas(folder, scenario, failing, limit):
    events = EventLog(folder / "events.jsonl")

    @asynccontextmanager
    async def launch(slot, name):
        if name in failing:
            raise EngineError("No devices.")
        yield SimpleNamespace(progress=asyncio.Event().wait)

    async def main():
        background = Background()
        replica_manager = ReplicaManager(launch, ReplicaHooks(), Rollout(), Replacements(60, limit), background, events)
        replica_manager.scale(1)

        async def steps():
            await replica_manager.wait_for_all()
            for step in scenario:
                step(replica_manager)
                await asyncio.sleep(0.02)

        await background.run(steps())
        return replica_manager

    return asyncio.run(main()), [event.message for event in events.read_new() if event.kind == "warning"]


def fail_last(replica_manager):
    replica_manager.router.open[-1].fail(EngineError("It died."))


def test_a_first_start_that_fails_is_not_tried_again(tmp_path):
    with pytest.raises(EngineError, match=r"^generator-1 failed: No devices\.$"):
        with_replicas(tmp_path, [], {"generator-1"}, limit=5)


def test_replacements_are_bounded_also_when_they_fail_to_start(tmp_path):
    with pytest.raises(EngineError, match=r"generator-3 failed: It died\. All 2 replacements are used"):
        with_replicas(tmp_path, [fail_last, fail_last], {"generator-2"}, limit=2)


def test_neither_adding_nor_removing_a_replica_can_end_a_run(tmp_path):
    def remove_and_fail(replica_manager):
        replica_manager.scale(1)
        fail_last(replica_manager)

    scenario = [*(lambda replica_manager, n=n: replica_manager.scale(n) for n in (2, 2, 1, 2)), remove_and_fail]
    replica_manager, warnings = with_replicas(tmp_path, scenario, {"generator-2"}, limit=0)
    assert [replica.name for replica in replica_manager.router.open] == ["generator-1"]
    assert warnings == ["generator-2 could not be added, and the run goes on without it: No devices."]


def test_a_silent_replica_fails_only_once_the_trainer_has_stopped_sending_to_it(tmp_path, monkeypatch):
    monkeypatch.setattr("reprise.engines.inference.replica_manager._SECONDS_BETWEEN_PINGS", 0)

    async def main():
        pinged, background = asyncio.Event(), Background()

        class Silent:
            async def ping(self):
                replica.is_receiving = not pinged.is_set()  # a sync begins while the first ping is on its way
                pinged.set()
                await asyncio.Future()

        manager = ReplicaManager(None, ReplicaHooks(), Rollout(), Replacements(0.01, 1), background, None)
        pinging = asyncio.create_task(manager._ping(replica := Replica("generator-1", 1, Silent())))
        await pinged.wait()
        await asyncio.sleep(0.05)
        assert not replica.is_lost
        replica.is_receiving = False
        await pinging
        assert "no sign of life" in str(replica.failure.result())

    asyncio.run(main())
