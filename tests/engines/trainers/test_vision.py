"""Batches that mix rows with and without images, against transformers with its own processor."""

import random

import pytest
import torch

from reprise.artifacts.formats.rollouts import Sample
from reprise.engines.models.probes import TOLERANCES
from tests.engines.trainers import papers
from tests.engines.trainers.batches import (
    FSDP,
    assert_same_gradients,
    trainers_gradients,
)
from tests.engines.trainers.image_prompts import ImagePrompts
from tests.engines.trainers.layouts import slow
from tests.engines.trainers.ranks import TEMPERATURE, Ranks


def scored_batch(image_prompts):
    source, batch, scores = random.Random(0), [], []
    for prompt in image_prompts.prompts:
        for reward in (0, 1):
            ids = source.choices(range(100), k=source.randint(1, 9))
            scores.append(image_prompts.logprobs(prompt.row, ids, TEMPERATURE))
            recorded = prompt.token_ids, ids, scores[-1].tolist(), [0] * len(ids)
            batch.append(Sample(prompt.row, prompt.row, "", "", "", reward, False, *recorded, images=prompt.images))
    return batch, scores


@pytest.mark.parametrize(
    ("name", "options"), [slow("qwen3.5-moe", {"lora": {"rank": 2}}), ("qwen3-vl", {"freeze_vision": False})], ids=str
)
def test_bfloat16_stays_within_the_probes_tolerance(unmapped_models, tmp_path, name, options):
    batch, _ = scored_batch(ImagePrompts(unmapped_models / name, tmp_path))
    with Ranks(unmapped_models / name, "bfloat16", **FSDP, **options) as ranks:
        (metrics,) = ranks.train([batch])
    assert 0 < metrics["logprob_gap"] < TOLERANCES["bfloat16"]
    assert metrics["grad_norm"] > 0


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3-vl", {"freeze_vision": False, "context": 2, "micro_batch_tokens": 16}),
        slow("qwen3-vl", {"freeze_vision": False, "data": 2, "context": 2, "micro_batch_tokens": 16}),
        ("qwen3-vl-moe", {"expert": 2, "recompute": "full"}),
        ("qwen3.5", {"freeze_vision": False}),
    ],
    ids=str,
)
def test_gradients_are_those_of_transformers(unmapped_models, tmp_path, name, options):
    batch, scores = scored_batch(image_prompts := ImagePrompts(unmapped_models / name, tmp_path))
    terms = [
        (own - own.detach()).exp() * papers.standard_score(each, batch) for own, each in zip(scores, batch, strict=True)
    ]
    papers.over_sequences(terms).backward()

    ours, metrics = trainers_gradients(unmapped_models / name, batch, **FSDP, **options)
    tower = {name for name in ours if ".visual." in name}
    compared = set(ours)
    if options.get("freeze_vision", True):
        assert all(torch.all(ours[name] == 0) for name in tower)
        compared -= tower
    theirs = {name: each.grad for name, each in image_prompts.model.named_parameters() if name in compared}
    assert_same_gradients({name: ours[name].mT if ".experts." in name else ours[name] for name in compared}, theirs)
    assert metrics["logprob_gap"] < 1e-5
