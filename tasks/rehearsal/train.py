"""A rehearsal's train stage: its first job is killed, and it then resumes as a retry would."""

from typing import Any

from reprise.artifacts.errors import EngineError
from reprise.artifacts.formats.jobs import TrainJob
from reprise.artifacts.formats.outputs import Trained
from reprise.engines.rehearsal.fault_injection import DRILL
from reprise.engines.rehearsal.results import Training
from reprise.tasks.train import Train


class RehearsalTrain(Train):
    module = "rehearsal"

    def reads(self) -> dict[str, Any]:
        return {**super().reads(), DRILL: True}

    def job(self) -> TrainJob:
        """A tiny model seldom improves, and nothing of its phase would then be exported."""
        return super().job().model_copy(update={"may_keep_the_start": False})

    def produce(self) -> Trained:
        if not Training(self.folder).was_killed:  # else this is a second try, after a service was down
            self._run_until_killed()
        trained, training = super().produce(), Training(self.folder)
        if not training.last_job.resume_from:
            raise EngineError("After the kill, training started afresh and not from its checkpoint.")
        if self.recipe.algorithm.is_supervised:
            if not training.largest_gradient:
                raise EngineError("No step had a gradient. Check that the responses have tokens to learn.")
            return trained
        # The job itself waits for more responses than a rehearsal has.
        errors, responses = training.errors, len(training.responses)
        if len(errors) > self.recipe.reward.max_failure_share * responses:
            raise EngineError(
                f"{len(errors)} of {responses} responses got no reward, which is more than `reward.max_failure_share` "
                f"allows. The last: {errors[-1]}"
            )
        if not training.largest_gradient:
            raise EngineError("No step had a gradient, though rewards differed. Check your advantage and your loss.")
        return trained

    def _run_until_killed(self) -> None:
        if not self.recipe.algorithm.is_supervised:
            self.log_info("where a group's rewards are all equal, every other response gains a made-up point")
        try:
            super().produce()
        except EngineError:
            if Training(self.folder).was_killed:
                return
            raise
        raise EngineError("The job ended before it could be killed, so no resume was tried.")
