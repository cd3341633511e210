"""A finished group as the driver holds it: a few numbers for each response, and a handle on the samples.

The tokens stay in Ray's object store. Only the ranks that train them fetch them, and the process that writes them.
"""

from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import pyarrow as pa

from reprise.artifacts.formats.rollouts import Sample, scored, to_table
from reprise.artifacts.report.text import describe_sample
from reprise.engines.system.stored import Stored


class Summary(NamedTuple):
    """A `Sample` without its texts and its tokens."""

    group: int
    row: int
    reward: float | None
    right: bool
    credit: float | None
    cut_off: bool
    error: str | None
    reward_parts: dict[str, float]
    prompt_tokens: int
    response_tokens: int
    written: int
    """How many of those the model wrote."""
    inserted: int
    """As `Sample.inserted_tokens`."""
    first_version: int
    last_version: int
    summed_versions: int

    @classmethod
    def of(cls, sample: Sample) -> "Summary":
        versions = sample.versions or [0]
        return cls(
            group=sample.group,
            row=sample.row,
            reward=None if sample.reward is None else array("f", [sample.reward])[0],  # as it is trained and stored
            right=sample.right,
            credit=sample.credit,
            cut_off=sample.cut_off,
            error=sample.error,
            reward_parts=sample.reward_parts,
            prompt_tokens=len(sample.prompt_ids),
            response_tokens=len(sample.response_ids),
            written=len(sample.logprobs),
            inserted=sample.inserted_tokens,
            first_version=min(versions),
            last_version=max(versions),
            summed_versions=sum(versions),
        )


@dataclass(frozen=True)
class Group:
    responses: list[Summary]
    example: str
    """One of them as a line of a log."""
    table: Stored[pa.Table]
    """The samples, with a row for each of `responses`."""
    replica: str = ""
    """The name of the one that made it, whose node holds the samples."""


def summarise(samples: Sequence[Sample]) -> tuple[list[Summary], str]:
    """A group's `responses` and `example`."""
    return list(map(Summary.of, samples)), describe_sample(vars((scored(samples) or samples)[0]))


def in_groups(samples: Sequence[Sample], store: Callable[[pa.Table], Stored[pa.Table]]) -> list[Group]:
    groups = [list(own) for _, own in groupby(samples, key=lambda sample: sample.group)]
    return [Group(*summarise(own), store(to_table(own))) for own in groups]


def responses_of(groups: Iterable[Group]) -> list[Summary]:
    return [response for group in groups for response in group.responses]


def rewarded(responses: Iterable[Summary]) -> list[Summary]:
    return [response for response in responses if response.reward is not None]
