"""What a rehearsal does to training: it makes up points for a tiny model that earns none, and kills the job once.

jobs/rehearsal.py adds both to the train job. The loops themselves know nothing of them.
"""

import os
import signal
from dataclasses import replace
from typing import TYPE_CHECKING

from reprise.artifacts.formats.rollouts import Sample, scored

if TYPE_CHECKING:  # the control plane reads the constants, and needs no loop
    from reprise.engines.orchestrator.loop import Loop

DRILL = "drill"
"""A key of the lineage, since it changes what is learnt. Also the made-up points' name among the reward's parts."""
KILLED_IN_STEP = 2
LAST_WORDS = f"killing the job in step {KILLED_IN_STEP}, whose update is not saved"


def with_made_up_points(prompt_index: int, group: list[Sample]) -> list[Sample]:
    """Where rewards are equal, every other response gains 1. The first group is left for dynamic sampling to filter."""
    if not prompt_index or len({each.reward for each in scored(group)}) > 1:
        return group

    def with_points(sample: Sample, points: int) -> Sample:
        if sample.reward is None:
            return sample
        return replace(sample, reward=sample.reward + points, reward_parts={**sample.reward_parts, DRILL: points})

    return [with_points(sample, (prompt_index + place) % 2) for place, sample in enumerate(group)]


async def die_once(loop: "Loop", step: int) -> None:
    """The job kills itself, since a step of a tiny model is over before another process could time a kill."""
    if step == KILLED_IN_STEP and not loop.job.resume_from:
        await loop.checkpoints.finish(wait=True)
        loop.events.progress(LAST_WORDS)
        os.kill(os.getpid(), signal.SIGKILL)
