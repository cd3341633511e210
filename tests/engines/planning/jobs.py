"""Recipes for models of which there is only a config."""

import json

from reprise.artifacts.recipe.load import build_recipe
from reprise.engines.planning.job import Job
from tests.tasks.test_shipped_recipes import DENSE, MODELS, QWEN3, SPARSE

TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "in_channels": 3, "patch_size": 16}
TOWER |= {"num_position_embeddings": 2304, "spatial_merge_size": 2, "temporal_patch_size": 2}


def _whole(config, **more):
    text = config["text_config"] | more
    return config | {"text_config": text, "vision_config": TOWER | {"out_hidden_size": text["hidden_size"]}}


HYBRID = _whole(MODELS["qwen3.5-27b-grpo"])
SPARSE_HYBRID = _whole(MODELS["qwen3.5-35b-a3b-grpo"], shared_expert_intermediate_size=512)
UNKNOWN = {"model_type": "gpt2", "n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 256, "vocab_size": 101}
CONFIGS = {"4b": QWEN3 | DENSE, "30b": QWEN3 | SPARSE, "27b": HYBRID, "35b": SPARSE_HYBRID, "unknown": UNKNOWN}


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
