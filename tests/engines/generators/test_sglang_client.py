"""The client around a pause, with replies that a real server gives only by chance, and a replica's ports."""

import asyncio
import json
import socket
from pathlib import Path

import httpx
import pytest

from reprise.artifacts.errors import EngineError
from reprise.engines.generators.base import GeneratorSettings, Sampling
from reprise.engines.generators.sglang.client import SglangGenerator
from reprise.engines.generators.sglang.ports import reserved_block


def reply(tokens, ending, version="0"):
    meta = {"finish_reason": {"type": ending}, "weight_version": version}
    return {"meta_info": {**meta, "output_token_logprobs": [[-0.5, token, None] for token in tokens]}}


def answer(replies, pause=True, aborts_needed=1):
    """The first reply comes once that many aborts have. Gives the completion and the requests for it."""
    asked, aborts, aborted = [], [], asyncio.Event()

    async def serve(request):
        if request.url.path == "/abort_request":
            aborts.append(request)
        if len(aborts) == aborts_needed or not pause:
            aborted.set()
        if request.url.path != "/generate":
            return httpx.Response(200, json={})
        body = json.loads(request.content)
        asked.append((body["input_ids"], body["sampling_params"]["max_new_tokens"]))
        await aborted.wait()
        return httpx.Response(200, json=replies.pop(0) if asked[-1][1] else reply([], "length"))

    async def run():
        generator = SglangGenerator("", GeneratorSettings(Path(), "cpu", "float32", 8, 8, 1, 2, Path("log")))
        generator._http = httpx.AsyncClient(base_url="http://127.0.0.1", transport=httpx.MockTransport(serve))
        answering = asyncio.create_task(generator.complete([9], Sampling(3, 1.0, (2,)), 0))
        await asyncio.sleep(0)
        if pause:
            await generator.begin_update()
            assert len(asked) == 1
            await generator.end_update()
        return await answering

    return asyncio.run(run()), asked


def test_an_answer_goes_on_where_a_late_abort_stopped_it():
    completion, asked = answer([reply([5], "abort"), reply([6, 7], "length", "1")], aborts_needed=2)
    assert asked == [([9], 3), ([9], 0), ([9, 5], 2)]
    assert ([*completion.token_ids], [*completion.versions], completion.cut_off) == ([5, 6, 7], [0, 1, 1], True)


@pytest.mark.parametrize(
    ("tokens", "ending", "cut_off"),
    [([5, 2], "abort", False), ([5, 6, 7], "abort", True), ([5, 6, 2], "length", False)],
)
def test_an_answer_that_ends_in_the_pass_of_an_abort_is_finished(tokens, ending, cut_off):
    completion, _ = answer([reply(tokens, ending)])
    assert ([*completion.token_ids], completion.cut_off) == (tokens, cut_off)


def test_an_abort_that_nobody_asked_for_is_an_error():
    with pytest.raises(EngineError, match="did not finish a request"):
        answer([reply([5], "abort")], pause=False)


def test_a_server_that_keeps_its_requests_fails_the_pause():
    with pytest.raises(EngineError, match="did not hand back its requests in 2 s"):
        answer([], aborts_needed=1000)


def test_a_block_of_ports_avoids_other_replicas_and_listeners():
    with reserved_block() as first, reserved_block() as second:
        assert abs(second - first) >= 16
    with socket.create_server(("127.0.0.1", first + 13)), reserved_block() as third:
        assert third != first
