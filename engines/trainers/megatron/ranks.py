"""A rank of a trainer or of a reference worker, on Megatron-core."""

from datetime import timedelta

import torch
from megatron.core import parallel_state, tensor_parallel

from reprise.engines.accelerators import find_accelerator
from reprise.engines.models.layouts import expert_tensor_ranks
from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.megatron.checkpointing import MegatronCheckpointer
from reprise.engines.trainers.megatron.engine import MegatronEngine, load_frozen
from reprise.engines.trainers.ref_worker import RefWorkerRank
from reprise.engines.trainers.trainer import TrainerRank


# JOINED: Divides the default process group as a layout says.
def arrange_ranks(settings: TrainerSettings) -> torch.device:
    """Gives this rank's device."""
    layout = settings.train.parallel
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tensor,
        pipeline_model_parallel_size=layout.pipeline,
        context_parallel_size=layout.context,
        expert_model_parallel_size=layout.expert,
        expert_tensor_parallel_size=expert_tensor_ranks(layout),
        distributed_timeout_minutes=timedelta(seconds=settings.timeout_seconds) / timedelta(minutes=1),
        # Only its own format of optimizer state needs them, and it gives one of them no timeout.
        create_gloo_process_groups=False,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(settings.seed)
    return torch.device(find_accelerator(settings.accelerator).torch_device)


# JOINED: A rank of a trainer or of a scorer, on Megatron-core.
def trainer(settings: TrainerSettings) -> TrainerRank:
    engine = MegatronEngine(settings, arrange_ranks(settings))
    checkpointer = MegatronCheckpointer(engine.weights, engine.optimizer, settings.train.parallel, engine.device)
    return TrainerRank(settings, engine, checkpointer)


def scorer(settings: TrainerSettings) -> RefWorkerRank:
    device = arrange_ranks(settings)
    return RefWorkerRank(settings, device, *load_frozen(settings, device))
