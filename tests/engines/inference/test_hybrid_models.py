"""Qwen3.5 and Qwen3-VL on a real SGLang, with the weights that a real FSDP trainer sends it."""

import asyncio
from dataclasses import replace

import pytest
import torch

from reprise.engines.inference.base import GeneratorSettings, Sampling
from reprise.engines.inference.router import Replica
from reprise.engines.orchestrator.weight_sync import WeightSync
from reprise.engines.sync.plan import Lanes
from tests import reference
from tests.engines.inference.serving import serving
from tests.engines.trainers.batches import FSDP, TEXT, make_batches
from tests.engines.trainers.image_prompts import ImagePrompts
from tests.engines.trainers.ranks import Ranks
from tests.tiny_models import VOCABULARY

PROMPTS = [TEXT[:2], TEXT, list(range(5, 95))]  # shorter than the convolution, and longer than a chunk of the rule


async def assert_generates_as(generator, model):
    for prompt in PROMPTS:
        await generator.prefill(prompt)
    sampling = Sampling(12, 0.8, (), with_experts=hasattr(model.config.text_config, "num_experts"))
    asked = [(prompt, seed) for prompt in PROMPTS for seed in range(2)]
    responses = await asyncio.gather(*(generator.complete(prompt, sampling, seed) for prompt, seed in asked))
    for (prompt, _), response in zip(asked, responses, strict=True):
        with torch.no_grad():
            expected = reference.logprobs(model, prompt, response.token_ids, 0.8)
        assert reference.largest_difference(response.logprobs, expected) < 1e-4
        if sampling.with_experts:
            logits = model(torch.tensor([[*prompt, *response.token_ids[:-1]]]), output_router_logits=True).router_logits
            theirs = torch.stack(logits, dim=1).topk(2).indices
            ours = torch.frombuffer(bytearray(response.experts), dtype=torch.int16).view(theirs.shape)
            assert torch.equal(ours.sort().values.long(), theirs.sort().values)


async def assert_sees_as_transformers(generator, image_prompts):
    sampling = Sampling(9, 0.8, tuple(range(VOCABULARY, VOCABULARY + 4)))
    for prompt in image_prompts.prompts:
        await generator.prefill(prompt.token_ids, *prompt.images)
    asking = (generator.complete(each.token_ids, sampling, 0, *each.images) for each in image_prompts.prompts)
    for row, response in enumerate(await asyncio.gather(*asking)):
        assert (
            reference.largest_difference(response.logprobs, image_prompts.logprobs(row, response.token_ids, 0.8)) < 1e-4
        )


@pytest.mark.parametrize(
    "name", ["qwen3.5-moe", *(pytest.param(each, marks=pytest.mark.slow) for each in ("qwen3.5", "qwen3-vl"))]
)
def test_it_generates_as_transformers_does_before_and_after_an_update(unmapped_models, tmp_path, name):
    folder = unmapped_models / name

    async def train_once(generator, ranks):
        sync = WeightSync(ranks, Lanes(ranks.size, [1]), None, TEXT, "float32", print)
        await sync.open(version=0)
        await sync.admit(replica := Replica("SGLang", 1, generator))
        assert not replica.is_lost, replica.failure.result()
        await assert_generates_as(generator, reference.load(folder))
        await assert_sees_as_transformers(generator, ImagePrompts(folder, tmp_path))
        ranks.train(make_batches(folder, 1))
        await sync.update_weights(version=1)
        ranks("export", tmp_path / "trained")
        await assert_generates_as(generator, reference.load(tmp_path / "trained"))

    settings = GeneratorSettings(
        folder, "cpu", "float32", 200, 4096, 1, 240, tmp_path / "server.log", starts_empty=True
    )
    with serving(replace(settings, records_experts="moe" in name)) as ready, Ranks(folder, data=2, **FSDP) as ranks:
        asyncio.run(train_once(ready(), ranks))
