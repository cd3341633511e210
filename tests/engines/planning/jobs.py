"""Recipes for models of which there is only a config."""

import json

from reprise.artifacts.recipe.load import build_recipe
from reprise.engines.planning.job import Job
from tests.tasks.test_shipped_recipes import DENSE, QWEN3, SPARSE

HYBRID = {
    "model_type": "qwen3_5",
    "text_config": {
        **{"model_type": "qwen3_5_text", "hidden_size": 5120, "intermediate_size": 17408, "vocab_size": 248320},
        **{"num_hidden_layers": 64, "num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256},
        **{"layer_types": [*["linear_attention"] * 3, "full_attention"] * 16, "linear_conv_kernel_dim": 4},
        **{"linear_num_key_heads": 16, "linear_num_value_heads": 48, "max_position_embeddings": 262144},
        **{"linear_key_head_dim": 128, "linear_value_head_dim": 128, "full_attention_interval": 4},
    },
    "vision_config": {
        **{"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "out_hidden_size": 5120, "in_channels": 3},
        **{"num_position_embeddings": 2304, "patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2},
    },
}
UNKNOWN = {"model_type": "gpt2", "n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 256, "vocab_size": 101}
CONFIGS = {"4b": QWEN3 | DENSE, "30b": QWEN3 | SPARSE, "27b": HYBRID, "unknown": UNKNOWN}


def write_configs(folder):
    for name, config in CONFIGS.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
    return folder


def recipe_of(folder, model, overrides=""):
    """On devices of 80 GiB."""
    unread = {"data": {"train": {"path": "rows.jsonl"}}, "eval": {"sets": [{"path": "rows.jsonl"}]}}
    settings = {"model": {"path": model, "precision": "bfloat16"}, "pool": {"accelerator": "cuda"}, **unread}
    return build_recipe(settings, overrides.split(), folder)


def job_of(folder, model, overrides=""):
    return Job.of(recipe_of(folder, model, overrides))
