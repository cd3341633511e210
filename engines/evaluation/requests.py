"""What lm-evaluation-harness asks of a model, in token ids, so that the engines can run it without the harness."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from reprise.artifacts.files.documents import read_table, write_table
from reprise.engines.inference.base import Generator, Sampling

_IDS = pa.list_(pa.int32())
_REQUESTS = pa.schema({"context": _IDS, "continuation": _IDS, "new_tokens": pa.int64()})
_RESULTS = pa.schema({"group": pa.int64(), "logprob": pa.float64(), "token_ids": _IDS, "cut_off": pa.bool_()})


class HarnessRequest(NamedTuple):
    context: tuple[int, ...]
    continuation: tuple[int, ...] = ()
    """Its log-probability is asked for."""
    new_tokens: int = 0
    """The length of the greedy response that is asked for."""


class HarnessResult(NamedTuple):
    logprob: float = 0.0
    token_ids: Sequence[int] = ()
    cut_off: bool = False


def write_requests(requests: Sequence[HarnessRequest], path: Path) -> None:
    write_table(pa.Table.from_pylist([each._asdict() for each in requests], _REQUESTS), path)


def read_requests(path: Path) -> list[HarnessRequest]:
    rows = read_table(path).to_pylist()
    return [HarnessRequest(tuple(row["context"]), tuple(row["continuation"]), row["new_tokens"]) for row in rows]


def read_harness_results(path: Path) -> list[HarnessResult]:
    return [HarnessResult(**row) for row in read_table(path).select(HarnessResult._fields).to_pylist()]


async def run_request(
    request: HarnessRequest, number: int, stop_ids: tuple[int, ...], generator: Generator
) -> pa.Table:
    result = HarnessResult()
    if request.continuation:
        logprobs = await generator.logprobs([*request.context, *request.continuation])
        result = HarnessResult(math.fsum(logprobs[-len(request.continuation) :]))
    if request.new_tokens:
        completion = await generator.complete(request.context, Sampling(request.new_tokens, 0, stop_ids), seed=0)
        result = HarnessResult(result.logprob, completion.token_ids, completion.cut_off and not request.continuation)
    return pa.Table.from_pylist([{"group": number, **result._asdict()}], _RESULTS)
