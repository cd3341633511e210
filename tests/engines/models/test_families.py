"""Every registered family against transformers. A new family is tested here without a change to this file."""

import asyncio
import json
import multiprocessing
from functools import cache

import pytest
import torch
import transformers
from safetensors.torch import load_file

from benchmarks.tensor_memory import estimated_and_measured, recipe_for
from reprise.artifacts.errors import EngineError
from reprise.artifacts.files.model_files import weight_files
from reprise.artifacts.recipe.sections.train import Lora, Parallel
from reprise.engines.conversion.directions import to_hugging_face
from reprise.engines.inference.base import GeneratorSettings
from reprise.engines.inference.router import Replica
from reprise.engines.models.config import read_family_config
from reprise.engines.models.families import FAMILIES
from reprise.engines.models.lora import Adapters
from reprise.engines.models.param_count import count_parameters
from reprise.engines.orchestrator.weight_sync import WeightSync
from reprise.engines.sync.plan import Lanes
from reprise.engines.trainers.megatron.conversion import to_megatron
from tests import reference
from tests.engines.inference.serving import serving
from tests.engines.trainers import papers
from tests.engines.trainers.batches import (
    FSDP,
    READS_GRADIENTS,
    TEXT,
    assert_same_gradients,
    gradients_of,
    make_batches,
)
from tests.engines.trainers.ranks import Ranks
from tests.tiny_models import EXPERTS, SHAPE, YARN, save_all

# What a family's tiny model has beside transformers' defaults, where those leave something untested.
OPTIONS = {"llama": {"attention_bias": True}, "qwen2": {"tie_word_embeddings": True}}


def tiny_config(model_type, **options):
    """With scaled positions, and with heads whose size does not follow from the hidden size."""
    has_experts = hasattr(transformers.AutoConfig.for_model(model_type), "num_experts_per_tok")
    sizes = YARN | {"head_dim": 32, "pad_token_id": None} | (EXPERTS if has_experts else {})
    sizes["rope_parameters"] = dict(sizes["rope_parameters"])  # transformers adds its defaults in place
    return transformers.AutoConfig.for_model(model_type, **sizes | options)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    save_all(folder := tmp_path_factory.mktemp("families"), {x: tiny_config(x, **OPTIONS.get(x, {})) for x in FAMILIES})
    return folder


@cache
def expected_of(folder):
    (batch,), model = make_batches(folder, 1), reference.load(folder)
    return batch, reference.logprobs(model, TEXT[:1], TEXT[1:]), reference.gradients(model, papers.grpo(model, batch))


def assert_computes_as_transformers(ranks, folder):
    batch, logprobs, gradients = expected_of(folder)
    error = reference.largest_difference(ranks("logprobs", TEXT), logprobs)
    print(f"log-probability error {error:.1e}")
    assert error < 1e-4
    assert_same_gradients(gradients_of(ranks, folder, batch)[0], gradients)


@pytest.mark.parametrize("family", FAMILIES)
def test_megatron_computes_it_with_tensor_and_pipeline_parallelism_from_a_converted_checkpoint(
    models, tmp_path, family
):
    to_megatron(models / family, tmp_path, Parallel(tensor=2))
    with Ranks(models / family, optimizer=READS_GRADIENTS, tensor=2, pipeline=2, micro_batch_tokens=40) as ranks:
        ranks("load_as_megatron_does", tmp_path)
        assert_computes_as_transformers(ranks, models / family)


