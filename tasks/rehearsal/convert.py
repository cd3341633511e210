"""A rehearsal's convert stage, which also checks that training has changed the weights."""

from reprise.artifacts.errors import EngineError
from reprise.artifacts.formats.outputs import Exported
from reprise.engines.rehearsal.results import CHANGED, changed_tensors
from reprise.tasks.convert import Convert


class RehearsalConvert(Convert):
    def metrics(self, output: Exported) -> dict[str, float]:
        if not (changed := changed_tensors(self._model.folder, self.folder / output.folder)):
            raise EngineError("The export has the weights that training started from: none has changed.")
        return {**super().metrics(output), CHANGED: changed}
