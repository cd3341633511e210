"""A finished run, as a comparison reads it: from its manifests, which say what it really trained on."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.documents import DamagedError, read_table
from reprise.artifacts.files.model_files import model_digest
from reprise.artifacts.formats.jobs import Attempt, TrainJob
from reprise.artifacts.formats.manifests import LOGS, MANIFEST, Manifest, verified_manifest
from reprise.artifacts.formats.outputs import Scores, SetScore, Trained
from reprise.artifacts.formats.rollouts import TRAINED, SampleFiles, scored_rows
from reprise.artifacts.recipe.keys import OUTSIDE_THE_LINEAGE, flatten
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.store.curves import is_training, steps_of
from reprise.artifacts.store.runs import Run
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.parity.sides import RunResult, require_comparable_training

# A retry can change these and go on from its checkpoint, but they decide which model it ends with.
_LENGTH_AND_CHOICE = ("train.steps", "train.epochs", "train.max_minutes", "validation.")
_SET_UP = (
    *(key for key in OUTSIDE_THE_LINEAGE if key not in _LENGTH_AND_CHOICE),
    "train.backend",
    "model.precision",
    "pool.",
)
_IGNORED = (
    "seed",
    "forced",
    "checkup",
    "reward.code",
    "train.save_every",
    "train.keep_checkpoints",
    "may_keep_the_start",
)
_OF_THE_POOL = {"kind", "device", "device_type", "nodes", "address", "environment"}
_OF_THE_EVALUATION = ("sets.", "lm_eval.", "max_new_tokens")


def task_of(recipe: Recipe) -> dict[str, Any]:
    """The settings that define what is learnt, as in `RunResult.task`, for a run that has not been made yet."""
    wanted = {"model", "data", "reward", "algorithm", "train", "rollout", "validation", "eval"}
    phases = recipe.each_phase().values()
    return _merge_phases([_split_settings(flatten(each.model_dump(mode="json", include=wanted)))[0] for each in phases])


def _merge_phases(phases: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The last phase's settings keep their keys."""
    *earlier, last = phases
    prefixed = {f"phases.{number}.{key}": value for number, own in enumerate(earlier) for key, value in own.items()}
    return {**prefixed, **last}


