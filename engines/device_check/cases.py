"""What the device check trains: its models, their recipes and their batches. Needs no torch."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reprise.artifacts.data.tokens.prompts import Prompt
from reprise.artifacts.files.documents import Document
from reprise.artifacts.formats.rollouts import Sample
from reprise.artifacts.recipe.load import build_recipe
from reprise.artifacts.recipe.schema import Recipe
from reprise.engines.accelerators import find_accelerator
from reprise.engines.models.config import read_model_config

DENSE, SPARSE = "dense", "MoE"
CASES = (DENSE, SPARSE)
PACKAGES = "packages.txt"
_EXAMPLES, _EXAMPLE_TOKENS = 4, 96


@dataclass(frozen=True)
class Size:
    hidden: int
    layers: int
    vocabulary: int
    response_tokens: int


# Large enough to keep a device busy, and small enough for one of 24 GiB.
_ON_A_DEVICE = Size(hidden=2048, layers=6, vocabulary=32768, response_tokens=1984)
_ON_A_HOST = Size(hidden=256, layers=2, vocabulary=2048, response_tokens=112)


class Expected(Document):
    """What transformers finds on the host, in float32."""

    logprobs: list[float]
    """Of the first example."""
    loss: float
    grad_norm: float
    loss_after: float
    """After one update."""


def settings_of(case: str, folder: Path, overrides: Sequence[str]) -> tuple[Recipe, dict[str, Any]]:
    """The case's recipe, and its model's config.json. The model's folder is `folder / case`."""
    unread = {"data": {"train": {"path": "unused"}}, "eval": {"sets": [{"path": "unused"}]}}
    settings = {"model": {"path": str(folder / case)}, **unread}
    accelerator = find_accelerator(build_recipe(settings, overrides, folder).pool.accelerator)
    size = _ON_A_DEVICE if accelerator.visible_devices_variable else _ON_A_HOST
    own = [
        f"data.max_prompt_tokens={size.response_tokens // 8}",
        f"rollout.max_new_tokens={size.response_tokens}",
        "rollout.prompts=4",
        "rollout.samples=4",
        "rollout.concurrency=8",
        "placement.colocate=true",
        f"rollout.sync={'broadcast' if accelerator.has_ipc else 'disk'}",
        f"train.micro_batch_tokens={size.response_tokens * 9 // 2}",
        # Large enough to show in bfloat16.
        f"train.optimizer.learning_rate={0.2 / size.hidden}",
        "train.optimizer.weight_decay=0",
        *(["train.recompute=full", "train.offload_optimizer=true"] if case == SPARSE else []),
    ]
    return build_recipe(settings, [*own, *overrides], folder), _config(case, size)


def _config(case: str, size: Size) -> dict[str, Any]:
    config = {
        "model_type": "qwen3",
        "hidden_size": size.hidden,
        "intermediate_size": 3 * size.hidden,
        "num_hidden_layers": size.layers,
        "head_dim": 128,
        "num_attention_heads": size.hidden // 128,
        "num_key_value_heads": size.hidden // 256,
        "vocab_size": size.vocabulary,
        "tie_word_embeddings": False,
    }
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": size.hidden // 2}
    sparse = {"model_type": "qwen3_moe", "num_hidden_layers": 2, "norm_topk_prob": True, **experts}
    return config | sparse if case == SPARSE else config


def examples_for(model: Path) -> list[Prompt]:
    """For SFT. They are short, since the host computes them too, and they share a prompt."""
    tokens = _RandomTokens(model)
    prompt, lengths = tokens(_EXAMPLE_TOKENS // 4), [_EXAMPLE_TOKENS - 7 * row for row in range(_EXAMPLES)]
    return [
        Prompt(row, "", prompt, "", response_ids=tokens(length), loss_mask=[True] * length)
        for row, length in enumerate(lengths)
    ]


def longest_batch(recipe: Recipe) -> list[Sample]:
    """For RL. Every prompt and response is as long as the recipe allows."""
    tokens, rollout = _RandomTokens(Path(recipe.model.path)), recipe.rollout
    return [
        sample_of(group, number, prompt, tokens(rollout.max_new_tokens), [-8.0] * rollout.max_new_tokens)
        for group, prompt in enumerate([tokens(recipe.data.max_prompt_tokens) for _ in range(rollout.prompts)])
        for number in range(rollout.samples)
    ]


def sample_of(group: int, number: int, prompt: list[int], response: Sequence[int], logprobs: Sequence[float]) -> Sample:
    """Every other response of a group is rewarded."""
    return Sample(group, 0, "", "", "", number % 2, False, prompt, list(response), list(logprobs), versions=[])


class _RandomTokens:
    def __init__(self, model: Path) -> None:
        self._ids, self._random = range(read_model_config(model).vocabulary), random.Random(0)

    def __call__(self, count: int) -> list[int]:
        return self._random.choices(self._ids, k=count)
