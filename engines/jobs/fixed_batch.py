"""The fixed-batch job: a run's trainer, at its starting weights, scores a given batch and finds its gradient."""

from itertools import chain

import pyarrow as pa

from reprise.artifacts.files.documents import read_table, write_table
from reprise.artifacts.formats.jobs import Attempt, FixedBatchJob
from reprise.artifacts.formats.parity import BATCH, LOGPROBS, ScoredBatch
from reprise.artifacts.formats.rollouts import from_table
from reprise.engines.jobs.entry import run_job
from reprise.engines.jobs.object_store import store
from reprise.engines.jobs.roles import Roles
from reprise.engines.orchestrator.batches import score_all, train_step, with_reference_column
from reprise.engines.rl.methods import Method
from reprise.engines.rollout.groups import in_groups
from reprise.engines.trainers.backends import TRAINERS
from reprise.engines.trainers.base import Trainer

_REFERENCE = "reference_logprobs"


async def _score(job: FixedBatchJob, attempt: Attempt) -> ScoredBatch:
    assert job.precision
    batch = read_table(job.batch)
    attempt.events.progress(f"scoring the fixed batch with {TRAINERS[job.train.backend].title}, in {job.precision}")
    with Roles.placed(job, job.precision, attempt.folder) as roles:
        await roles.trainer.start()
        # Advantages can depend on the reference, so its figures go into the batch, for the other side too.
        if Method.of(job.algorithm, job.rollout).needs_reference and batch[_REFERENCE].null_count:
            found = await score_all(roles.trainer, Trainer.score_batch, in_groups(from_table(batch), store), True)
            batch = with_reference_column(batch, found)
        groups = in_groups(from_table(batch), store)
        logprobs = list(chain(*await score_all(roles.trainer, Trainer.score_batch, groups, False)))
        metrics = await train_step(roles.trainer, groups)
    write_table(batch, job.output / BATCH)
    write_table(pa.table({"logprob": pa.array(logprobs, pa.float32())}), job.output / LOGPROBS)
    return ScoredBatch(tokens=len(logprobs), grad_norm=metrics.get("grad_norm"))


if __name__ == "__main__":
    run_job(FixedBatchJob, _score)
