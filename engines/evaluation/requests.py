"""What lm-evaluation-harness asks of a model, in token ids, so that the engines can reply without it."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from reprise.artifacts.files.documents import read_table, write_table
from reprise.engines.inference.base import Sampling
from reprise.engines.inference.router import RoutedSession

_IDS = pa.list_(pa.int32())
_REQUESTS = pa.schema({"context": _IDS, "continuation": _IDS, "new_tokens": pa.int64()})
_REPLIES = pa.schema({"group": pa.int64(), "logprob": pa.float64(), "token_ids": _IDS, "cut_off": pa.bool_()})


class Request(NamedTuple):
    context: tuple[int, ...]
    continuation: tuple[int, ...] = ()
    """Its log-probability is asked for."""
    new_tokens: int = 0
    """The length of the greedy answer that is asked for."""


class Reply(NamedTuple):
    logprob: float = 0.0
    token_ids: Sequence[int] = ()
    cut_off: bool = False


def write_requests(requests: Sequence[Request], path: Path) -> None:
    write_table(pa.Table.from_pylist([each._asdict() for each in requests], _REQUESTS), path)


def read_requests(path: Path) -> list[Request]:
    rows = read_table(path).to_pylist()
    return [Request(tuple(row["context"]), tuple(row["continuation"]), row["new_tokens"]) for row in rows]


def read_replies(path: Path) -> list[Reply]:
    return [Reply(**row) for row in read_table(path).select(Reply._fields).to_pylist()]


async def reply_to(request: Request, number: int, seat: RoutedSession, stop_ids: tuple[int, ...]) -> pa.Table:
    reply = Reply()
    if request.continuation:
        logprobs = await seat.logprobs([*request.context, *request.continuation])
        reply = Reply(math.fsum(logprobs[-len(request.continuation) :]))
    if request.new_tokens:
        answer = await seat.complete(request.context, Sampling(request.new_tokens, 0, stop_ids), seed=0)
        reply = Reply(reply.logprob, answer.token_ids, answer.cut_off and not request.continuation)
    seat.finish_response()
    return pa.Table.from_pylist([{"group": number, **reply._asdict()}], _REPLIES)
