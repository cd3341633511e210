"""The metrics of an RL step beside the trainer's own: rewards, lengths, staleness, throughput and MFU."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean

import psutil

from reprise.artifacts.formats.jobs import TrainJob
from reprise.engines.accelerators import find_accelerator
from reprise.engines.inference.replica_manager import ReplicaManager
from reprise.engines.models.config import read_model_config
from reprise.engines.models.flops import Work
from reprise.engines.orchestrator.alerts import group_rewards
from reprise.engines.rollout.groups import Summary, rewarded
from reprise.engines.rollout.producer import Batch


def batch_metrics(samples: Sequence[Summary], filtered: Sequence[Summary], step: int) -> dict[str, float]:
    trained, everything = rewarded(samples), [*samples, *filtered]
    graded = rewarded(everything)
    return {
        "reward": fmean(each.reward or 0.0 for each in trained),
        "reward_with_filtered": fmean(each.reward or 0.0 for each in graded),
        "length": fmean(each.written + each.inserted for each in trained),
        "cut_off": fmean(each.cut_off for each in trained),
        "staleness": step - 1 - sum(each.summed_versions for each in trained) / sum(each.written for each in trained),
        "max_staleness": step - 1 - min(each.first_version for each in trained),
        "interrupted": fmean(each.first_version != each.last_version for each in trained),
        "filtered_groups": len({each.group for each in filtered}),
        "mixed_groups": sum(not each.is_flat for each in group_rewards(trained)),
        "failed_answers": len(everything) - len(graded),
        "right": fmean(each.right for each in trained),
        "right_with_filtered": fmean(each.right for each in graded),
        **_part_means("reward_parts", trained),
        **_part_means("reward_parts_with_filtered", everything),
    }


def selection_metrics(batch: Batch, samples: int) -> dict[str, float]:
    groups, fair = [*batch.groups, *batch.filtered], group_rewards(batch.fair_responses)
    return {
        "given_up_groups": sum(len(group.responses) < samples for group in groups),
        **({"reward_unselected": fmean(each.mean for each in fair)} if fair else {}),
    }


def _part_means(name: str, samples: Sequence[Summary]) -> dict[str, float]:
    """Each over the samples that the part graded."""
    scores = defaultdict(list)
    for sample in samples:
        for title, score in sample.reward_parts.items():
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
        work, self._router.work = self._router.work, Work()
        return float(work.operations(self._model_config))

    def _utilisation(self, operations: float, seconds: float, devices: int) -> float:
        most = seconds * self._peak_rate * self._accelerator.whole_devices(devices, self._job.pool.nodes)
        return operations / most if most else 0.0

    def _totals(self) -> tuple[float, float, float]:
        return time.monotonic(), self._router.busy_seconds(), self._router.tokens
