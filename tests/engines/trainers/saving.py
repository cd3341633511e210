"""Saves and resumes as the loop does."""

import asyncio

from reprise.artifacts.formats.checkpoints import Checkpoints, DataPosition, History, Probe, newest_checkpoint
from reprise.engines.orchestrator.checkpoints import CheckpointManager
from tests.engines.trainers.batches import TEXT

LINEAGE = {"model.digest": "a" * 64, "data.rows": 50}


class Saves:
    def __init__(self, ranks, model, stage_folder, precision="float32", keep=2, lineage=LINEAGE):
        self._ranks, self._stage_folder = ranks, stage_folder
        self.checkpoints = Checkpoints(stage_folder)
        train = ranks.settings.model_copy(update={"keep_checkpoints": keep})
        self.checkpoint_manager = CheckpointManager(ranks, self.checkpoints, model, lineage, precision, train)

    def begin(self, step):
        asyncio.run(
            self.checkpoint_manager.begin(
                step, Probe(token_ids=TEXT, logprobs=self._ranks("logprobs", TEXT)), DataPosition(), History()
            )
        )

    def finish(self):
        asyncio.run(self.checkpoint_manager.finish(wait=True))

    def save(self, step):
        self.begin(step)
        self.finish()
        return self.checkpoints.folder(step)

    def resume(self):
        """Gives the step, and the warnings."""
        checkpoint, warnings = newest_checkpoint([self._stage_folder], LINEAGE, last_step=99)
        asyncio.run(self.checkpoint_manager.resume(checkpoint))
        return checkpoint.state.step, warnings
