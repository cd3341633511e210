"""The train stage: runs one phase of SFT or RL as a job, which resumes from the newest checkpoint of its lineage."""

import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any, get_args

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.files.disk import describe_room, free_bytes
from reprise.artifacts.files.documents import DamagedError
from reprise.artifacts.formats.checkpoints import Checkpoints, newest_checkpoint
from reprise.artifacts.formats.events import Event
from reprise.artifacts.formats.jobs import Attempt, EarlierRates, EvaluateJob, PeriodicEval, TrainJob, ValidationJob
from reprise.artifacts.formats.manifests import LOGS, discard_damage, verified_manifest
from reprise.artifacts.formats.outputs import Exported, Inputs, Trained
from reprise.artifacts.recipe.keys import OUTSIDE_THE_LINEAGE
from reprise.artifacts.recipe.schema import Precision
from reprise.artifacts.recipe.sections.train import NO_STEP_LIMIT
from reprise.artifacts.report.text import plan_markdown
from reprise.artifacts.store.curves import is_training, steps_before
from reprise.artifacts.store.runs import Fork
from reprise.engines.pools.base import DeviceRequest
from reprise.engines.rl.methods import Method
from reprise.engines.rl.schedules import first_horizon
from reprise.engines.trainers.backends import TRAINERS
from reprise.tasks.base import skip_last_checkpoint
from reprise.tasks.base.context import Context, JobPool, Result
from reprise.tasks.base.earlier_rates import earlier_rates
from reprise.tasks.base.eval_plan import EvalInputs, EvalPlan, context_needed
from reprise.tasks.base.forks import adopt_checkpoint
from reprise.tasks.base.job_stage import JobStage
from reprise.tasks.base.user_functions import UserFunctions
from reprise.tasks.check import with_model

# A step of SFT can take less than a second.
_SECONDS_BETWEEN_LINES = 10


