"""The twin stage: makes a tiny random model of the same architecture. All rehearsals of a model share its weights."""

import math
from contextlib import ExitStack
from typing import Any

from reprise.artifacts.errors import EngineError
from reprise.artifacts.files.locks import locked
from reprise.artifacts.files.model_files import SINGLE_FILE
from reprise.artifacts.files.tensor_files import stored_tensors
from reprise.artifacts.formats.rehearsals import TinyModelsMade
from reprise.engines.rehearsal.tiny_model import LOCK
from reprise.engines.system.processes import last_error
from reprise.tasks.rehearsal.base import SubprocessStage


class MakeTinyModels(SubprocessStage[TinyModelsMade]):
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
