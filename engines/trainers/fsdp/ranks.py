"""A rank of a trainer or of a reference worker, on FSDP."""

from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.fsdp.checkpointing import FsdpCheckpointer
from reprise.engines.trainers.fsdp.engine import FsdpEngine, load_frozen
from reprise.engines.trainers.fsdp.world import init_parallel
from reprise.engines.trainers.worker.ranks import RefWorkerRank, TrainerRank


def start_trainer(settings: TrainerSettings) -> TrainerRank:
    engine = FsdpEngine(settings, init_parallel(settings))
    return TrainerRank(settings, engine, FsdpCheckpointer(engine.weights, engine.optimizer, settings, engine.device))


def start_ref_worker(settings: TrainerSettings) -> RefWorkerRank:
    world = init_parallel(settings)
    return RefWorkerRank(settings, *load_frozen(settings, world))
