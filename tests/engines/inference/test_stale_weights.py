"""Real servers in bfloat16, which miss one update so small that their scores cannot show it."""

import asyncio
import shutil

import pytest
import torch

from reprise.artifacts.errors import EngineError
from reprise.artifacts.recipe.sections.train import Optimizer
from reprise.engines.inference.base import GeneratorSettings
from reprise.engines.inference.router import Replica
from reprise.engines.orchestrator.weight_sync import WeightSync
from reprise.engines.sync.plan import Lanes
from tests import tiny_models
from tests.engines.inference.serving import serving
from tests.engines.inference.test_vllm_models import CONFIGS
from tests.engines.trainers.batches import TEXT, make_batches
from tests.engines.trainers.ranks import Ranks

pytestmark = pytest.mark.slow


class Lagging:
    """Says that an update has ended, but loads a folder over it."""

    def __init__(self, generator):
        self.generator, self.old = generator, None

    def __getattr__(self, name):
        return getattr(self.generator, name)

    async def end_update(self):
        await self.generator.end_update()
        if self.old:
            await self.generator.begin_update()
            await self.generator.load(self.old, 0)
            await self.generator.end_update()


# On a CPU, vLLM hands its dense linear layers to oneDNN, and keeps no tensor of them.
@pytest.mark.parametrize(("backend", "ranks_of_server", "share"), [("sglang", 2, "100.0%"), ("vllm", 1, "69.2%")])
def test_weights_that_are_one_small_update_old_are_caught(tmp_path, backend, ranks_of_server, share):
    tiny_models.save_all(tmp_path, {"moe": CONFIGS["moe"]})
    folder, said = tmp_path / "moe", []
    batches = iter(make_batches(folder, 6))

    async def lag(generator, ranks, through):
        sync = WeightSync(ranks, Lanes(ranks.size, [ranks_of_server]), through, TEXT, "bfloat16", said.append)
        await sync.open(version=0)
        await sync.admit(replica := Replica("The server", ranks_of_server, Lagging(generator)))
        for version in (1, 2):
            ranks.train([next(batches)])
            await sync.update_weights(version, checks_all=True)
        assert not replica.is_lost, replica.failure.result()
        shutil.rmtree(old := tmp_path / "old", ignore_errors=True)
        ranks("export", old)
        replica.engine.old = old
        ranks.train([next(batches)])
        for checks_all in (False, True):
            with pytest.raises(EngineError, match="The server does not hold the trainer's weights: after a sync"):
                await sync.update_weights(3, checks_all)
        await sync.verify(probe := await sync.probe())
        print(said[-1], (torch.tensor(await generator.logprobs(TEXT)) - torch.tensor(probe.logprobs)).abs().mean())

    async def both_ways(generator, ranks):
        for through in (None, tmp_path / "sync"):
            await lag(generator, ranks, through)

    log = tmp_path / "server.log"
    settings = GeneratorSettings(
        folder, "cpu", "bfloat16", 200, 4096, 2, 240, log, ranks_of_server, 12, starts_empty=True, backend=backend
    )
    with serving(settings) as ready, Ranks(folder, "bfloat16", optimizer=Optimizer(learning_rate=1e-6)) as ranks:
        asyncio.run(both_ways(ready(), ranks))
    assert said == [f"checksums follow {share} of the weights in The server"] * 2
