"""The train stage."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from reprise.artifacts.checkpoints import Checkpoints, newest_checkpoint
from reprise.artifacts.curves import is_training, steps_before
from reprise.artifacts.digests import digest_of
from reprise.artifacts.disk import describe_room, free_bytes
from reprise.artifacts.documents import DamagedError
from reprise.artifacts.errors import InputError
from reprise.artifacts.events import Event
from reprise.artifacts.jobs import Attempt, Checkup, EvaluateJob, TrainJob
from reprise.artifacts.manifests import discard_damage, verified_manifest
from reprise.artifacts.outputs import Inputs, Trained
from reprise.artifacts.recipe.lineage import OUTSIDE_THE_LINEAGE
from reprise.artifacts.recipe.schema import Precision
from reprise.engines.rl.methods import Method
from reprise.engines.trainers.support import checkpoint_bytes
from reprise.tasks.context import Context, Result
from reprise.tasks.job_stage import JobStage
from reprise.tasks.pool import Pool
from reprise.tasks.progress import warn
from reprise.tasks.questionnaire import Exam, Questionnaire
from reprise.tasks.user_functions import UserFunctions

if TYPE_CHECKING:
    from reprise.engines.evaluation.harness import Harness


class Train(JobStage[Trained]):
    name = module = "train"
    follows = ("check", "pool")
    output_type = Trained

    def __init__(self, context: Context, pool: Pool, checked: Result[Inputs], tasks: "Sequence[Harness]" = ()) -> None:
        super().__init__(context, pool)
        self._checked = checked
        self._tasks = tasks
        self._method = Method.of(self.recipe.algorithm, self.recipe.rollout)
        self._functions = UserFunctions(self.recipe)
        self._skipped = 0.0

    def reads(self) -> dict[str, Any]:
        """Limits whose breach warns or fails are not among them, so that a retry can change one."""
        recipe, inputs, own = self.recipe, self._checked.output, self._functions.identities
        sets = {each.name: each.digest for each in inputs.eval}
        return {
            **recipe.model_dump(mode="json", include={"seed", "train", "placement"}),
            "algorithm": asdict(self._method) | own("algorithm"),
            "reward": self._functions.reward_identity(),
            "rollout": recipe.rollout.model_dump(mode="json", exclude={"tool_timeout_seconds"}) | own("rollout"),
            "checkup": recipe.eval.every
            and {"every": recipe.eval.every, "tokens": recipe.eval_new_tokens, "sets": sets},
            "model": {"digest": inputs.model.digest, "precision": self.recipe.model.precision},
            "teacher": inputs.teacher and inputs.teacher.digest,
            "data": {"rows": inputs.train.rows, "digest": inputs.train.digest},
            "image": self.pool.environment.digest,
            "accelerator": self.recipe.pool.accelerator,
        }

    @property
    def lineage(self) -> dict[str, Any]:
        return {key: value for key, value in self.inputs.items() if not key.startswith(OUTSIDE_THE_LINEAGE)}

    def require_ready(self) -> None:
        if not Checkpoints(self.folder).root.exists():  # else a job has got further, and may need no more room
            self._require_room()
        python = self.pool.environment.python
        self._functions.require_working(self.folder, python, self.context.code, self.logs / "trial.log")

    def job(self) -> TrainJob:
        recipe, inputs = self._functions.frozen(self.folder), self._checked.output
        context_tokens, checkup = inputs.train.longest + recipe.rollout.max_new_tokens, None
        if recipe.eval.every:
            sets = {each.name: self._checked.folder / each.file for each in inputs.eval}
            checkup = Checkup(every=recipe.eval.every, sets=sets, max_new_tokens=recipe.eval_new_tokens)
            context_tokens = max(context_tokens, *(each.longest + recipe.eval_new_tokens for each in inputs.eval))
        resume_from = self._checkpoint_to_resume()
        baselines = {} if resume_from else self._missing_baselines()
        return TrainJob(
            output=self.folder,
            pool=recipe.pool,
            model=inputs.model,
            seed=recipe.seed,
            teacher=inputs.teacher.folder if inputs.teacher else None,
            precision=None if recipe.model.precision == "auto" else recipe.model.precision,
            prompts=self._checked.folder / inputs.train.file,
            parts=inputs.train.parts,
            context_tokens=max([context_tokens, *(each.context_tokens for each in baselines.values())]),
            reward=recipe.reward,
            algorithm=recipe.algorithm,
            train=recipe.train,
            rollout=recipe.rollout,
            placement=recipe.placement,
            alarms=recipe.alarms,
            recovery=recipe.recovery,
            checkup=checkup,
            lineage=self.lineage,
            resume_from=resume_from,
            baselines=baselines,
        )

    def _missing_baselines(self) -> dict[Precision, EvaluateJob]:
        """For each precision that the job may choose."""
        recipe, jobs = self.recipe, {}
        if not recipe.eval.early_baseline or recipe.placement.colocate:  # its generators rest while it trains
            return {}
        for precision in get_args(Precision) if recipe.model.precision == "auto" else [recipe.model.precision]:
            exam = Exam(self._checked, self._tasks, precision)
            asked = Questionnaire(self.context, self.pool.environment, exam, self._functions)
            files = list(map(asked.known_answers, asked.conditions))
            if not all(file.exists() for file in files):
                # This stage's fingerprint leaves out `eval`, and drafts hold only for the questions that they answer.
                folder = self.logs / f"baseline-{digest_of([file.name for file in files])[:12]}"
                jobs[precision] = asked.job(folder, self._checked.output.model.folder, with_baseline=True)
        return jobs

    def on_metrics(self, event: Event) -> None:
        super().on_metrics(event)
        values = event.values
        if not is_training(event):
            return
        self._note_step(event.step)
        self.say(
            f"step {event.step}/{self.recipe.train.steps}: reward {values['reward']:.2f}, "
            f"{values['length']:.0f} tokens an answer, {values['cut_off']:.0%} cut off"
        )
        if values["skipped_updates"] > self._skipped:
            self._skipped = values["skipped_updates"]
            warn(self.name, f"{self._skipped:.0f} updates so far had no finite gradient, and were skipped")

    def on_cancel(self, attempt: Attempt) -> None:
        """Gives the job time for a last checkpoint. If Prefect kills the flow first, the job still writes it."""
        run, seconds = self.context.run, self.recipe.recovery.cancel_seconds
        if not run.record.progress.step or not seconds:
            return
        run.record.progress.is_stopping = True
        run.save()
        attempt.stop.touch()
        self.say(f"waiting up to {seconds} s for a last checkpoint")
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for event in self.relay_events(attempt):
                if event.kind == "stopped":
                    return self.say(f"step {event.step} is saved")
                if event.kind in ("result", "error"):
                    return
            time.sleep(0.1)
        warn(self.name, "there was no time for it (`recovery.cancel_seconds`). A retry goes on from the one before")

    def report(self, output: Trained) -> None:
        self._note_step(output.step)

    def _require_room(self) -> None:
        needed = checkpoint_bytes(self.recipe.train, self._checked.output.model.folder, "float32")  # the smaller
        if free_bytes(self.folder) < needed:
            raise InputError(
                f"There is no room for a checkpoint. {describe_room(self.context.run.folder, needed)} "
                "Make room, or set REPRISE_HOME to another disk."
            )

    def _note_step(self, step: int) -> None:
        steps = self.recipe.train.steps
        self.context.run.record.progress.step = step
        self.context.board.show_progress("training", step / steps, f"Training: step {step} of {steps}")
        self.context.run.save()

    def _checkpoint_to_resume(self) -> Path | None:
        checkpoint, warnings = newest_checkpoint(self._sound_folders(), self.lineage, self.recipe.train.steps)
        for warning in warnings:
            warn(self.name, warning)
        if checkpoint:
            self.say(f"going on from step {checkpoint.state.step}")
            for event in steps_before(checkpoint.folder, self.folder):
                super().on_metrics(event)
            return checkpoint.folder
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
