"""The actor that writes a step's samples from the object store to the train stage's folder, group by group."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from reprise.artifacts.formats.rollouts import SampleFiles
from reprise.engines.jobs.actors import Actor, results_of
from reprise.engines.rollout.groups import Group
from reprise.engines.system.stored import Stored

_RETRIES = 3


class _Writer:
    def write(self, folder: Path, kind: str, step: int, tables: list[Stored[pa.Table]]) -> None:
        SampleFiles(folder).write_groups(kind, step, (fetch() for fetch in tables))


class SampleWriter:
    """Its process starts with the first write, so as not to slow the engines' start. If it dies, Ray starts another."""

    def __init__(self, folder: Path, seconds: int) -> None:
        self._folder = folder
        self._seconds = seconds
        self._actor: Actor[_Writer] | None = None

    @classmethod
    @contextmanager
    def running(cls, folder: Path, seconds: int) -> Iterator["SampleWriter"]:
        writer = cls(folder, seconds)
        try:
            yield writer
        finally:
            if writer._actor:
                ray.kill(writer._actor.handle)

    async def write(self, kind: str, step: int, groups: Sequence[Group]) -> None:
        if not groups:
            return
        if not self._actor:
            here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
            options = {"num_cpus": 0, "scheduling_strategy": here, "max_restarts": -1, "max_task_retries": _RETRIES}
            self._actor = Actor(_Writer, options)
        call = self._actor.call(_Writer.write, self._folder, kind, step, [group.table for group in groups])
        await results_of([call], f"Storing the samples of step {step}", self._seconds)
