"""What a weight sync holds beside the model, on each side."""

from reprise.engines.planning.footprint import FLOAT
from reprise.engines.planning.job import Job
from reprise.engines.trainers.base import BUCKET_BYTES


def receiving(job: Job) -> int:
    return _bucket(job) if job.sync == "broadcast" else 0


def sending(job: Job) -> float:
    """On rank 0: the tensor that is put together from the ranks' pieces, and the rest of its bucket."""
    if not job.sync:
        return 0
    train, largest = job.recipe.train, job.width * largest_tensor(job)
    if job.is_megatron:
        pieces = largest * (1 - 1 / train.parallel.tensor)
    elif train.lora.rank:  # an adapter is merged in float32
        pieces = (
            2 * FLOAT * max(rows * columns for each in set(job.model.layers) for rows, columns in each.linears.values())
        )
    elif train.parallel.ranks == 1 and job.width == FLOAT and (job.on_host or not train.offload_weights):
        return 0  # the master weights themselves are sent
    else:
        pieces = largest / train.parallel.ranks * (job.width < FLOAT)
    return pieces + (_bucket(job) if job.sync == "broadcast" else largest)


def largest_tensor(job: Job) -> int:
    """transformers stacks a layer's experts, with the gate and the other half in one tensor."""
    model = job.model.outline
    stacked = model.experts.count if model.experts and not job.is_megatron else 1
    return max(job.model.table, stacked * 2 * model.intermediate * model.hidden)


def _bucket(job: Job) -> int:
    """A tensor is never cut, so one can be larger than a bucket."""
    return min(job.width * job.model.parameters, max(BUCKET_BYTES, job.width * largest_tensor(job)))
