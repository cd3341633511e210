"""The base of the stages that a rehearsal adds before the check stage."""

import os
from pathlib import Path

from reprise.artifacts.formats.outputs import Environment
from reprise.engines.system.processes import run_to_end
from reprise.tasks.base.context import Context, OutputT
from reprise.tasks.base.stage import Stage


class SubprocessStage(Stage[OutputT]):
    """Its work needs the engine environment but no device, so it runs in a subprocess and not as a Ray job."""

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
