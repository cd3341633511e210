"""A KV cache that takes free memory, as on a device, on real servers."""

import asyncio

import pytest
import torch

from reprise.artifacts.errors import EngineError
from reprise.engines.accelerators.cpu.accelerator import Cpu
from reprise.engines.inference.base import GeneratorSettings, Sampling
from tests import reference
from tests.engines.inference.serving import serving

pytestmark = pytest.mark.slow


@pytest.fixture
def settings(tiny_models, tmp_path, monkeypatch):
    monkeypatch.setattr(Cpu, "cache_tokens", None)
    model, log = tiny_models / "qwen3", tmp_path / "log"
    return lambda **own: GeneratorSettings(model, "cpu", "float32", 200, None, 1, 240, log, concurrency=4, **own)


@pytest.mark.parametrize(("backend", "raw"), [("sglang", {}), ("vllm", {"gpu-memory-utilization": "0.1"})])
def test_a_server_sizes_its_cache_and_generates(settings, tiny_models, backend, raw):
    async def generate(ready):
        return await asyncio.gather(*(ready.complete([5, 6, 7], Sampling(190, 1.0, ()), seed) for seed in range(4)))

    with serving(settings(backend=backend, raw=raw)) as wait:
        responses = asyncio.run(generate(wait()))
    with torch.no_grad():
        expected = reference.logprobs(reference.load(tiny_models / "qwen3"), [5, 6, 7], responses[0].token_ids)
    assert max(len(each.token_ids) for each in responses) == 190
    assert reference.largest_difference(responses[0].logprobs, expected) < 1e-4


def test_a_share_that_holds_no_response_is_named(settings):
    with (
        serving(settings(raw={"mem-fraction-static": "0.000001"})) as wait,
        pytest.raises(EngineError, match=r"mem.fraction.static"),
    ):
        wait()
