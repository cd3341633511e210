"""The stages of a rehearsal: those that it adds, and its stricter forms of train, convert and promote."""

import math
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from reprise.artifacts.errors import EngineError, InputError
from reprise.artifacts.files.locks import locked
from reprise.artifacts.files.model_files import SINGLE_FILE
from reprise.artifacts.files.tensor_files import stored_tensors
from reprise.artifacts.formats.jobs import TrainJob
from reprise.artifacts.formats.outputs import Environment, Exported, Scores, Trained
from reprise.artifacts.formats.rehearsals import Judged, RehearsalSet, RewardCheck, TinyModelsMade
from reprise.artifacts.recipe.schema import Recipe
from reprise.engines.evaluation.gate import Bounds, against
from reprise.engines.planning.job import in_phase
from reprise.engines.rehearsal.fault_injection import DRILL
from reprise.engines.rehearsal.results import CHANGED, Training, changed_tensors
from reprise.engines.rehearsal.tiny_model import LOCK
from reprise.engines.system.processes import last_error, last_line, run_to_end
from reprise.tasks.base.context import Context, OutputT, Result
from reprise.tasks.base.stage import Stage
from reprise.tasks.base.user_functions import UserFunctions
from reprise.tasks.convert import Convert
from reprise.tasks.train import Train


class _BeforeThePool(Stage[OutputT]):
    """Its work needs the engines' Python, and no device."""

    reusable = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        assert context.run.record.rehearsal
        self._rehearsal = context.run.record.rehearsal
        self._python = context.result("image", Environment).output.python

    @property
    def _log(self) -> Path:
        return self.logs / f"{self.name}.log"

    def _succeeds(self, module: str, *arguments: str) -> bool:
        pool, command = self.recipe.pool, [str(self._python), "-m", f"reprise.engines.rehearsal.{module}", *arguments]
        variables = {**os.environ, **pool.environment, "PYTHONPATH": str(self.context.code)}
        return not run_to_end(command, self._log, variables, pool.timeout_seconds)


class TryReward(_BeforeThePool[RewardCheck]):
    """Tries the reward on made-up responses to real rows, which a tiny model would never write."""

    name = "reward"
    output_type = RewardCheck

    def reads(self) -> dict[str, Any]:
        phases = self.recipe.each_phase().values()
        return {"rewards": [UserFunctions(each).reward_identity() for each in phases]}

    def produce(self) -> RewardCheck:
        trials = []
        for name, phase in self.recipe.each_phase().items():
            if sets := [each for each in self._rehearsal.sets if each.phase == name and each.trial]:
                with in_phase(name):
                    trials.append(self._try(phase, self.folder / "phases" / name, sets))
        counts = {key: sum(getattr(each, key) for each in trials) for key in ("rows", "answers", "rows_accepted")}
        return RewardCheck(**counts, errors=tuple(error for each in trials for error in each.errors))

    def _try(self, phase: Recipe, folder: Path, sets: list[RehearsalSet]) -> RewardCheck:
        reward = UserFunctions(phase, ("reward",)).frozen(folder).reward
        words = [str(word) for each in sets for word in (each.name, each.trial)]
        if not self._succeeds("reward_check", reward.model_dump_json(), str(phase.pool.timeout_seconds), *words):
            raise InputError(last_line(self._log), self._log)
        return RewardCheck.model_validate_json(last_line(self._log))


class MakeTinyModels(_BeforeThePool[TinyModelsMade]):
    """Makes a tiny random model of the same architecture. All rehearsals of a model share its weights."""

    name = "twin"
    output_type = TinyModelsMade

    def reads(self) -> dict[str, Any]:
        return {"twins": [model.folder.name for model in self._rehearsal.twins]}

    def produce(self) -> TinyModelsMade:
        models = self._rehearsal.twins
        with ExitStack() as locks:
            for model in models:
                locks.enter_context(locked(model.folder / LOCK))
            missing = [model.model_dump_json() for model in models if not (model.folder / SINGLE_FILE).exists()]
            if missing and not self._succeeds("tiny_weights", *missing):
                raise EngineError(
                    f"No tiny model could be made from the model's config: {last_error(self._log)}", self._log
                )
        sizes = [sum(math.prod(each.shape) for each in stored_tensors(model.folder).values()) for model in models]
        return TinyModelsMade(parameters=tuple(sizes), are_new=bool(missing))

    def did_no_work(self, output: TinyModelsMade) -> bool:
        return not output.are_new


class DrilledTrain(Train):
    """Its first job is killed, and it then does what a retry would."""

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


class ComparedConvert(Convert):
    """Also checks that training has changed the weights."""

    def metrics(self, output: Exported) -> dict[str, float]:
        if not (changed := changed_tensors(self._model.folder, self.folder / output.folder)):
            raise EngineError("The export has the weights that training started from: none has changed.")
        return {**super().metrics(output), CHANGED: changed}


class Judge(Stage[Judged]):
    """The promote stage's gate, without the registry."""

    name = "promote"
    output_type = Judged

    @property
    def _scored(self) -> Result[Scores]:
        return self.context.result("evaluate", Scores)

    def reads(self) -> dict[str, Any]:
        return {**Bounds.of(self.recipe)._asdict(), "scores": self._scored.digest}

    def produce(self) -> Judged:
        scores, folder = self._scored.output.sets, self._scored.folder
        starting = {each.conditions: folder / each.baseline_responses for each in scores}
        findings = against("the starting model", starting, scores, folder, Bounds.of(self.recipe))
        return Judged(reasons=tuple(each.text for each in findings))

    def report(self, output: Judged) -> None:
        self.log_info("the promotion gate ran. A rehearsal registers no model")
