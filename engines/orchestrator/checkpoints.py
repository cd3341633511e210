"""Saves checkpoints in the background while training goes on, and resumes from one."""

import asyncio
import shutil
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any

from reprise.artifacts.errors import EngineError
from reprise.artifacts.files.disk import describe_room, free_bytes
from reprise.artifacts.files.documents import DamagedError
from reprise.artifacts.formats import success_rates
from reprise.artifacts.formats.checkpoints import (
    Checkpoint,
    Checkpoints,
    CheckpointState,
    DataPosition,
    History,
    Probe,
    keep_origin,
)
from reprise.artifacts.formats.success_rates import SuccessRates
from reprise.artifacts.recipe.schema import Precision
from reprise.artifacts.recipe.sections.train import Train
from reprise.engines.models.checksums import require_checksums
from reprise.engines.orchestrator.ranks import Ranks
from reprise.engines.trainers.backends import TRAINERS
from reprise.engines.trainers.base import Progress, Trainer

_RESCUE_SECONDS = 120
_FULL_BELOW_BYTES = 1 << 20


class CheckpointManager:
    """A save is begun into a draft folder, and becomes a checkpoint in `finish`. One save runs at a time."""

    def __init__(
        self,
        ranks: Ranks[Trainer],
        checkpoints: Checkpoints,
        model: Path,
        lineage: dict[str, Any],
        precision: Precision,
        train: Train,
    ) -> None:
        self._ranks = ranks
        self._checkpoints = checkpoints
        self._model = model
        self._lineage = lineage
        self._precision = precision
        self._keep = train.keep_checkpoints
        self._bytes = TRAINERS[train.backend].checkpoint_bytes(train, model, precision)
        self._running: tuple[Path, CheckpointState] | None = None
        self._is_last = False
        self._resumed_from = checkpoints

    async def resume(self, checkpoint: Checkpoint) -> Progress:
        if differences := checkpoint.state.differences(self._lineage):
            raise EngineError(f"The checkpoint {checkpoint.folder} cannot be resumed: {'; '.join(differences)}.")
        progress = await self._ranks.call(Trainer.load, checkpoint.folder)
        loaded = await self._ranks.call(Trainer.checksums)
        try:
            require_checksums(checkpoint.state.checksums, loaded, f"The checkpoint {checkpoint.folder}")
        except EngineError as error:
            checkpoint.mark_damaged()
            raise EngineError(f"{error} Retry the run, which will pass over it.") from None
        self._resumed_from = Checkpoints(checkpoint.folder.parents[1])
        return progress

    def resumed_history(self, checkpoint: Checkpoint) -> History:
        """Copies the resumed run's best checkpoint into this folder. If that is lost, its score is forgotten."""
        history = checkpoint.state.history
        scores = dict(history.scores)
        while (best := History(scores=scores).best_step) and not self.has(best):
            try:
                self._checkpoints.take_over(Checkpoint.open(Checkpoints(checkpoint.folder.parents[1]).folder(best)))
            except DamagedError:
                del scores[best]
        return history.model_copy(update={"scores": scores})

    def has(self, step: int) -> bool:
        return any(each.state.step == step for each in self._checkpoints.survey()[0])

    def has_begun(self, step: int) -> bool:
        return (self._running is not None and self._running[1].step == step) or self.has(step)

    @asynccontextmanager
    async def rescuing(self) -> AsyncIterator[None]:
        """If the block fails, a save that can still be finished is not lost with it."""
        try:
            yield
        except Exception:
            with suppress(Exception):
                await asyncio.wait_for(self.finish(wait=True), _RESCUE_SECONDS)
            raise

    async def begin(
        self,
        step: int,
        probe: Probe,
        position: DataPosition,
        history: History,
        is_last: bool = False,
        rates: SuccessRates | None = None,
    ) -> None:
        await self.finish(wait=True)
        self._is_last = is_last
        checksums = await self._ranks.call(Trainer.checksums)
        state = CheckpointState(
            step=step,
            position=position,
            lineage=self._lineage,
            precision=self._precision,
            probe=probe,
            checksums=checksums,
            history=history,
        )
        with self._explaining_failure(step):
            self._checkpoints.discard_drafts()
            if free_bytes(self._checkpoints.root) < self._bytes:
                raise EngineError("The disk has too little room")
            draft = self._checkpoints.begin()
            self._running = draft, state
            if rates:
                await asyncio.to_thread(rates.write, draft / success_rates.FILE)
            await self._ranks.call(Trainer.begin_save, draft)

    async def finish(self, wait: bool) -> None:
        """Makes the running save a checkpoint, if it has ended."""
        if self._running is None:
            return
        draft, state = self._running
        with self._explaining_failure(state.step):
            if await self._ranks.call(Trainer.finish_save, wait):
                keep_origin(self._model, draft)
                self._checkpoints.commit(draft, state, self._keep, self._is_last)
                self._running = None

    async def fall_back(self, good_step: int) -> Checkpoint | None:
        """After a collapse: gives the last good checkpoint, and marks the later ones, so that no retry takes them."""
        await self.finish(wait=True)
        own = self._checkpoints.survey()[0]
        for checkpoint in own:
            if checkpoint.state.step > good_step:
                checkpoint.mark_collapsed()
        good = [each for each in (*own, *self._resumed_from.survey()[0]) if each.state.step <= good_step]
        return max(good, key=lambda each: each.state.step, default=None)

    @contextmanager
    def _explaining_failure(self, step: int) -> Iterator[None]:
        try:
            yield
        except (EngineError, OSError) as error:
            cause = str(error).rstrip(".")
            if free_bytes(self._checkpoints.root) < _FULL_BELOW_BYTES:
                cause = "The disk is full"  # torch would speak only of an unexpected position
            if self._running:
                shutil.rmtree(self._running[0], ignore_errors=True)  # also makes room to report the error
                self._running = None
            whole, _ = self._checkpoints.survey()
            kept = f"The checkpoint of step {whole[-1].state.step} is kept. " if whole else ""
            raise EngineError(
                f"The checkpoint of step {step} could not be saved. {cause}. "
                f"{describe_room(self._checkpoints.root, self._bytes)} {kept}Fix that, and retry the run."
            ) from None
