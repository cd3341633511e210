import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.schema import Parallel
from reprise.engines.models.shape import ModelShape
from reprise.engines.models.weight_map import require_mapped_tensors


@pytest.fixture
def model(tiny_models, tmp_path):
    return shutil.copytree(tiny_models / "qwen3", tmp_path / "model")


def shape_with(model, **changes):
    config = json.loads((model / "config.json").read_text()) | changes
    (model / "config.json").write_text(json.dumps(config))
    return ModelShape.read(model)


def test_the_rope_base_is_found_in_both_places_and_never_guessed(model):
    assert ModelShape.read(model).rope_base == 500
    with pytest.raises(InputError, match="has no 'rope_theta'"):
        shape_with(model, rope_parameters=None)
    assert shape_with(model, rope_theta=1e6).rope_base == 1e6


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "one of these: llama, qwen2, qwen3"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1}}, r"rope scaling \(yarn\)"),
        ({"use_sliding_window": True}, "sliding-window"),
        ({"hidden_act": "gelu"}, "gelu"),
    ],
)
def test_what_would_be_ignored_is_refused(model, changes, message):
    with pytest.raises(InputError, match=message):
        shape_with(model, **changes)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"tensor": 4}, "2 key-value heads.*nearest that does is 2"),
        ({"pipeline": 3}, "2 layers.*nearest that does is 2"),
        ({"context": 2}, "Set it to 1"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(model, layout, message):
    with pytest.raises(InputError, match=message):
        ModelShape.read(model).require_layout(Parallel(**layout))


@pytest.mark.parametrize(
    ("name", "tensor", "problem"),
    [
        ("model.layers.1.self_attn.q_norm.weight", None, "is missing"),
        ("model.layers.2.mlp.up_proj.weight", np.zeros(1), "has no place"),
        ("model.embed_tokens.weight", np.zeros((128, 64)), r"has shape \(128, 64\)"),
    ],
)
def test_a_tensor_that_does_not_match_is_named(model, name, tensor, problem):
    require_mapped_tensors(model)
    tensors = load_file(model / "model.safetensors") | {name: tensor}
    save_file({key: value for key, value in tensors.items() if value is not None}, model / "model.safetensors")
    with pytest.raises(InputError, match=f"{name} {problem}"):
        require_mapped_tensors(model)
