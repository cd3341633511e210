"""A rank of a trainer or of a reference worker, on Megatron-core."""

from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.megatron.checkpointing import MegatronCheckpointer
from reprise.engines.trainers.megatron.engine import MegatronEngine, load_frozen
from reprise.engines.trainers.megatron.model import init_parallel
from reprise.engines.trainers.worker.ranks import RefWorkerRank, TrainerRank


def start_trainer(settings: TrainerSettings) -> TrainerRank:
    engine = MegatronEngine(settings, init_parallel(settings))
    checkpointer = MegatronCheckpointer(engine.weights, engine.optimizer, settings, engine.device)
    return TrainerRank(settings, engine, checkpointer)


def start_ref_worker(settings: TrainerSettings) -> RefWorkerRank:
    device = init_parallel(settings)
    return RefWorkerRank(settings, *load_frozen(settings, device))