@pytest.mark.parametrize(
    "options",
    [
        FSDP,
        pytest.param({"context": 2, "recompute": "full", "overlap_gather": True}, marks=pytest.mark.slow),
        pytest.param({"recompute": "selective", "raw": {"bias_activation_fusion": "true"}}, marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.parametrize("family", FAMILIES)
def test_other_ways_of_training_compute_it_too(models, family, options):
    with Ranks(models / family, optimizer=READS_GRADIENTS, **options) as ranks:
        assert_computes_as_transformers(ranks, models / family)


@pytest.mark.parametrize("family", FAMILIES)
def test_conversion_there_and_back_keeps_every_bit(models, tmp_path, family):
    to_megatron(models / family, tmp_path / "megatron", Parallel(tensor=2))
    to_hugging_face(tmp_path / "megatron", tmp_path / "back")
    back, original = (load_file(*weight_files(folder)) for folder in (tmp_path / "back", models / family))
    torch.testing.assert_close(back, original, rtol=0, atol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_full_size_model_of_transformers_defaults_is_counted_and_mapped(tmp_path, family):
    """Its config has only the keys that are never guessed, so the family's defaults must be transformers'."""
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=2)
    written = {key: value for key, value in config.to_dict().items() if key not in FAMILIES[family].defaults}
    written["rope_parameters"] = {key: config.rope_parameters[key] for key in ("rope_type", "rope_theta")}
    (tmp_path / "config.json").write_text(json.dumps(written))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)

    ours, counted, whole = read_family_config(tmp_path), count_parameters(tmp_path), model.num_parameters()
    shapes = {name: tuple(each.shape) for name, each in reference.as_stored(model.named_parameters()).items()}
    assert {name: shape for weight in ours.weight_map() for name, shape in weight.parts.items()} == shapes
    assert len(ours.rope.frequency_scales) == len(model.model.rotary_emb.inv_freq)
    assert ours.sliding_window == getattr(config, "sliding_window", None)
    assert counted.parameters == whole
    Adapters(model, lora := Lora(rank=3))
    assert sum(layer.adapters(lora) for layer in counted.layers) == model.num_parameters() - whole


@pytest.mark.parametrize("options", [{}, FSDP], ids=str)
def test_a_sliding_window_is_the_context_and_a_longer_sequence_is_refused(tmp_path, options):
    save_all(tmp_path, {"model": tiny_config("mistral", sliding_window=len(TEXT))})
    folder, model = tmp_path / "model", reference.load(tmp_path / "model")
    assert read_family_config(folder).max_positions == len(TEXT) < SHAPE["max_position_embeddings"]
    with Ranks(folder, **options) as ranks:
        ours = ranks("logprobs", TEXT)
        with pytest.raises(EngineError, match=f"{len(TEXT) + 1} tokens, but the model's sliding window is {len(TEXT)}"):
            ranks("logprobs", [*TEXT, 5])
    assert reference.largest_difference(ours, reference.logprobs(model, TEXT[:1], TEXT[1:])) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_plan_is_within_15_percent_of_a_real_ranks_memory(models, family):
    batch = "rollout.prompts=2 rollout.samples=2 data.max_prompt_tokens=33 rollout.max_new_tokens=112"
    recipe = recipe_for(models / family, f"{batch} train.micro_batch_tokens=256")
    ((estimated, measured),) = estimated_and_measured(recipe, multiprocessing.get_context("forkserver"))
    assert estimated == pytest.approx(measured, rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_sglang_takes_the_trained_weights_and_agrees(models, tmp_path, family):
    folder, said = models / family, []
    batch, untrained, _ = expected_of(folder)

    async def train_and_sync(generator, ranks):
        sync = WeightSync(ranks, Lanes(ranks.size, [1]), None, TEXT, "float32", said.append)
        await sync.open(version=0)
        await sync.admit(replica := Replica("The server", 1, generator))
        ranks.train([batch])
        await sync.update_weights(1, checks_all=True)
        assert not replica.is_lost, replica.failure.result()
        return await generator.logprobs(TEXT), ranks("logprobs", TEXT)

    settings = GeneratorSettings(folder, "cpu", "float32", 200, 4096, 2, 240, tmp_path / "log", starts_empty=True)
    with serving(settings) as ready, Ranks(folder, tensor=2) as ranks:
        theirs, ours = asyncio.run(train_and_sync(ready(), ranks))
    print(f"log-probability error {reference.largest_difference(ours, theirs):.1e}", said)
    assert reference.largest_difference(ours, theirs) < 1e-4 < 1e-2 < reference.largest_difference(ours, untrained)
