"""The convert stage: exports the trained checkpoint as a Hugging Face folder, and checks the export against it."""

from typing import Any

from reprise.artifacts.formats.jobs import ConvertJob
from reprise.artifacts.formats.outputs import Exported, StartingModel, Trained
from reprise.tasks.base.context import Context, JobPool, Result
from reprise.tasks.base.job_stage import JobStage


class Convert(JobStage[Exported]):
    name = module = "convert"
    output_type = Exported

    @classmethod
    def run_in(cls, context: Context) -> None:
        assert context.shared.trained_from
        cls(context, context.pool, context.shared.trained_from, context.result("train", Trained)).run()

    def __init__(self, context: Context, pool: JobPool, model: StartingModel, trained: Result[Trained]) -> None:
        super().__init__(context, pool)
        self._model = model
        self._trained = trained

    def reads(self) -> dict[str, Any]:
        return {
            "trained": self._trained.digest,
            "image": self.pool.environment.digest,
            "convert": self.recipe.convert.model_dump(),
        }

    def job(self) -> ConvertJob:
        checkpoint = self._trained.folder / self._trained.output.checkpoint
        recipe = self.recipe
        return ConvertJob(
            output=self.folder,
            pool=recipe.pool,
            model=self._model,
            checkpoint=checkpoint,
            convert=recipe.convert,
            generator=recipe.rollout.backend,
            generator_devices=recipe.rollout.size_of(0),
        )

    def metrics(self, output: Exported) -> dict[str, float]:
        return output.model_dump(exclude={"folder", "checked_with"})

    def report(self, output: Exported) -> None:
        run = self.context.run
        if self.phase.is_last:
            run.record.progress.model = (self.folder / output.folder).relative_to(run.folder).as_posix()


class ConvertEarlierPhases(Convert):
    """For a sweep's trials: the next phase needs the export, and of the last phase's only the winner's is wanted."""

    @classmethod
    def run_in(cls, context: Context) -> None:
        if context.phase and not context.phase.is_last:
            super().run_in(context)
