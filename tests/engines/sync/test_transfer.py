"""Weight sync between real ranks. The receivers are reference workers, whose weights can be read back to the bit."""

import asyncio
import os
import signal
from contextlib import ExitStack

import pytest
import torch

from reprise.artifacts.errors import EngineError
from reprise.artifacts.recipe.sections.train import Optimizer
from reprise.engines.inference.router import Replica
from reprise.engines.orchestrator.ranks import RefReceiver
from reprise.engines.orchestrator.weight_sync import WeightSync
from reprise.engines.sync.files import BucketFiles, buckets_in
from reprise.engines.sync.plan import Bucket, Lanes
from tests.engines.trainers.batches import FSDP, TEXT, make_batches
from tests.engines.trainers.layouts import PAIRWISE, layouts, slow
from tests.engines.trainers.ranks import Ranks


class Worker(RefReceiver):
    def __init__(self, ranks):
        super().__init__(ranks)
        self.ranks, self.before_receiving = ranks, lambda folder: None

    async def receive(self, version, folder):
        self.before_receiving(folder)
        try:
            await super().receive(version, folder)
        except (EOFError, ConnectionError):
            raise EngineError("It died.") from None


class Cluster(ExitStack):
    def __init__(self, model, precision="float32", **options):
        super().__init__()
        self._model, self._precision, self._batches = model, precision, make_batches(model, 4)
        self.trainer = self.enter_context(Ranks(model, precision, **options))
        self.version = 0

    def run(self, main):
        async def ending_the_ranks():
            with self:  # or else a failure would wait for the threads that wait for them
                return await main(self)

        return asyncio.run(ending_the_ranks())

    async def open(self, lanes, folder=None):
        self.sync = WeightSync(self.trainer, lanes, folder, TEXT, self._precision, lambda _: None)
        self.trainer.train([self._batches.pop()])  # or else the receivers would start with the right weights
        await self.sync.open(version=0)

    def replica(self, name, size=1):
        """As an old policy, it has the trainer's back end."""
        layout = FSDP | {"data": size} if self.trainer.settings.backend == "fsdp" else {"tensor": size}
        ranks = self.enter_context(Ranks(self._model, self._precision, role="reference worker", **layout))
        return Replica(name, ranks.size, Worker(ranks))

    async def step(self):
        async with self.sync.using_trainer():
            self.trainer.train([self._batches.pop()])
            self.version += 1
            await self.sync.update_weights(self.version, checks_all=True)

    def assert_held_by(self, *replicas):
        self.trainer("restore_memory")
        weights = self.trainer("weights")
        for replica in replicas:
            assert not replica.is_lost, replica.failure.result()
            torch.testing.assert_close(replica.engine.ranks("weights"), weights, rtol=0, atol=0)


@pytest.mark.parametrize(("model", "options"), layouts(quick=[PAIRWISE[2], PAIRWISE[7]]), ids=str)
def test_replicas_of_two_sizes_get_the_weights_of_every_layout(tiny_models, model, options):
    async def main(cluster):
        replicas = [cluster.replica("one"), cluster.replica("two", 2)]
        await cluster.open(Lanes(cluster.trainer.size, [1, 2], 2))
        for replica in replicas:
            await cluster.sync.admit(replica)
        await cluster.step()
        cluster.assert_held_by(*replicas)

    Cluster(tiny_models / model, **options).run(main)


def test_colocated_replicas_read_the_trainers_memory(tiny_models):
    async def main(cluster):
        replicas, lanes = [cluster.replica(name) for name in "ab"], Lanes(2, [1], 2, colocated=True)
        lanes.ranks_under |= {"a": [0], "b": [1]}
        await cluster.open(lanes)
        for replica in replicas:
            await cluster.sync.admit(replica)
        await cluster.step()
        cluster.assert_held_by(*replicas)

    Cluster(tiny_models / "qwen3", tensor=2).run(main)


@pytest.mark.parametrize("fault", [signal.SIGKILL, slow(signal.SIGSTOP)], ids=["killed", "frozen"])
def test_a_replica_that_loses_one_rank_in_a_sync_fails_alone(tiny_models, fault):
    async def main(cluster):
        sound, faulty = cluster.replica("sound", 2), cluster.replica("faulty", 2)
        await cluster.open(Lanes(2, [2], 2))
        for replica in (faulty, sound):
            await cluster.sync.admit(replica)
        processes = faulty.engine.ranks.processes
        faulty.engine.before_receiving = lambda _: os.kill(processes[1].pid, fault)
        # As the replica manager does.
        faulty.failure.add_done_callback(lambda _: [process.kill() for process in processes])
        for _ in range(2):
            await cluster.step()
            cluster.assert_held_by(sound)
        assert faulty.is_lost

    Cluster(tiny_models / "qwen3", tensor=2, sync_seconds=20).run(main)


def test_through_disk_only_changes_are_written_and_a_late_replica_gets_everything(tiny_models, tmp_path):
    sizes = []

    async def main(cluster):
        early, late = cluster.replica("early", 2), cluster.replica("late")
        for replica in (early, late):
            replica.engine.before_receiving = lambda at: sizes.append(sum(map(os.path.getsize, at.glob("bucket-*"))))
        await cluster.open(Lanes(2, [2]), tmp_path / "sync")
        for replica in (early, late):
            await cluster.sync.admit(replica)
            await cluster.step()
        cluster.assert_held_by(early, late)
        return sum(each.nbytes for each in cluster.trainer("weights").values())

    model = Cluster(tiny_models / "qwen3", "bfloat16", optimizer=Optimizer(learning_rate=1e-6), data=2, **FSDP).run(
        main
    )
    whole, changes, whole_again, more_changes, _ = sizes
    assert model < whole == whole_again < 1.01 * model
    assert max(changes, more_changes) < 0.1 * model


def test_a_node_that_does_not_see_the_folder_says_so(tmp_path):
    with pytest.raises(EngineError, match="all nodes must see the workspace"):
        buckets_in(tmp_path / "sync")


@pytest.mark.parametrize("fault", ["missed a version", "cut short", "empty", "gone"])
def test_a_file_that_does_not_give_the_trainers_weights_is_refused(tmp_path, fault):
    writer, reader, bucket = BucketFiles(), BucketFiles(), Bucket({"weight": (1000,)}, "float32")
    first, second, third = torch.randn(3, 1000, generator=torch.Generator().manual_seed(0))
    writer.write(tmp_path, 0, first, whole=True, keeps=True)
    assert torch.equal(reader.read(tmp_path, 0, bucket, "cpu"), first)
    writer.write(tmp_path, 0, second, whole=False, keeps=True)
    (file,) = tmp_path.iterdir()
    if fault == "missed a version":
        writer.write(tmp_path, 0, third, whole=False, keeps=True)
    elif fault == "gone":
        file.unlink()
    else:
        os.truncate(file, 100 * (fault == "cut short"))
    with pytest.raises(EngineError, match=f"The weights in {file}"):
        reader.read(tmp_path, 0, bucket, "cpu")
