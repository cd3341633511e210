"""A finished run, as a comparison reads it: from its manifests, which say what it really trained on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from reprise.artifacts.curves import is_training, steps_of
from reprise.artifacts.documents import DamagedError, read_table
from reprise.artifacts.errors import InputError
from reprise.artifacts.jobs import Attempt, TrainJob
from reprise.artifacts.manifests import LOGS, MANIFEST, Manifest
from reprise.artifacts.model_files import model_digest
from reprise.artifacts.outputs import Scores, Trained
from reprise.artifacts.recipe.keys import flatten
from reprise.artifacts.recipe.lineage import OUTSIDE_THE_LINEAGE
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.rollouts import TRAINED, SampleFiles, scored_rows
from reprise.artifacts.runs import Run
from reprise.artifacts.workspace import Workspace
from reprise.engines.parity.sides import Evidence

_SET_UP = (*(key for key in OUTSIDE_THE_LINEAGE if key != "train.steps"), "train.backend", "model.precision", "pool.")
_WITHOUT_BEARING = ("seed", "forced", "checkup", "reward.code", "train.save_every", "train.keep_checkpoints")
_OF_THE_POOL = {"kind", "device", "device_type", "nodes", "address", "environment"}
_OF_THE_EXAM = ("sets.", "lm_eval.", "max_new_tokens")


def task_of(recipe: Recipe) -> dict[str, Any]:
    """As `Evidence.task`, for a run that has yet to be made."""
    wanted = {"model", "data", "reward", "algorithm", "train", "rollout", "eval"}
    return _parted(flatten(recipe.model_dump(mode="json", include=wanted)))[0]


def _parted(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Into the task and the set-up. An empty mapping says no more than a missing one."""
    kept = {key: value for key, value in settings.items() if not key.startswith(_WITHOUT_BEARING) and value != {}}
    set_up = {key: value for key, value in kept.items() if key.startswith(_SET_UP)}
    return {key: value for key, value in kept.items() if key not in set_up}, set_up


class FinishedRun:
    def __init__(self, run: Run, workspace: Workspace) -> None:
        self.run = run
        self._digests = workspace.digests
        self._folder = self._folder_of("train")
        try:
            self.trained = Manifest.read(self._folder / MANIFEST)
            self._scored = Manifest.read(self._folder_of("evaluate") / MANIFEST)
            logs = self._folder / LOGS
            self.job = TrainJob.read(Attempt.numbered(logs, Attempt.count(logs)).spec)
        except FileNotFoundError as error:
            raise InputError(f"{error.filename} is missing. Restore it, or leave run {run.id} out.") from None
        except DamagedError as error:
            raise InputError(str(error)) from None
        self.precision = Trained.model_validate(self.trained.output).precision

    def evidence(self) -> Evidence:
        steps = [event for event in steps_of(self._folder) if is_training(event)]
        if [event.step for event in steps] != list(range(1, self.job.train.steps + 1)):
            raise InputError(f"The events in {self._folder / LOGS} lack some steps. Restore them, or leave it out.")
        self._require_one_set_up()
        pool = flatten({"pool": self.job.pool.model_dump(mode="json", include=_OF_THE_POOL)})
        task, set_up = _parted(self.trained.reads | pool | {"model.precision": self.precision})
        task |= {f"eval.{key}": value for key, value in self._scored.reads.items() if key.startswith(_OF_THE_EXAM)}
        # A run that was given more steps later keeps its first schedule, under the same settings.
        task["the sum of the learning rates"] = f"{sum(event.values['learning_rate'] for event in steps):.6g}"
        return Evidence(
            run=self.run.id,
            seed=self.job.seed,
            created=self.run.record.created,
            task=task,
            set_up=set_up,
            # Dynamic sampling drops the groups that are all right or all wrong from `reward`.
            rewards=[event.values["reward_with_filtered"] for event in steps],
            scores={score.name: score for score in Scores.model_validate(self._scored.output).sets},
        )

    def first_useful_batch(self) -> pa.Table | None:
        """The first in which a group's rewards differ, or else the first of all. None if `gc` has taken them."""
        earliest = None
        for step in range(1, self.job.train.steps + 1):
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
        self._require_model(self.job.model.folder, self.job.model.digest)
        if self.job.teacher:
            self._require_model(self.job.teacher, self.trained.reads["teacher"])

    def _require_one_set_up(self) -> None:
        """A retry can move a run to another pool or layout, and go on from its checkpoint there."""

        def place(job: TrainJob) -> tuple[Any, ...]:
            return job.pool.accelerator, job.pool.device, job.pool.environment, job.train.parallel, job.rollout.backend

        if self.job.resume_from:
            for job in map(TrainJob.read, self._folder.parent.glob(f"*/{LOGS}/*/{Attempt(Path()).spec}")):
                if job.lineage == self.job.lineage and place(job) != place(self.job):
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
        return run.folder / stage / status.fingerprint
