"""A rank of a trainer or of a scorer, on FSDP."""

from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.fsdp.checkpointing import FsdpCheckpointer
from reprise.engines.trainers.fsdp.engine import FsdpEngine, load_frozen
from reprise.engines.trainers.fsdp.world import arrange_ranks
from reprise.engines.trainers.ref_worker import RefWorkerRank
from reprise.engines.trainers.trainer import TrainerRank


def trainer(settings: TrainerSettings) -> TrainerRank:
    engine = FsdpEngine(settings, arrange_ranks(settings))
    return TrainerRank(settings, engine, FsdpCheckpointer(engine.weights, engine.optimizer, settings, engine.device))


def scorer(settings: TrainerSettings) -> RefWorkerRank:
    world = arrange_ranks(settings)
    return RefWorkerRank(settings, world.device, *load_frozen(settings, world))
