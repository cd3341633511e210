"""The reward stage: tries the reward on made-up responses to real rows, which a tiny model would never write."""

from pathlib import Path
from typing import Any

from reprise.artifacts.errors import InputError
from reprise.artifacts.formats.rehearsals import RehearsalSet, RewardCheck
from reprise.artifacts.recipe.schema import Recipe
from reprise.engines.planning.job import in_phase
from reprise.engines.system.processes import last_line
from reprise.tasks.base.user_functions import UserFunctions
from reprise.tasks.rehearsal.base import SubprocessStage


class CheckReward(SubprocessStage[RewardCheck]):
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
        keys = ("rows", "answers", "rows_accepted", "rows_without_gold")
        counts = {key: sum(getattr(each, key) for each in trials) for key in keys}
        return RewardCheck(**counts, errors=tuple(error for each in trials for error in each.errors))

    def _try(self, phase: Recipe, folder: Path, sets: list[RehearsalSet]) -> RewardCheck:
        reward = UserFunctions(phase, ("reward",)).frozen(folder).reward
        words = [str(word) for each in sets for word in (each.name, each.trial)]
        if not self._succeeds("reward_check", reward.model_dump_json(), str(phase.pool.timeout_seconds), *words):
            raise InputError(last_line(self._log), self._log)
        return RewardCheck.model_validate_json(last_line(self._log))
