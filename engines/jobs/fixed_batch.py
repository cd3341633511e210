"""The fixed-batch job: a run's trainer, at its starting weights, scores a given batch and finds its gradient."""

from itertools import islice

import pyarrow as pa

from reprise.artifacts.files.documents import read_table, write_table
from reprise.artifacts.formats.jobs import Attempt, FixedBatchJob
from reprise.artifacts.formats.parity import BATCH, LOGPROBS, ScoredBatch
from reprise.engines.jobs.entry import run_job
from reprise.engines.jobs.roles import Roles
from reprise.engines.rl.methods import Method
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
            batch = _with_reference(batch, await roles.trainer.call(Trainer.score_batch, batch, True))
        logprobs = await roles.trainer.call(Trainer.score_batch, batch, False)
        metrics = await roles.trainer.call(Trainer.step, batch)
    write_table(batch, job.output / BATCH)
    write_table(pa.table({"logprob": pa.array(logprobs, pa.float32())}), job.output / LOGPROBS)
    return ScoredBatch(tokens=len(logprobs), grad_norm=metrics.get("grad_norm"))


def _with_reference(batch: pa.Table, logprobs: list[float]) -> pa.Table:
    unused, field = iter(logprobs), batch.field(_REFERENCE)
    rows = [list(islice(unused, len(own))) for own in batch["logprobs"]]
    return batch.set_column(batch.column_names.index(_REFERENCE), field, pa.array(rows, field.type))


if __name__ == "__main__":
    run_job(FixedBatchJob, _score)
