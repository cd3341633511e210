"""Experts, linear attention, images and tensor ranks on a real vLLM, with the weights that real trainers send it."""

import asyncio

import pytest
import torch
import transformers

from reprise.engines.inference.base import GeneratorSettings, Sampling
from reprise.engines.inference.router import Replica
from reprise.engines.orchestrator.weight_sync import WeightSync
from reprise.engines.sync.plan import Lanes
from tests import reference, tiny_models
from tests.engines.inference.serving import serving
from tests.engines.inference.test_hybrid_models import PROMPTS, assert_sees_as_transformers
from tests.engines.trainers.batches import FSDP, TEXT, make_batches
from tests.engines.trainers.image_prompts import ImagePrompts
from tests.engines.trainers.ranks import Ranks

pytestmark = pytest.mark.slow

# Its kernels for CPUs take only some widths.
WIDE = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
EXPERTS = tiny_models.EXPERTS | {"moe_intermediate_size": 64}
ROPE = tiny_models.OF_VL["rope_parameters"] | {"mrope_section": [8, 4, 4]}
CONFIGS = {
    "moe": transformers.Qwen3MoeConfig(**tiny_models.SHAPE, **EXPERTS, norm_topk_prob=True, head_dim=32),
    "qwen3-vl": transformers.Qwen3VLConfig(
        text_config=tiny_models.OF_VL | {"head_dim": 32, "rope_parameters": ROPE}, **tiny_models.DEEP_STACK
    ),
    "qwen3.5": transformers.Qwen3_5Config(text_config=tiny_models.HYBRID | WIDE, **tiny_models.SEEING),
    "qwen3.5-moe": transformers.Qwen3_5MoeConfig(
        text_config=tiny_models.HYBRID_EXPERTS | WIDE | EXPERTS | {"shared_expert_intermediate_size": 32},
        **tiny_models.SEEING,
    ),
}


def error_from(model, responses):
    """The mean difference from a model's log-probabilities."""
    return torch.cat([(logprobs - scores(model, *asked)).abs() for *asked, logprobs in responses]).mean()


@torch.no_grad()
def scores(model, prompt, tokens):
    return reference.logprobs(model, prompt, tokens, 0.8).float()


async def assert_generates_as(generator, folder, precision, not_as=None):
    asked = [(prompt, seed) for prompt in PROMPTS for seed in range(4)]
    found = await asyncio.gather(*(generator.complete(prompt, Sampling(12, 0.8, ()), seed) for prompt, seed in asked))
    responses = [
        (prompt, each.token_ids, torch.tensor(each.logprobs)) for (prompt, _), each in zip(asked, found, strict=True)
    ]
    model, bound = reference.load(folder), 1e-5
    if precision == "bfloat16":  # twice the error that transformers has with it
        rounded = reference.load(folder).bfloat16()
        bound = 2 * error_from(
            model, [(prompt, tokens, scores(rounded, prompt, tokens)) for prompt, tokens, _ in responses]
        )
    assert error_from(model, responses) < bound
    assert not_as is None or error_from(reference.load(not_as), responses) > bound


@pytest.mark.parametrize(
    ("name", "precision", "ranks_of_vllm", "trainer"),
    [
        ("moe", "float32", 2, {"tensor": 2}),
        ("qwen3-vl", "float32", 1, FSDP),
        ("qwen3.5", "bfloat16", 1, FSDP),
        ("qwen3.5-moe", "bfloat16", 1, FSDP),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_generates_as_transformers_does_before_and_after_an_update(
    tmp_path, name, precision, ranks_of_vllm, trainer
):
    tiny_models.save_all(tmp_path, {name: CONFIGS[name]})
    folder = tmp_path / name

    async def train_once(generator, ranks):
        sync = WeightSync(ranks, Lanes(ranks.size, [ranks_of_vllm]), None, TEXT, precision, print)
        await sync.open(version=0)
        await sync.admit(replica := Replica("vLLM", ranks_of_vllm, generator))
        assert not replica.is_lost, replica.failure.result()
        await assert_generates_as(generator, folder, precision)
        if name == "qwen3-vl":
            await assert_sees_as_transformers(generator, ImagePrompts(folder, tmp_path))
        ranks.train(make_batches(folder, 1))
        await sync.update_weights(version=1)
        ranks("export", tmp_path / "trained")
        await assert_generates_as(generator, tmp_path / "trained", precision, not_as=folder)
        await generator.load(folder, version=2)
        await assert_generates_as(generator, folder, precision, not_as=tmp_path / "trained")

    log = tmp_path / "server.log"
    settings = GeneratorSettings(
        folder, "cpu", precision, 200, 4096, 2, 240, log, ranks_of_vllm, 12, starts_empty=True, backend="vllm"
    )
    with serving(settings) as ready, Ranks(folder, precision, **trainer) as ranks:
        asyncio.run(train_once(ready(), ranks))
