"""What a rehearsal's train stage has left, and whether its export differs from the twin."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from reprise.artifacts.curves import is_training, steps_of
from reprise.artifacts.documents import read_table
from reprise.artifacts.jobs import Attempt, TrainJob
from reprise.artifacts.manifests import LOGS
from reprise.artifacts.rollouts import FILTERED, TRAINED, joined
from reprise.artifacts.tensor_files import StoredTensor, stored_tensors
from reprise.engines.rl.drill import LAST_WORDS


@dataclass
class Training:
    folder: Path

    @property
    def was_killed(self) -> bool:
        """Its first job, by the drill, and with no time to say how it ended."""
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
    def answers(self) -> pa.Table:
        return self._samples(TRAINED, FILTERED)

    @property
    def errors(self) -> list[str]:
        return self.answers["error"].drop_null().to_pylist()

    @property
    def largest_gradient(self) -> float:
        return max(step.get("grad_norm", 0) for step in self.steps)

    def _samples(self, *kinds: str) -> pa.Table:
        return joined([read_table(file) for kind in kinds for file in sorted((self.folder / kind).glob("*.parquet"))])


def changed_tensors(before: Path, after: Path) -> int:
    """By value, since the export may have another precision."""
    old, new = stored_tensors(before), stored_tensors(after)
    return sum(not np.array_equal(_values(tensor), _values(new[name])) for name, tensor in old.items())


def _values(tensor: StoredTensor) -> NDArray[np.float32]:
    content = np.fromfile(tensor.file, np.uint8, tensor.bytes, offset=tensor.offset)
    if tensor.dtype == "bfloat16":  # the upper half of a float32
        return (content.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return content.view(str(tensor.dtype)).astype(np.float32)
