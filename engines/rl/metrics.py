"""What is recorded of each step, beside the trainer's own figures."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean

from reprise.artifacts.rollouts import Sample


def batch_metrics(samples: Sequence[Sample], step: int) -> dict[str, float]:
    ages = [step - 1 - version for sample in samples for version in sample.versions]
    return {
        "reward": fmean(sample.reward for sample in samples),
        "length": fmean(len(sample.response_ids) for sample in samples),
        "cut_off": fmean(sample.cut_off for sample in samples),
        "staleness": fmean(ages),
        "max_staleness": max(ages),
    }


@contextmanager
def timed(metrics: dict[str, float], phase: str) -> Iterator[None]:
    start = time.monotonic()
    yield
    name = f"seconds/{phase}"
    metrics[name] = metrics.get(name, 0) + time.monotonic() - start
