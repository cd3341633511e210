"""What the loop does otherwise in a rehearsal: it makes up points for a model that earns none, and is killed once."""

import os
import signal
from collections.abc import Awaitable, Callable
from dataclasses import replace

from reprise.artifacts.formats.events import EventLog
from reprise.artifacts.formats.jobs import TrainJob
from reprise.artifacts.formats.rollouts import Sample, scored

DRILL = "drill"
"""A key of the lineage, since it changes what is learnt. Also the made-up points' name among the reward's parts."""
KILLED_IN_STEP = 2
LAST_WORDS = f"killing the job in step {KILLED_IN_STEP}, whose update is not saved"


def with_made_up_points(job: TrainJob, draw: int, group: list[Sample]) -> list[Sample]:
    """Every other answer of a group whose rewards are equal gains 1. The first group stays, for dynamic sampling."""
    if DRILL not in job.lineage or not draw or len({each.reward for each in scored(group)}) > 1:
        return group

    def with_points(sample: Sample, points: int) -> Sample:
        if sample.reward is None:
            return sample
        return replace(sample, reward=sample.reward + points, reward_parts={**sample.reward_parts, DRILL: points})

    return [with_points(sample, (draw + place) % 2) for place, sample in enumerate(group)]


async def die_once(job: TrainJob, step: int, finish_saves: Callable[[], Awaitable[object]], events: EventLog) -> None:
    """From within, since a step of a tiny model is over before a watcher could aim."""
    if DRILL in job.lineage and step == KILLED_IN_STEP and not job.resume_from:
        await finish_saves()
        events.progress(LAST_WORDS)
        os.kill(os.getpid(), signal.SIGKILL)