def _split_settings(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Into the task, which both sides must share, and the set-up, which may differ. Empty mappings are dropped."""
    kept = {key: value for key, value in settings.items() if not key.startswith(_IGNORED) and value != {}}
    set_up = {key: value for key, value in kept.items() if key.startswith(_SET_UP)}
    return {key: value for key, value in kept.items() if key not in set_up}, set_up


class _Phase(NamedTuple):
    folder: Path
    trained: Manifest
    job: TrainJob
    scored: Manifest

    @property
    def output(self) -> Trained:
        return Trained.model_validate(self.trained.output)

    @property
    def scores(self) -> dict[str, SetScore]:
        return {score.name: score for score in Scores.model_validate(self.scored.output).sets}


class FinishedRun:
    """`trained`, `job` and `precision` are those of its last phase."""

    def __init__(self, run: Run, workspace: Workspace) -> None:
        self.run = run
        self._digests = workspace.digests
        suffixes = [f".{each['name']}" for each in run.record.recipe.phases[:-1]]
        try:
            self._phases = [self._phase(suffix) for suffix in (*suffixes, "")]
        except FileNotFoundError as error:
            raise InputError(f"{error.filename} is missing. Restore it, or leave run {run.id} out.") from None
        except DamagedError as error:
            raise InputError(str(error)) from None
        self._folder, self.trained, self.job, self._scored = self._phases[-1]
        self.precision = self._phases[-1].output.precision

    @property
    def has_earlier_phases(self) -> bool:
        """Its last one then started from weights that no other run has."""
        return len(self._phases) > 1

    def result(self) -> RunResult:
        self._require_whole_curve()
        steps = [event for event in steps_of(self._folder) if is_training(event)]
        if [event.step for event in steps] != list(range(1, self.job.train.last_step + 1)):
            raise InputError(f"The events in {self._folder / LOGS} lack some steps. Restore them, or leave it out.")
        parts: list[tuple[dict[str, Any], dict[str, Any]]] = []
        for phase in self._phases:
            self._require_one_set_up(phase)
            pool = flatten({"pool": phase.job.pool.model_dump(mode="json", include=_OF_THE_POOL)})
            reads = phase.trained.reads | pool | {"model.precision": phase.output.precision}
            # A later phase's weights follow from the seed and the set-up.
            parts.append(_split_settings(reads | {"model.digest": None} if parts else reads))
        task, set_up = map(_merge_phases, zip(*parts, strict=True))
        task |= {
            f"eval.{key}": value for key, value in self._scored.reads.items() if key.startswith(_OF_THE_EVALUATION)
        }
        # A run that was given more steps later keeps its first schedule, under the same settings.
        task["the sum of the learning rates"] = f"{sum(event.values['learning_rate'] for event in steps):.6g}"
        return RunResult(
            run=self.run.id,
            seed=self.job.seed,
            created=self.run.record.created,
            task=task,
            set_up=set_up,
            # Dynamic sampling drops the groups that are all right or all wrong from `reward`.
            rewards=[event.values["reward_with_filtered"] for event in steps],
            scores=self._scores(),
        )

    def first_useful_batch(self) -> pa.Table | None:
        """The first in which a group's rewards differ, or else the first of all. None if `gc` has taken them."""
        earliest = None
        for step in range(1, self.job.train.last_step + 1):
            file = SampleFiles(self._folder).path(TRAINED, step)
            name = file.relative_to(self._folder).as_posix()
            if not file.is_file() or self._digests.of(file) != self.trained.files.get(name):
                continue
            batch = scored_rows(read_table(file))
            if len(batch.group_by(["group", "reward"]).aggregate([])) > len(batch["group"].unique()):
                return batch
            earliest = earliest or batch
        return earliest

    def require_starting_weights(self) -> None:
        model = self.job.model
        if not self.has_earlier_phases:
            return self._require_model(model.folder, model.digest)
        with suppress(DamagedError):
            # Such a model is known by the digest of the stage that exported it.
            if (exported := verified_manifest(model.folder.parent, self._digests)) and exported.digest == model.digest:
                return
        raise InputError(
            f"{model.folder} no longer holds the model that the last phase of run {self.run.id} started from, as after "
            "`reprise gc`. Swap the sides, or leave that run out."
        )

    def require_teacher(self) -> None:
        if self.job.teacher:
            self._require_model(self.job.teacher, self.trained.reads["teacher"])

    def _phase(self, suffix: str) -> _Phase:
        """`suffix` is what follows the names of its stages, such as `.sft`."""
        folder, scored = self._folder_of(f"train{suffix}"), self._folder_of(f"evaluate{suffix}")
        job = TrainJob.read(Attempt.numbered(folder / LOGS, Attempt.count(folder / LOGS)).spec)
        return _Phase(folder, Manifest.read(folder / MANIFEST), job, Manifest.read(scored / MANIFEST))

    def _scores(self) -> dict[str, SetScore]:
        """A gain counts from the start of the last phase, or SFT's would hide RL that cannot learn."""
        scores = self._phases[-1].scores
        if not self.has_earlier_phases:
            return scores
        before = self._phases[-2].scores
        return {name: each.model_copy(update={"baseline": before[name].accuracy}) for name, each in scores.items()}

    def _require_whole_curve(self) -> None:
        require_comparable_training([each.job for each in self._phases], f"Run {self.run.id}")
        if reason := self._phases[-1].output.ending:
            raise InputError(
                f"Run {self.run.id} ended early, since {reason}. Reward curves are compared over the same steps, so "
                "compare runs that have made them all."
            )

    def _require_one_set_up(self, phase: _Phase) -> None:
        """A retry can move a run to another pool or layout, and go on from its checkpoint there."""

        def place(job: TrainJob) -> tuple[Any, ...]:
            return job.pool.accelerator, job.pool.device, job.pool.environment, job.train.parallel, job.rollout.backend

        if phase.job.resume_from:
            for job in map(TrainJob.read, self._folder.parent.glob(f"*/{LOGS}/*/{Attempt(Path()).spec}")):
                if job.lineage == phase.job.lineage and place(job) != place(phase.job):
                    raise InputError(
                        f"Run {self.run.id} changed its set-up on the way, so it stands for neither. "
                        "Leave it out, or retry it with `--from train`."
                    )

    def _require_model(self, folder: Path, digest: str) -> None:
        if not folder.is_dir() or model_digest(folder, self._digests) != digest:
            raise InputError(f"{folder} no longer holds the model that run {self.run.id} read. Restore it.")

    def _folder_of(self, stage: str) -> Path:
        run, status = self.run, self.run.record.progress.stages.get(stage)
        if run.record.kind != "pipeline":
            raise InputError(f"Run {run.id} is of the kind `{run.record.kind}`. Name runs that have trained.")
        if not (status and status.state == "completed" and status.fingerprint):
            raise InputError(f"Run {run.id} has not finished its {stage} stage. Wait for it, or retry it.")
        return run.folder / stage.partition(".")[0] / status.fingerprint
