"""FSDP on MindSpeed-MM's real classes, with the NPU's kernels replaced, against transformers with plain autograd.

MINDSPEED_MM_SOURCES names checkouts of what ascend-fsdp.yaml pins, as MINDSPEED_MM:MINDSPEED.
"""

import os
import shutil
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from reprise.engines.models.probes import TOLERANCES
from tests import reference
from tests.engines.accelerators.without_ascend_mm import SOURCES
from tests.engines.trainers import papers
from tests.engines.trainers.batches import FSDP, TEXT, assert_same_gradients, make_batches, trainers_gradients
from tests.engines.trainers.image_prompts import ImagePrompts
from tests.engines.trainers.ranks import Ranks
from tests.engines.trainers.saving import Saves
from tests.engines.trainers.test_fsdp import (
    assert_moved_alike,
    assert_trains_as_with_plain_autograd,
    trained_and_exported,
)
from tests.engines.trainers.test_vision import scored_batch
from tests.tiny_models import WITHOUT_A_WEIGHT_MAP, save_all

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(SOURCES not in os.environ, reason=f"needs checkouts of MindSpeed-MM and MindSpeed in {SOURCES}"),
]
PLAIN, FUSED = {"role": "MindSpeed-MM"}, {"role": "MindSpeed-MM, fused"}


def gradients_of(model, loss, names):
    loss.backward()
    return {name: each.grad for name, each in model.named_parameters() if name in names and each.grad is not None}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3.5", FUSED | {"context": 2, "recompute": "selective"}),
        ("qwen3.5-moe", FUSED | {"expert": 2, "micro_batch_tokens": 60, "recompute": "full"}),
        ("qwen3.5-moe", PLAIN),
    ],
    ids=str,
)
def test_packed_rows_train_and_export_as_with_plain_autograd(unmapped_models, tmp_path, name, options):
    assert_trains_as_with_plain_autograd(unmapped_models / name, tmp_path, **options)


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe"])
def test_rows_with_images_give_the_gradients_of_transformers(unmapped_models, tmp_path, name):
    batch, scores = scored_batch(image_prompts := ImagePrompts(unmapped_models / name, tmp_path))
    ratios = [(own - own.detach()).exp() for own in scores]
    loss = papers.over_sequences(
        [r * papers.standard_score(each, batch) for r, each in zip(ratios, batch, strict=True)]
    )
    ours, _ = trainers_gradients(unmapped_models / name, batch, freeze_vision=False, **FSDP, **FUSED)
    assert_same_gradients(ours, gradients_of(image_prompts.model, loss, ours))


def test_tokens_go_to_the_generators_experts(unmapped_models):
    folder, chosen = unmapped_models / "qwen3.5-moe", torch.tensor([3, 1])
    (batch,), model = make_batches(folder, 1), reference.load(folder)
    routers = [layer.mlp.gate for layer in model.get_decoder().layers]

    def choose(router, inputs, output):
        shares = (inputs[0] @ router.weight[chosen].T).softmax(1)
        return output[0], shares, chosen.expand(len(shares), -1)

    def recorded(sample):
        choices = chosen.repeat((len(sample.prompt_ids) + len(sample.response_ids) - 1) * len(routers))
        return replace(sample, experts=choices.short().numpy().tobytes())

    with ExitStack() as hooks:
        for router in routers:
            hooks.enter_context(router.register_forward_hook(choose))
        loss = papers.grpo(model, batch)
    ours, _ = trainers_gradients(folder, [*map(recorded, batch)], replay_experts=True, **FSDP, **FUSED)
    theirs = gradients_of(model, loss, ours)
    assert_same_gradients({name: ours[name] for name in ours if ".visual." not in name}, theirs)


def test_adapters_on_tied_embeddings_are_those_that_transformers_class_trains(tmp_path):
    config = type(config := WITHOUT_A_WEIGHT_MAP["qwen3.5"])(**config.to_dict() | {"tie_word_embeddings": True})
    save_all(tmp_path, {"qwen3.5": config})
    batches, options = make_batches(folder := tmp_path / "qwen3.5", 2), {"lora": {"rank": 2, "targets": ["out_proj"]}}
    _, theirs = trained_and_exported(folder, batches, tmp_path / "theirs", **options)
    _, ours = trained_and_exported(folder, batches, tmp_path / "ours", **options, **FUSED)
    model = reference.load(theirs)
    assert model.get_input_embeddings().weight is model.get_output_embeddings().weight
    assert_moved_alike(ours, {name: each for name, each in model.named_parameters() if "out_proj" in name}, folder)


def test_files_that_keep_the_experts_apart_are_read_and_sent_as_they_are(unmapped_models, tmp_path):
    folder = shutil.copytree(unmapped_models / "qwen3.5-moe", tmp_path / "model")
    apart = reference.as_stored(load_file(folder / "model.safetensors").items())
    save_file({name: each.clone() for name, each in apart.items()}, folder / "model.safetensors")
    exact = reference.logprobs(reference.load(unmapped_models / "qwen3.5-moe"), TEXT[:1], TEXT[1:])
    with Ranks(folder, **FSDP, **FUSED) as ranks:
        assert reference.largest_difference(ranks("logprobs", TEXT), exact) < 1e-4
        torch.testing.assert_close(ranks("weights"), apart, rtol=0, atol=0)


def test_a_bfloat16_checkpoint_resumes_bit_for_bit_and_also_on_transformers_class(unmapped_models, tmp_path):
    folder = unmapped_models / "qwen3.5-moe"
    first, second = make_batches(folder, 2)
    with Ranks(folder, "bfloat16", **FSDP, **PLAIN) as ranks:
        assert ranks("package_of_model") == "mindspeed_mm"
        exact = reference.logprobs(reference.load(folder), TEXT[:1], TEXT[1:]).detach()
        assert 0 < (torch.tensor(ranks("logprobs", TEXT)) - exact).abs().mean() < TOLERANCES["bfloat16"]
        ranks.train([first])
        Saves(ranks, folder, tmp_path, "bfloat16").save(1)
        saved, _, unbroken = ranks("weights"), ranks.train([second]), ranks("weights")
    for options, batches, expected in ((PLAIN, [second], unbroken), ({}, [], saved)):
        with Ranks(folder, "bfloat16", **FSDP, **options) as ranks:
            Saves(ranks, folder, tmp_path, "bfloat16").resume()
            ranks.train(batches)
            torch.testing.assert_close(ranks("weights"), expected, rtol=0, atol=0)
