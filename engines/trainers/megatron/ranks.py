"""A rank of a trainer or of a scorer, on Megatron-core."""

from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.megatron.checkpointing import MegatronCheckpointer
from reprise.engines.trainers.megatron.engine import MegatronEngine
from reprise.engines.trainers.megatron.passes import load_frozen
from reprise.engines.trainers.megatron.world import arrange_ranks
from reprise.engines.trainers.scorer import ScorerRank
from reprise.engines.trainers.trainer import TrainerRank


def trainer(settings: TrainerSettings) -> TrainerRank:
    engine = MegatronEngine(settings, arrange_ranks(settings))
    checkpointer = MegatronCheckpointer(engine.weights, engine.optimizer, settings.train.parallel, engine.device)
    return TrainerRank(settings, engine, checkpointer)


def scorer(settings: TrainerSettings) -> ScorerRank:
    device = arrange_ranks(settings)
    return ScorerRank(settings, device, *load_frozen(settings, device))
