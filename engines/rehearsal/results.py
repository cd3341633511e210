"""Reads what the stages of a rehearsal have left, for the lists of what it has and has not proved."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from reprise.artifacts.files.documents import read_table
from reprise.artifacts.files.tensor_files import StoredTensor, stored_tensors
from reprise.artifacts.formats.jobs import Attempt, TrainJob
from reprise.artifacts.formats.manifests import LOGS, MANIFEST, Manifest
from reprise.artifacts.formats.rehearsals import RewardCheck, TinyModel
from reprise.artifacts.formats.rollouts import FILTERED, TRAINED, joined
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.recipe.sections.train import Parallel
from reprise.artifacts.store.curves import is_training, steps_of
from reprise.artifacts.store.runs import Run
from reprise.engines.rehearsal.fault_injection import LAST_WORDS

CHANGED = "changed_tensors"
"""The metric of the convert stage that counts the tensors which training has changed."""


@dataclass
class Training:
    """What a train stage has left in its folder."""

    folder: Path

    @property
    def was_killed(self) -> bool:
        """Whether fault injection killed its first job, which then had no time to say how it ended."""
        events = Attempt.numbered(self.folder / LOGS, 1).events.read_new()
        return bool(events) and events[-1].message == LAST_WORDS

    @cached_property
    def last_job(self) -> TrainJob:
        return TrainJob.read(Attempt.numbered(self.folder / LOGS, Attempt.count(self.folder / LOGS)).spec)

    @cached_property
    def steps(self) -> list[dict[str, float]]:
        return [event.values for event in steps_of(self.folder) if is_training(event)]

    def steps_with(self, prefix: str) -> list[int]:
        """Those that have a metric whose name starts so."""
        events = steps_of(self.folder)
        return sorted({event.step for event in events if any(name.startswith(prefix) for name in event.values)})

    @cached_property
    def trained(self) -> pa.Table:
        return self._samples(TRAINED)

    @cached_property
    def responses(self) -> pa.Table:
        return self._samples(TRAINED, FILTERED)

    @property
    def errors(self) -> list[str]:
        return self.responses["error"].drop_null().to_pylist()

    @property
    def largest_gradient(self) -> float:
        return max(step.get("grad_norm", 0) for step in self.steps)

    def _samples(self, *kinds: str) -> pa.Table:
        return joined([read_table(file) for kind in kinds for file in sorted((self.folder / kind).glob("*.parquet"))])


def changed_tensors(before: Path, after: Path) -> int:
    """How many differ between two models. They are compared by value, since the export may have another precision."""
    old, new = stored_tensors(before), stored_tensors(after)
    return sum(not np.array_equal(_values(tensor), _values(new[name])) for name, tensor in old.items())


def _values(tensor: StoredTensor) -> NDArray[np.float32]:
    content = np.fromfile(tensor.file, np.uint8, tensor.bytes, offset=tensor.offset)
    if tensor.dtype == "bfloat16":  # the upper half of a float32
        return (content.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return content.view(str(tensor.dtype)).astype(np.float32)


def result_of(run: Run, stage: str) -> Path | None:
    """The folder of a stage that has completed. It may be an earlier phase's, such as `train.sft`."""
    status, folder = run.record.progress.stages.get(stage), run.folder / stage.partition(".")[0]
    return folder / str(status.fingerprint) if status and status.state == "completed" else None


def suffixes_of(recipe: Recipe) -> dict[str, str]:
    """For each phase, what the titles of its stages end with."""
    *earlier, last = recipe.each_phase()
    return {name: f".{name}" for name in earlier} | {last: ""}


def of_phase(name: str, lines: Iterable[str]) -> Iterator[str]:
    return (f"Phase `{name}`. {line}" if name else line for line in lines)


def roles_of(tiny_models: Sequence[TinyModel]) -> list[str]:
    return ["model", *["teacher"] * len(tiny_models[1:])]


def reward_check_of(run: Run) -> RewardCheck | None:
    folder = result_of(run, "reward")
    return RewardCheck.model_validate(Manifest.read(folder / MANIFEST).output) if folder else None


def describe_layout(layout: Parallel) -> str:
    degrees = layout.model_dump() | {"data": layout.copies}
    return ", ".join(f"{kind} {degree}" for kind, degree in degrees.items() if degree > 1) or "one rank"
