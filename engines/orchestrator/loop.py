"""What the RL loop and the SFT loop share: their parts, and how they save and stop."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NoReturn

from reprise.artifacts.formats.checkpoints import DataPosition, Probe
from reprise.artifacts.formats.events import Event
from reprise.artifacts.formats.jobs import Attempt, TrainJob
from reprise.artifacts.formats.success_rates import SuccessRates
from reprise.engines.orchestrator.alerts import AlertMonitor
from reprise.engines.orchestrator.checkpoints import CheckpointManager
from reprise.engines.orchestrator.ranks import Ranks
from reprise.engines.orchestrator.stopping import Stopping
from reprise.engines.rollout.producer import StoppedError
from reprise.engines.system.concurrency import Background
from reprise.engines.trainers.base import Trainer


@dataclass
class Loop(ABC):
    job: TrainJob
    attempt: Attempt
    trainer: Ranks[Trainer]
    checkpoints: CheckpointManager
    stopping: Stopping
    """Counts the steps, and says when to validate, to save and to end."""
    background: Background

    def __post_init__(self) -> None:
        self.events = self.attempt.events
        self.alerts = AlertMonitor(self.job.alarms, self.events, self.background, self.stopping.history.health)

    @abstractmethod
    async def run(self) -> None:
        """Trains until the run is over. The last step is then saved."""

    @abstractmethod
    async def _save(self) -> None:
        """Begins to save the step that has just ended."""

    async def _begin_checkpoint(
        self, probe: Probe, position: DataPosition, rates: SuccessRates | None = None, **more_history: Any
    ) -> None:
        history = self.stopping.history.model_copy(update={"health": self.alerts.health, **more_history})
        await self.checkpoints.begin(self.stopping.step, probe, position, history, self.stopping.is_over, rates)

    async def _save_and_wait(self) -> None:
        """Returns when the last whole step is in this stage's folder, even if it was resumed from another."""
        if self.stopping.step and not self.checkpoints.has_begun(self.stopping.step):
            await self._save()
        await self.checkpoints.finish(wait=True)

    async def _save_and_stop(self) -> NoReturn:
        """For a run that is cancelled."""
        await self._save_and_wait()
        self.events.append(Event(kind="stopped", step=self.stopping.step))
        raise StoppedError
