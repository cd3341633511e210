"""The promote stage: registers the export in MLflow, and makes it the champion if it has earned that."""

import re
from pathlib import PurePath
from typing import Any

from mlflow.exceptions import MlflowException

from reprise.artifacts.errors import EngineError
from reprise.artifacts.outputs import Exported, Scores, Verdict
from reprise.artifacts.registry import Registry
from reprise.engines.evaluation.gate import against_baseline, against_champion
from reprise.engines.rewards import BUILT_IN
from reprise.tasks.stage import Context, Result, Stage


class Promote(Stage[Verdict]):
    name = "promote"
    output_type = Verdict
    reusable = False  # the champion may have changed

    def __init__(self, context: Context, exported: Result[Exported], scored: Result[Scores]) -> None:
        super().__init__(context)
        self._exported = exported
        self._scored = scored
        starting_name = re.sub(r"[^\w.-]+", "-", PurePath(self.recipe.model.path).name)
        self._model_name = self.recipe.promote.name or f"{starting_name}-rl"

    def reads(self) -> dict[str, Any]:
        return {
            "name": self._model_name,
            "min_gain": self.recipe.promote.min_gain,
            "export": self._exported.digest,
            "scores": self._scored.digest,
        }

    def produce(self) -> Verdict:
        try:
            return self._register_and_judge(Registry(self.context.tracker.client, self._model_name))
        except MlflowException as error:
            raise EngineError(f"MLflow did not register the model: {error}") from error

    def _register_and_judge(self, registry: Registry) -> Verdict:
        scores, folder, min_gain = self._scored.output.sets, self._scored.folder, self.recipe.promote.min_gain
        version = registry.register(
            self._exported.folder / self._exported.output.folder,
            self._exported.digest,
            {score.conditions: folder / score.samples for score in scores},
            self.context.pipeline_run.id,
        )
        findings = against_baseline(scores, min_gain)
        champion = registry.champion()
        if champion and champion.number != version:
            rival = f"the champion (version {champion.number})"
            reward = None if self.recipe.rollout.episode else BUILT_IN.get(self.recipe.reward.name)
            findings += against_champion(scores, folder, rival, champion.samples, reward, min_gain)
        promoted, reasons = all(each.passed for each in findings), [each.text for each in findings]
        if promoted:
            registry.crown(version)
        elif champion and champion.number == version:
            reasons.append("It stays the champion by an earlier verdict.")
        return Verdict(name=self._model_name, version=version, promoted=promoted, reasons=tuple(reasons))

    def metrics(self, output: Verdict) -> dict[str, float]:
        return {"promoted": output.promoted}

    def report(self, output: Verdict) -> None:
        self.context.run.record.progress.verdict = output
