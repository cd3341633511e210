"""What a run writes to the workspace's disk, apart from rollouts and logs."""

import math

from reprise.artifacts.checkpoints import BYTES_PER_PARAMETER
from reprise.engines.planning.fsdp import trained_parameters
from reprise.engines.planning.job import Job


def one_checkpoint(job: Job) -> int:
    """FSDP stores no working copy, and nothing that is frozen."""
    return trained_parameters(job) * BYTES_PER_PARAMETER[job.precision if job.is_megatron else "float32"]


def checkpoints_at_once(job: Job) -> int:
    """The oldest goes only when a new one is whole."""
    train = job.recipe.train
    return min(train.keep_checkpoints + 1, math.ceil(train.steps / train.save_every))


def disk_bytes(job: Job) -> dict[str, int]:
    weights = job.width * job.model.parameters
    return {
        "checkpoints": checkpoints_at_once(job) * one_checkpoint(job),
        "export": weights,
        "sync": weights * (job.recipe.rollout.sync == "disk"),
    }
