"""The train stage."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from reprise.artifacts.checkpoints import Checkpoints, newest_checkpoint
from reprise.artifacts.digests import digest_of
from reprise.artifacts.documents import DamagedError
from reprise.artifacts.events import Event
from reprise.artifacts.jobs import TrainJob
from reprise.artifacts.manifests import discard_damage, verified_manifest
from reprise.artifacts.outputs import Inputs, Trained
from reprise.tasks.job_stage import JobStage
from reprise.tasks.pool import Pool
from reprise.tasks.progress import warn
from reprise.tasks.stage import Context, Result

# Settings that change how far or on what a run trains, but not what it learns.
_OUTSIDE_THE_LINEAGE = (
    "train.steps",
    "train.save_every",
    "train.keep_checkpoints",
    "train.micro_batch_tokens",
    "train.parallel.",
    "rollout.cache_tokens",
    "image",
    "accelerator",
)


class Train(JobStage[Trained]):
    name = "train"
    output_type = Trained

    def __init__(self, context: Context, pool: Pool, checked: Result[Inputs]) -> None:
        super().__init__(context, pool)
        self._checked = checked

    def reads(self) -> dict[str, Any]:
        inputs = self._checked.output
        return {
            **self.recipe.model_dump(mode="json", include={"seed", "reward", "algorithm", "train", "rollout"}),
            "model": {"digest": inputs.model.digest, "precision": self.recipe.model.precision},
            "prompts": inputs.train.digest,
            "image": self.pool.environment.digest,
            "accelerator": self.recipe.pool.accelerator,
        }

    @property
    def lineage(self) -> str:
        return digest_of({key: value for key, value in self.inputs.items() if not key.startswith(_OUTSIDE_THE_LINEAGE)})

    def job(self) -> TrainJob:
        recipe, inputs = self.recipe, self._checked.output
        return TrainJob(
            output=self.folder,
            pool=recipe.pool,
            model=inputs.model,
            seed=recipe.seed,
            precision=None if recipe.model.precision == "auto" else recipe.model.precision,
            prompts=self._checked.folder / inputs.train.file,
            longest_prompt=inputs.train.longest,
            reward=recipe.reward,
            algorithm=recipe.algorithm,
            train=recipe.train,
            rollout=recipe.rollout,
            lineage=self.lineage,
            resume_from=self._checkpoint_to_resume(),
        )

    def on_metrics(self, event: Event) -> None:
        super().on_metrics(event)
        self._note_step(event.step)
        values = event.values
        self.say(
            f"step {event.step}/{self.recipe.train.steps}: reward {values['reward']:.2f}, "
            f"{values['length']:.0f} tokens an answer, {values['cut_off']:.0%} cut off"
        )

    def report(self, output: Trained) -> None:
        self._note_step(output.step)

    def _note_step(self, step: int) -> None:
        self.context.run.record.progress.step = step
        self.context.run.save()

    def _checkpoint_to_resume(self) -> Path | None:
        folders = list(self._sound_folders())
        checkpoint, warnings = newest_checkpoint(folders, self.lineage, self.recipe.train.steps)
        for warning in warnings:
            warn(self.name, warning)
        if checkpoint:
            self.say(f"going on from step {checkpoint.state.step}")
            return checkpoint.folder
        if any(Checkpoints(folder).folders() for folder in folders):
            self.say("starting afresh: the run's checkpoints have other settings, or more steps")
        return None

    def _sound_folders(self) -> Iterator[Path]:
        """This stage's folder first, then those of the run's other settings."""
        yield self.folder
        digests = self.context.workspace.digests
        for folder in sorted(set(self.folder.parent.iterdir()) - {self.folder}):
            try:
                verified_manifest(folder, digests)
            except DamagedError as error:
                warn(self.name, f"the result in {folder} is damaged ({error})")
                discard_damage(folder, digests)
            yield folder
