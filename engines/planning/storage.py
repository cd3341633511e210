"""What a run writes to the workspace's disk, apart from rollouts and logs."""

import math

from reprise.artifacts.checkpoints import BYTES_PER_PARAMETER
from reprise.artifacts.health import WINDOW_STEPS
from reprise.engines.planning.fsdp import trained_parameters
from reprise.engines.planning.job import Job
from reprise.engines.rl.stopping import VALIDATIONS_IN_A_RUN


def one_checkpoint(job: Job) -> int:
    """FSDP stores no working copy, and nothing that is frozen."""
    return trained_parameters(job) * BYTES_PER_PARAMETER[job.precision if job.is_megatron else "float32"]


def checkpoints_at_once(job: Job) -> int:
    """The oldest goes only when a new one is whole. The best stays too, and any step that is scored may be it.

    So do the last good one and the next to be judged, which are among the newest two unless saves are frequent.
    """
    train, validation = job.recipe.train, job.recipe.validation
    kept, saves = train.keep_checkpoints, math.ceil(job.steps / train.save_every)
    kept = kept + 2 if train.save_every < WINDOW_STEPS else max(kept, 2)
    if validation.sets:
        scores = math.ceil(job.steps / validation.every) if validation.every else VALIDATIONS_IN_A_RUN
        kept, saves = kept + 1, min(job.steps, saves + scores - 1)  # both count the last step
    return min(kept + 1, saves)


def disk_bytes(job: Job) -> dict[str, int]:
    weights = job.width * job.model.parameters
    return {
        "checkpoints": checkpoints_at_once(job) * one_checkpoint(job),
        "export": weights,
        "sync": weights * (job.sync == "disk"),
    }
