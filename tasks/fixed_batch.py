"""The parity stage: a finished run's trainer scores the fixed batch, on the pool that it trained on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reprise.artifacts.formats.jobs import FixedBatchJob
from reprise.artifacts.formats.outputs import StartingModel
from reprise.artifacts.formats.parity import ScoredBatch
from reprise.tasks.base.context import Context
from reprise.tasks.base.finished_run import FinishedRun
from reprise.tasks.base.job_stage import JobStage


@dataclass(frozen=True, kw_only=True)
class FixedBatchContext(Context):
    finished: FinishedRun
    model: StartingModel
    batch: Path
    seed: int
    """It gives LoRA adapters their starting weights."""


class FixedBatch(JobStage[ScoredBatch]):
    name = "parity"
    module = "fixed_batch"
    output_type = ScoredBatch
    context: FixedBatchContext

    def reads(self) -> dict[str, Any]:
        return {
            "trainer": self.context.finished.trained.fingerprint,
            "model": self.context.model.digest,
            "batch": self.context.workspace.digests.of(self.context.batch),
            "seed": self.context.seed,
            "image": self.pool.environment.digest,
            "code": self.context.code.name,
        }

    def job(self) -> FixedBatchJob:
        own = self.context.finished.job
        changes = {
            "output": self.folder,
            "model": self.context.model,
            "batch": self.context.batch,
            "seed": self.context.seed,
            "precision": self.context.finished.precision,
            # One update, so that all of the gradient is at the starting weights. One that is not finite is a finding.
            "train": own.train.model_copy(update={"updates_per_step": 1, "max_skipped_updates": 2}),
        }
        return FixedBatchJob.model_validate(dict(own) | changes)

    def metrics(self, output: ScoredBatch) -> dict[str, float]:
        return output.model_dump(exclude_none=True)
