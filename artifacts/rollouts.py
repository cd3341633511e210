"""Answers that a model gave, with their rewards: the trainer's batch, and the stored record of it."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

SCHEMA = pa.schema(
    {
        "group": pa.int32(),
        "row": pa.int64(),
        "prompt": pa.string(),
        "response": pa.string(),
        "answer": pa.string(),
        "reward": pa.float32(),
        "cut_off": pa.bool_(),
        "prompt_ids": pa.list_(pa.int32()),
        "response_ids": pa.list_(pa.int32()),
        "logprobs": pa.list_(pa.float32()),
        "versions": pa.list_(pa.int32()),
    }
)


@dataclass(frozen=True)
class Sample:
    group: int
    """Samples of one group answer the same prompt."""
    row: int
    prompt: str
    response: str
    answer: str
    reward: float
    cut_off: bool
    prompt_ids: list[int]
    response_ids: list[int]
    logprobs: list[float]
    """The generator's log-probability of each response token, at the sampling temperature."""
    versions: list[int]
    """For each response token, the number of steps that the weights which produced it had been trained for."""


def to_table(samples: Sequence[Sample]) -> pa.Table:
    return pa.Table.from_pylist([vars(sample) for sample in samples], SCHEMA)


def from_table(table: pa.Table) -> list[Sample]:
    return [Sample(**row) for row in table.to_pylist()]