class Train(JobStage[Trained]):
    name = module = "train"
    output_type = Trained

    @classmethod
    def check_early(cls, context: Context) -> None:
        """Shows the plan on Prefect's page, before any device is taken."""
        run, inputs = context.run, [each.output for each in context.shared.checked.values()]
        plan = plan_markdown(run.id, run.recipe, inputs, DeviceRequest.of(run.recipe).devices)
        context.publisher.show_markdown("plan", plan)

    @classmethod
    def run_in(cls, context: Context) -> None:
        """A later phase starts from the export of the one before."""
        assert context.phase
        shared, before = context.shared, context.results.get(cls.name)
        checked = shared.checked[context.phase.name]
        if before:
            exported = context.result("convert", Exported)
            checked = with_model(checked, folder=exported.folder / exported.output.folder, digest=exported.digest)
        else:
            _try_functions_of_later_phases(context)
        context.run.record.progress.step = 0
        if cls(context, context.pool, checked).run().output.checkpoint or not before:
            shared.trained_from = checked.output.model
        else:  # no step was better than the start, so the earlier phase's checkpoint stays the result
            context.results[cls.name] = before

    def __init__(self, context: Context, pool: JobPool, checked: Result[Inputs]) -> None:
        super().__init__(context, pool)
        self.recipe = self.recipe.with_steps(checked.output.train.rows)
        self._checked = checked
        self._method = Method.of(self.recipe.algorithm, self.recipe.rollout)
        self._functions = UserFunctions(self.recipe)
        fork = context.run.record.fork
        self._fork = fork if fork and fork.phase == self.phase.name else None
        self._origin = fork and fork.origins.get(self.phase.name)
        self._skipped = 0.0
        self._losses: list[float] = []
        self._last_line = 0.0
        self._first_step: Event | None = None

    def reads(self) -> dict[str, Any]:
        """Time-outs and alarms' thresholds are left out, so that a retry can change them and keep its result."""
        recipe, inputs = self.recipe, self._checked.output
        return {
            "seed": recipe.seed,
            **(self._reads_of_sft() if recipe.algorithm.is_supervised else self._reads_of_rl()),
            "validation": recipe.validation.model_dump(include={"every", "patience"}),
            # In the lineage: the checkpoints that other sets would have chosen are gone.
            "validation_sets": digest_of([each.digest for each in inputs.validation]) if inputs.validation else None,
            "may_keep_the_start": not self.phase.is_first,
            "model": {"digest": inputs.model.digest, "precision": recipe.model.precision},
            "data": {"rows": inputs.train.rows, "digest": inputs.train.digest},
            "image": self.pool.environment.digest,
            "accelerator": recipe.pool.accelerator,
            **({"forked_from": self._origin} if self._origin else {}),
        }

    def _reads_of_sft(self) -> dict[str, Any]:
        train = self.recipe.train
        decays = train.optimizer.decay != "constant"
        return {
            "algorithm": "sft",
            "train": train.model_dump(mode="json", exclude={"epochs"}),
            # In the lineage: a longer run that went on from this one's end would have no learning rate left.
            "decay_ends": {"step": first_horizon(train), "minutes": train.max_minutes} if decays else None,
        }

    def _reads_of_rl(self) -> dict[str, Any]:
        recipe, inputs, own = self.recipe, self._checked.output, self._functions.identities
        sets = {each.name: each.digest for each in inputs.eval}
        rollout = recipe.rollout.model_dump(mode="json", exclude={"agent", "tool_timeout_seconds", "share_event_loop"})
        rollout["max_staleness"] = recipe.rollout.staleness_under(recipe.train)
        # Older checkpoints lack these keys, which counts as None.
        rollout |= {key: rollout[key] or None for key in ("stop", "select_prompts")}
        return {
            "train": recipe.train.model_dump(mode="json", exclude={"epochs", "batch_size"}),
            "placement": recipe.placement.model_dump(mode="json"),
            "algorithm": asdict(self._method) | own("algorithm"),
            "reward": self._functions.reward_identity(),
            "rollout": rollout | own("rollout"),
            "checkup": recipe.eval.every
            and {"every": recipe.eval.every, "tokens": recipe.eval_new_tokens, "sets": sets},
            "teacher": inputs.teacher and inputs.teacher.digest,
        }

    def _validation(self) -> ValidationJob | None:
        recipe, sets = self.recipe, self._checked.output.validation
        if not sets:
            return None
        return ValidationJob(
            sets={each.name: self._checked.folder / each.file for each in sets},
            every=recipe.validation.every,
            patience=recipe.validation.patience,
        )

    @property
    def lineage(self) -> dict[str, Any]:
        """The inputs that must be equal for a checkpoint to be resumed. The layout and the length may differ."""
        return {key: value for key, value in self.inputs.items() if not key.startswith(OUTSIDE_THE_LINEAGE)}

    def require_ready(self) -> None:
        if not Checkpoints(self.folder).root.exists():  # else a job has got further, and may need no more room
            self._require_room()
        may_train, last = self.context.shared.may_train, self.recipe.train.last_step
        if not may_train and not newest_checkpoint(self._checkpoint_folders(), self.lineage, last)[0]:
            raise InputError(
                "Its data, code or model has changed since this run trained, or its checkpoints are gone, so it would "
                "train another model than the one that was chosen. Undo that, or start a new run."
            )
        if self._fork:
            self._begin_fork(self._fork)
        python = self.pool.environment.python
        self._functions.require_working(self.folder, python, self.context.code, self.logs / "trial.log")

    def _begin_fork(self, fork: Fork) -> None:
        if (last := self.recipe.train.last_step) < fork.step:
            raise InputError(f"Training is to end at step {last}, and the fork begins at {fork.step}. Make it longer.")
        if not newest_checkpoint(self._checkpoint_folders(), self.lineage, last)[0]:
            adopt_checkpoint(self.context.run, self.folder, self.lineage)
            self.log_info(f"forked from {fork.title}")
            if last == fork.step:
                self.log_warning("no step is left to train. Raise `train.steps`, or fork from an earlier --step")

    def job(self) -> TrainJob:
        recipe, inputs = self._functions.frozen(self.folder), self._checked.output
        lengths = [context_needed((inputs.train, *inputs.validation), recipe.rollout, recipe.rollout.max_new_tokens)]
        periodic_eval = None
        if recipe.eval.every and not recipe.algorithm.is_supervised:
            sets = {each.name: self._checked.folder / each.file for each in inputs.eval}
            periodic_eval = PeriodicEval(every=recipe.eval.every, sets=sets, max_new_tokens=recipe.eval_new_tokens)
            lengths.append(context_needed(inputs.eval, recipe.rollout, recipe.eval_new_tokens))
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
            context_tokens=max([*lengths, *(each.context_tokens for each in baselines.values())]),
            reward=recipe.reward,
            algorithm=recipe.algorithm,
            train=recipe.train,
            rollout=recipe.rollout,
            placement=recipe.placement,
            alarms=recipe.alarms,
            recovery=recipe.recovery,
            periodic_eval=periodic_eval,
            validation=self._validation(),
            may_keep_the_start=not self.phase.is_first,
            lineage=self.lineage,
            resume_from=resume_from,
            earlier_rates=None if resume_from else self._earlier_rates(),
            baselines=baselines,
        )

    def _earlier_rates(self) -> EarlierRates | None:
        if not self.recipe.rollout.select_prompts or self.recipe.algorithm.is_supervised:
            return None
        return earlier_rates(self.context.workspace, self.context.run, self.title, self.inputs)

    def _missing_baselines(self) -> dict[Precision, EvaluateJob]:
        """The starting model's evaluation, which the job can do before it trains, in each precision it may choose."""
        recipe, jobs = self.recipe, {}
        if not recipe.eval.early_baseline or recipe.placement.colocate:  # its generators rest while it trains
            return {}
        if self._functions.has_unversioned_reward:  # it could change before the trained model is graded
            return {}
        if recipe.algorithm.is_supervised or not (self.phase.is_first and self.phase.is_last):
            return {}
        for precision in get_args(Precision) if recipe.model.precision == "auto" else [recipe.model.precision]:
            inputs = EvalInputs(self._checked, self.context.shared.harness_tasks, precision)
            plan = EvalPlan(self.context, self.pool.environment, inputs, self._functions)
            files = list(map(plan.cached_baseline, plan.fingerprints))
            if not all(file.exists() for file in files):
                # This stage's fingerprint leaves out `eval`, and partial results hold only for their own prompts.
                folder = self.logs / f"baseline-{digest_of([file.name for file in files])[:12]}"
                jobs[precision] = plan.job(folder, self._checked.output.model.folder, with_baseline=True)
        return jobs

    def on_metrics(self, event: Event) -> None:
        values = event.values
        watch, is_stopping = self.context.shared.watch, self.context.run.record.progress.is_stopping
        if watch and self.phase.is_last and not is_stopping:
            watch(self.folder, event, self.recipe.train.last_step)
        if not is_training(event):
            return
        self._note_step(event.step)
        self._first_step = self._first_step or event
        if self.recipe.algorithm.is_supervised:
            self._log_loss(event)
        else:
            self.log_info(
                f"step {self._out_of(event.step)}: reward {values['reward']:.2f}, "
                f"response length {values['length']:.0f}, {values['cut_off']:.0%} cut off{self._time_left(event)}"
            )
        if values["skipped_updates"] > self._skipped:
            self._skipped = values["skipped_updates"]
            self.log_warning(f"{self._skipped:.0f} updates so far were skipped: the gradient was NaN or inf")

    def _log_loss(self, event: Event) -> None:
        """The mean since the line before."""
        self._losses += [event.values["loss"]] if "loss" in event.values else []
        is_due = event.time - self._last_line >= _SECONDS_BETWEEN_LINES or event.step == self.recipe.train.last_step
        if self._losses and is_due:
            figures = f"loss {fmean(self._losses):.4f}, epoch {event.values['epoch']:.1f}"
            self.log_info(f"step {self._out_of(event.step)}: {figures}{self._time_left(event)}")
            self._losses, self._last_line = [], event.time

    def _time_left(self, event: Event) -> str:
        """At this attempt's pace so far. Nothing is said where a time budget may end the run sooner."""
        first, train = self._first_step or event, self.recipe.train
        if train.max_minutes or event.step <= first.step:
            return ""
        minutes = (event.time - first.time) / (event.step - first.step) * (train.last_step - event.step) / 60
        return f", about {minutes:.0f} min left" if minutes >= 1 else ""

    def _out_of(self, step: int) -> str:
        last = self.recipe.train.last_step
        return str(step) if last == NO_STEP_LIMIT else f"{step}/{last}"

    def on_cancel(self, attempt: Attempt) -> None:
        """Gives the job time for a last checkpoint. If Prefect kills the flow first, the job still writes it."""
        run, seconds = self.context.run, self.recipe.recovery.cancel_seconds
        if not run.record.progress.step or not seconds:
            return
        run.record.progress.is_stopping = True
        run.save()
        attempt.stop.touch()
        self.log_info(f"waiting up to {seconds} s for a last checkpoint. Press Ctrl-C again to stop without it")
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not skip_last_checkpoint.is_set():
            for event in self.relay_events(attempt):
                if event.kind == "stopped":
                    return self.log_info(f"step {event.step} is saved")
                if event.kind in ("result", "error"):
                    return
            time.sleep(0.1)
        self.log_warning("it was not saved in time (`recovery.cancel_seconds`). A retry resumes from the one before")

    def report(self, output: Trained) -> None:
        last = output.last_step or output.step
        self._note_step(last, is_over=True)
        if output.ending:
            self.log_info(f"ended{f' at step {last}' * bool(last)}, since {output.ending}")
        if not output.checkpoint:
            self.log_info("no step of this phase did better on validation, so the previous phase's model is kept")
        elif output.step != last:
            self.log_info(f"step {output.step} is the best on the validation set, and is the one exported")

    def _require_room(self) -> None:
        train, model = self.recipe.train, self._checked.output.model.folder
        needed = TRAINERS[train.backend].checkpoint_bytes(train, model, "float32")  # the smaller
        if free_bytes(self.folder) < needed:
            raise InputError(
                f"There is no room for a checkpoint. {describe_room(self.context.run.folder, needed)} "
                "Make room, or set REPRISE_HOME to another disk."
            )

    def _note_step(self, step: int, is_over: bool = False) -> None:
        steps = self.recipe.train.last_step
        limit = "" if steps == NO_STEP_LIMIT else f" of {steps}"
        self.context.run.record.progress.step = step
        share = 1 if is_over else step / steps
        self.context.publisher.show_progress("training", share, f"Training: step {step}{limit}")
        self.context.run.save()

    def _checkpoint_to_resume(self) -> Path | None:
        checkpoint, warnings = newest_checkpoint(self._checkpoint_folders(), self.lineage, self.recipe.train.last_step)
        for warning in warnings:
            self.log_warning(warning)
        if checkpoint:
            self.log_info(f"resuming from step {checkpoint.state.step}")
            inherited = steps_before(checkpoint.folder, self.folder)
            if checkpoint.folder.parents[1] != self.folder:  # this folder's own steps did not lead to it
                self.tracked.undo_curves(0, at=time.time(), sparing={event.time for event in inherited})
            for event in inherited:
                self.tracked.log_curves(event.values, at=event.time, step=event.step)
            return checkpoint.folder
        return None

    def _checkpoint_folders(self) -> Iterator[Path]:
        """This stage's folder first, then those of the run's other settings."""
        yield self.folder
        digests = self.context.workspace.digests
        stages = self.context.run.record.progress.stages
        earlier_phases = {self.folder.parent / (each.fingerprint or "") for each in stages.values()}
        for folder in sorted(set(self.folder.parent.glob("[!.]*")) - {self.folder} - earlier_phases):
            try:
                verified_manifest(folder, digests)
            except DamagedError as error:
                self.log_warning(f"the result in {folder} is damaged ({error})")
                discard_damage(folder, digests)
            yield folder


def _try_functions_of_later_phases(context: Context) -> None:
    """So that a mistake in one does not show only after the earlier phases have trained."""
    for name, recipe in list(context.run.recipe.each_phase().items())[1:]:
        logs = context.shared.checked[name].folder / LOGS
        UserFunctions(recipe).require_working(logs, context.pool.environment.python, context.code, logs / "trial.log")
