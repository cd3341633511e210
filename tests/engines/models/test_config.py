import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.rollout import Rollout
from reprise.artifacts.recipe.sections.train import Parallel, Train
from reprise.engines.models.config import read_family_config, require_tensors
from reprise.engines.models.layouts import require_batch, require_layout


@pytest.fixture
def model(tiny_models, tmp_path):
    return shutil.copytree(tiny_models / "qwen3", tmp_path / "model")


def config_with(model, **changes):
    config = json.loads((model / "config.json").read_text()) | changes
    (model / "config.json").write_text(json.dumps(config))
    return read_family_config(model)


def test_the_rope_base_is_found_in_both_places_and_never_guessed(model):
    assert read_family_config(model).rope.base == 500
    with pytest.raises(InputError, match="has no 'rope_theta'"):
        config_with(model, rope_parameters=None)
    assert config_with(model, rope_theta=1e6).rope.base == 1e6


@pytest.mark.parametrize(("window", "context"), [(None, 32768), (4096, 4096), (65536, 32768)])
def test_mistrals_context_ends_at_its_sliding_window(model, window, context):
    changes = {"model_type": "mistral", "sliding_window": window, "max_position_embeddings": 32768}
    assert config_with(model, **changes).max_positions == context


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "train.backend=fsdp, or use a model of one of these: llama, qwen2, qwen3, qwen3_moe"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope scaling of the kind dynamic"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "attention_factor": 1}}, "rope option attention_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "dense layers and layers of experts"),
        ({"model_type": "qwen3_moe"}, "tying the embedding"),
        ({"model_type": "qwen3_moe", "tie_word_embeddings": False}, "has no 'num_experts'"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers is '2'"),
        ({"use_sliding_window": True}, "sliding-window"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"model_type": "mistral", "attention_bias": True}, "attention_bias"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window is 0"),
    ],
)
def test_what_would_be_ignored_is_refused(model, changes, message):
    with pytest.raises(InputError, match=message):
        config_with(model, **changes)


@pytest.mark.parametrize(
    ("name", "layout", "message"),
    [
        ("qwen3", {"tensor": 4}, "2 key-value heads.*nearest that does is 2"),
        ("qwen2", {"pipeline": 5}, "4 layers.*nearest that does is 4"),
        ("qwen3", {"tensor": 2, "context": 4}, "2 attention heads of each tensor rank.*nearest that does is 2"),
        ("qwen3", {"expert": 2}, "has no experts. Set it to 1"),
        ("moe", {"expert": 8}, "4 experts.*nearest that does is 4"),
        ("moe", {"expert": 4, "data": 2, "pipeline": 2}, "2 ranks of a pipeline stage.*nearest that does is 2"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(tiny_models, name, layout, message):
    with pytest.raises(InputError, match=message):
        require_layout(read_family_config(tiny_models / name), Parallel(**layout))


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"parallel": {"data": 4}}, "6 responses of an update.*`train.parallel.data` to 3 or `rollout.prompts` to 2"),
        ({"parallel": {"expert": 4}}, "is 4, .*set `rollout.prompts` to 2"),
        ({"updates_per_step": 4}, "6 responses of a step.*nearest that does is 3"),
        ({"updates_per_step": 2, "parallel": {"data": 2}}, "3 responses of an update"),
    ],
)
def test_a_batch_that_does_not_divide_is_refused(train, message):
    with pytest.raises(InputError, match=message):
        require_batch(Train(**train), Rollout(prompts=3, samples=2))


def test_experts_get_as_many_copies_as_they_need():
    layouts = [{"expert": 8}, {"expert": 8, "tensor": 4}, {"expert": 2, "tensor": 2, "context": 2, "pipeline": 2}]
    assert [(Parallel(**each).copies, Parallel(**each).ranks) for each in layouts] == [(8, 8), (2, 8), (1, 8)]


@pytest.mark.parametrize(
    ("name", "tensor", "problem"),
    [
        ("lm_head.weight", np.zeros((101, 64), np.float32), "differs from the embedding"),
        ("model.norm.weight", np.zeros(64, np.int8), "is not in float32"),
        ("model.layers.1.self_attn.q_norm.weight", None, "is missing"),
        ("model.layers.2.mlp.up_proj.weight", np.zeros(1), "has no place"),
        ("model.embed_tokens.weight", np.zeros((128, 64)), r"has shape \(128, 64\)"),
    ],
)
def test_a_tensor_that_does_not_match_is_named(model, name, tensor, problem):
    require_tensors(model)
    tensors = load_file(model / "model.safetensors") | {name: tensor}
    save_file({key: value for key, value in tensors.items() if value is not None}, model / "model.safetensors")
    with pytest.raises(InputError, match=f"{name} {problem}"):
        require_tensors(model)


def test_an_expert_under_another_name_is_not_dropped(tiny_models, tmp_path):
    model = shutil.copytree(tiny_models / "moe", tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    tensors["model.layers.1.mlp.experts.3.w1.weight"] = tensors.pop("model.layers.1.mlp.experts.3.gate_proj.weight")
    save_file(tensors, model / "model.safetensors")
    with pytest.raises(InputError, match=r"experts\.3\.gate_proj\.weight is missing"):
        require_tensors(model)
