"""The real sender, as the only rank of a trainer, with tensors that a test gives it."""

import asyncio

import torch.distributed as dist

from reprise.engines.models.weight_map import Weight
from reprise.engines.sync.plan import Lanes
from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.worker.engine import Assembly, Weights
from reprise.engines.trainers.worker.sender import WeightSender


class OneRank(Weights):
    take = _shards_for = None

    def __init__(self, tensors, folder):
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=0, world_size=1)
        self.tensors = dict(tensors)
        self.weights = [Weight(name, {name: tuple(tensor.shape)}) for name, tensor in tensors.items()]
        self._sender = WeightSender(self, TrainerSettings(None, "cpu", "float32", None, None, 1, 0, 240))
        self._sender.plan_sync(1)

    def _assembly(self, weight):
        return Assembly([], lambda: {weight.name: self.tensors[weight.name]})

    async def connect(self, generator, ranks):
        links = self._sender.open_sync_links({"server": Lanes(1, [ranks]).assign("server", ranks)}, ["127.0.0.1"])
        joining = asyncio.to_thread(self._sender.join_sync_links, ["server"])
        assert await asyncio.gather(joining, generator.join_sync(links["server"])) == [{}, None]

    async def send(self, generator, version):
        sending = asyncio.to_thread(self._sender.send_weights, ["server"], [])
        sent, _ = await asyncio.gather(sending, generator.receive(version, None))
        assert not sent.failures

    def close(self):
        dist.destroy_process_group()
