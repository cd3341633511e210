"""A rehearsal's promote stage: the promotion gate, without the registry."""

from typing import Any

from reprise.artifacts.formats.outputs import Scores
from reprise.artifacts.formats.rehearsals import Judged
from reprise.engines.evaluation.gate import Bounds, against
from reprise.tasks.base.context import Result
from reprise.tasks.base.stage import Stage


class RehearsalPromote(Stage[Judged]):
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
