"""The plan against transformers' own models, and against the tensors of real ranks."""

import multiprocessing

import pytest
import torch

from benchmarks.tensor_memory import estimated_and_measured, recipe_for
from reprise.artifacts.recipe.sections.train import Lora
from reprise.engines.models.hugging_face import model_class
from reprise.engines.models.lora import Adapters
from reprise.engines.models.param_count import UncountableError, count_parameters
from tests.engines.trainers import ranks  # noqa: F401 (it has forked processes start with the engines imported)
from tests.tiny_models import WITHOUT_A_WEIGHT_MAP

SFT = "algorithm.name=sft train.batch_size=4 data.max_response_tokens=96"
UNKNOWN = ("gemma2", "gpt2")
KNOWN = {name: config for name, config in WITHOUT_A_WEIGHT_MAP.items() if name not in UNKNOWN}


@pytest.mark.parametrize("name", KNOWN)
def test_counts_what_transformers_builds(name, tmp_path):
    """The families are counted in test_families.py."""
    KNOWN[name].save_pretrained(tmp_path)
    with torch.device("meta"):
        model = model_class(KNOWN[name]).from_config(KNOWN[name])
    param_count, whole = count_parameters(tmp_path), model.num_parameters()
    assert param_count.parameters == whole
    Adapters(model, lora := Lora(rank=3))
    assert sum(layer.adapters(lora) for layer in param_count.layers) == model.num_parameters() - whole


@pytest.mark.parametrize("name", UNKNOWN)
def test_leaves_the_others_uncounted(name, tmp_path):
    WITHOUT_A_WEIGHT_MAP[name].save_pretrained(tmp_path)
    with pytest.raises(UncountableError, match=name):
        count_parameters(tmp_path)


@pytest.mark.parametrize("layout", ["train.parallel.pipeline=2", "train.backend=fsdp train.recompute=full", SFT])
def test_is_within_15_percent_of_real_ranks(layout, tiny_models):
    batch = "rollout.prompts=2 rollout.samples=2 data.max_prompt_tokens=33 rollout.max_new_tokens=112"
    recipe = recipe_for(tiny_models / "qwen3", f"{batch} train.micro_batch_tokens=256 {layout}")
    for estimated, measured in estimated_and_measured(recipe, multiprocessing.get_context("forkserver")):
        assert estimated == pytest.approx(measured, rel=0.15)
