"""The client around a pause, with replies that a real server gives only by chance, and a replica's ports."""

import asyncio
import base64
import json
import socket
from array import array
from pathlib import Path

import httpx
import pytest

from reprise.artifacts.errors import EngineError
from reprise.engines.inference.base import GeneratorSettings, Sampling
from reprise.engines.inference.sglang.client import SglangGenerator
from reprise.engines.inference.sglang.server import reserved_block


def reply(tokens, ending, version="0", **more):
    meta = {**more, "finish_reason": {"type": ending}, "weight_version": version}
    return {"meta_info": {**meta, "output_token_logprobs": [[-0.5, token, None] for token in tokens]}}


def served_by(serve, model=Path()):
    settings = GeneratorSettings(model, "cpu", "float32", 8, 8, 1, 2, Path("log"))
    return SglangGenerator("http://127.0.0.1", settings, httpx.MockTransport(serve))


def generate(replies, pause=True, aborts_needed=1, with_experts=False):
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
        generator = served_by(serve)
        generating = asyncio.create_task(generator.complete([9], Sampling(3, 1.0, (2,), with_experts=with_experts), 0))
        await asyncio.sleep(0)
        if pause:
            await generator.begin_update()
            assert len(asked) == 1
            await generator.end_update()
        return await generating

    return asyncio.run(run()), asked


def test_a_response_goes_on_where_a_late_abort_stopped_it():
    completion, asked = generate([reply([5], "abort"), reply([6, 7], "length", "1")], aborts_needed=2)
    assert asked == [([9], 3), ([9], 0), ([9, 5], 2)]
    assert ([*completion.token_ids], [*completion.versions], completion.cut_off) == ([5, 6, 7], [0, 1, 1], True)


@pytest.mark.parametrize(
    ("tokens", "ending", "cut_off"),
    [([5, 2], "abort", False), ([5, 6, 7], "abort", True), ([5, 6, 2], "length", False)],
)
def test_a_response_that_ends_in_the_pass_of_an_abort_is_finished(tokens, ending, cut_off):
    completion, _ = generate([reply(tokens, ending)])
    assert ([*completion.token_ids], completion.cut_off) == (tokens, cut_off)


def test_the_experts_of_such_a_response_are_asked_for_afterwards():
    chosen = base64.b64encode(array("i", [3, 1]).tobytes()).decode()
    completion, asked = generate(
        [reply([5, 2], "abort"), reply([8], "length", routed_experts=chosen)], with_experts=True
    )
    assert (asked[-1], [*completion.token_ids], completion.experts) == (
        ([9, 5], 1),
        [5, 2],
        array("h", [3, 1]).tobytes(),
    )
    with pytest.raises(EngineError, match="did not return the routed experts"):
        generate([reply([5, 2], "stop")], pause=False, with_experts=True)


def test_a_server_that_makes_other_tokens_of_an_image_is_an_error(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_vl", "vision_start_token_id": 6, "image_token_id": 7}')
    generator = served_by(lambda _: httpx.Response(200, json=reply([], "length", prompt_tokens=4)), tmp_path)
    with pytest.raises(EngineError, match="made 4 tokens of a prompt with images that has 5"):
        asyncio.run(generator.prefill([6, 7, 7, 7, 9], "a.png"))


def test_an_abort_that_nobody_asked_for_is_an_error():
    with pytest.raises(EngineError, match="did not finish a request"):
        generate([reply([5], "abort")], pause=False)


def test_a_server_that_keeps_its_requests_fails_the_pause():
    with pytest.raises(EngineError, match="did not hand back its requests in 2 s"):
        generate([], aborts_needed=1000)


def test_a_block_of_ports_avoids_other_replicas_and_listeners():
    with reserved_block() as first, reserved_block() as second:
        assert abs(second - first) >= 16
    with socket.create_server(("127.0.0.1", first + 13)), reserved_block() as third:
        assert third != first
