"""The parity stage: a finished run's trainer scores the fixed batch, on the pool that it trained on."""

from pathlib import Path
from typing import Any

from reprise.artifacts.formats.jobs import FixedBatchJob
from reprise.artifacts.formats.outputs import StartingModel
from reprise.artifacts.formats.parity import ScoredBatch
from reprise.tasks.base.context import Context
from reprise.tasks.base.finished_run import FinishedRun
from reprise.tasks.base.job_stage import JobStage
from reprise.tasks.pool import Pool


class FixedBatch(JobStage[ScoredBatch]):
    name = "parity"
    module = "fixed_batch"
    output_type = ScoredBatch
    follows = ("pool",)

    def __init__(
        self, context: Context, pool: Pool, finished: FinishedRun, model: StartingModel, batch: Path, seed: int
    ) -> None:
        """The seed gives adapters their starting weights."""
        super().__init__(context, pool)
        self._finished = finished
        self._model = model
        self._batch = batch
        self._seed = seed

    def reads(self) -> dict[str, Any]:
        return {
            "trainer": self._finished.trained.fingerprint,
            "model": self._model.digest,
            "batch": self.context.workspace.digests.of(self._batch),
            "seed": self._seed,
            "image": self.pool.environment.digest,
            "code": self.context.code.name,
        }

    def job(self) -> FixedBatchJob:
        own = self._finished.job
        changes = {
            "output": self.folder,
            "model": self._model,
            "batch": self._batch,
            "seed": self._seed,
            "precision": self._finished.precision,
            # One update, so that all of the gradient is at the starting weights. One that is not finite is a finding.
            "train": own.train.model_copy(update={"updates_per_step": 1, "max_skipped_updates": 2}),
        }
        return FixedBatchJob.model_validate(dict(own) | changes)

    def metrics(self, output: ScoredBatch) -> dict[str, float]:
        return output.model_dump(exclude_none=True)
