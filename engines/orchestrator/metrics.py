"""The metrics of an RL step beside the trainer's own: rewards, lengths, staleness, throughput and MFU."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean

import psutil
import pyarrow as pa
import pyarrow.compute as pc

from reprise.artifacts.formats.jobs import TrainJob
from reprise.artifacts.formats.rollouts import joined, scored_rows
from reprise.engines.accelerators import find_accelerator
from reprise.engines.inference.replica_manager import ReplicaManager
from reprise.engines.models.config import read_model_config
from reprise.engines.models.flops import Work


def batch_metrics(samples: pa.Table, filtered: pa.Table, step: int) -> dict[str, float]:
    trained, everything = scored_rows(samples), joined([samples, filtered])
    versions = pc.list_flatten(trained["versions"])
    return {
        "reward": _mean(trained["reward"]),
        "reward_with_filtered": _mean(everything["reward"]),
        "length": _mean(_lengths(trained)),
        "cut_off": _mean(trained["cut_off"]),
        "staleness": step - 1 - _mean(versions),
        "max_staleness": step - 1 - pc.min(versions).as_py(),
        "interrupted": fmean(each[0] != each[len(each) - 1] for each in trained["versions"]),
        "filtered_groups": len(filtered["group"].unique()),
        "failed_answers": everything["reward"].null_count,
        "right": _mean(trained["right"]),
        "right_with_filtered": _mean(scored_rows(everything.select(["reward", "right"]))["right"]),
        **_part_means("reward_parts", trained),
        **_part_means("reward_parts_with_filtered", everything),
    }


def _lengths(samples: pa.Table) -> pa.ChunkedArray:
    """What counts towards `rollout.max_new_tokens`. For an agent, that is only what the model wrote."""
    written, whole, sequences = (
        pc.list_value_length(samples[name]) for name in ("logprobs", "response_ids", "sequence_starts")
    )
    return pc.if_else(pc.greater(sequences, 0), written, whole)


def _mean(column: pa.ChunkedArray) -> float:
    """Without the nulls."""
    return pc.mean(column).as_py()


def _part_means(name: str, samples: pa.Table) -> dict[str, float]:
    """Each over the samples that the part graded."""
    scores = defaultdict(list)
    for parts in samples["reward_parts"].to_pylist():
        for title, score in parts:
            scores[title].append(score)
    return {f"{name}/{title}": fmean(each) for title, each in scores.items()}


class ThroughputMeter:
    """Times a step's phases, and finds each side's utilisation (MFU). A reading covers the time since the last."""

    def __init__(self, job: TrainJob, replica_manager: ReplicaManager, peak_rate: float) -> None:
        self._job = job
        self._router = replica_manager.router
        self._replacements = replica_manager.replacements
        self._peak_rate = peak_rate
        self._model_config = read_model_config(job.model.folder)
        self._accelerator = find_accelerator(job.pool.accelerator)
        self._generators_operations()  # what the start computed does not count
        self._seconds: dict[str, float] = {}
        self._before = self._totals()

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._seconds[phase] = self._seconds.get(phase, 0) + time.monotonic() - start

    def read(self, trainers_operations: float = 0) -> dict[str, float]:
        phases, self._seconds = self._seconds, {}
        before, self._before = self._before, self._totals()
        seconds, generating, tokens = (now - then for now, then in zip(self._before, before, strict=True))
        replicas = self._router.open
        operations, devices = self._generators_operations(), sum(each.size for each in replicas)
        return {
            **{f"seconds/{phase}": spent for phase, spent in phases.items()},
            "seconds/step": seconds,
            "tokens_per_second": tokens / seconds,
            "idle/trainer": 1 - phases.get("train", 0) / seconds,
            "idle/generators": 1 - generating / seconds,
            "operations/generators": operations,
            "operations/peak_per_second": self._peak_rate,
            "utilisation/trainer": self._utilisation(
                trainers_operations, phases.get("train", 0), self._job.train.parallel.ranks
            ),
            "utilisation/generators": self._utilisation(operations, generating, devices),
            "replicas": len(replicas),
            "replaced_replicas": self._replacements.used,
            "driver_memory_mib": psutil.Process().memory_info().rss / 2**20,
        }

    def _generators_operations(self) -> float:
        work = sum((replica.engine.take_work() for replica in self._router.open), Work())
        return float(work.operations(self._model_config))

    def _utilisation(self, operations: float, seconds: float, devices: int) -> float:
        most = seconds * self._peak_rate * self._accelerator.whole_devices(devices, self._job.pool.nodes)
        return operations / most if most else 0.0

    def _totals(self) -> tuple[float, float, float]:
        return time.monotonic(), self._router.busy_seconds(), self._router.tokens
