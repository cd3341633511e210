"""Checks that a model and a batch divide evenly under data, tensor, pipeline, context and expert parallelism."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from reprise.artifacts.errors import InputError
from reprise.engines.models.architecture import ModelConfig

if TYPE_CHECKING:
    from reprise.artifacts.recipe.sections.rollout import RefWorkerPlacement, Rollout
    from reprise.artifacts.recipe.sections.train import Parallel, Train

_VOCABULARY_MULTIPLE = 64


def padded_vocabulary(model: ModelConfig, layout: Parallel) -> int:
    return model.vocabulary + -model.vocabulary % (_VOCABULARY_MULTIPLE * layout.tensor)


def expert_tensor_ranks(layout: Parallel) -> int:
    """Experts are small, so with expert parallelism each stays whole.

    Without it they must be cut like the other layers: Megatron would not sum the gradients of their copies.
    """
    return 1 if layout.expert > 1 else layout.tensor


def require_layout(model: ModelConfig, layout: Parallel, prefix: str = "train.parallel.") -> None:
    """`prefix` is how the user spells these settings."""

    def require(key: str, sizes: dict[str, int]) -> None:
        _require_divisor(prefix + key, getattr(layout, key), sizes)

    cut_by_tensor = {"key-value heads": model.kv_heads}
    if layout.expert == 1:
        cut_by_tensor["feed-forward units"] = model.intermediate
    require("tensor", cut_by_tensor)
    require("pipeline", {"layers": model.layers})
    require("context", {"attention heads of each tensor rank": model.heads // layout.tensor})
    if model.experts:
        stage = {"ranks of a pipeline stage": layout.ranks // layout.pipeline} if layout.data else {}
        require("expert", {"experts": model.experts.count, **stage})
    elif layout.expert > 1:
        raise InputError(f"`{prefix}expert` is {layout.expert}, but the model has no experts. Set it to 1.")


def require_replicas(model: ModelConfig, rollout: Rollout) -> None:
    """SGLang copies key-value heads where there are more ranks than heads, and Megatron does not."""

    def fits(ranks: int) -> bool:
        shares_heads = model.kv_heads % ranks == 0 or ranks % model.kv_heads == 0
        return shares_heads and model.heads % ranks == 0 and model.intermediate % ranks == 0

    for size in rollout.tensor:
        if not fits(size):
            raise InputError(
                f"`rollout.tensor` is {size}, which does not fit the {model.heads} attention heads, {model.kv_heads} "
                f"key-value heads and {model.intermediate} feed-forward units. "
                f"The nearest that does is {_nearest(size, fits, model.heads)}."
            )


def require_worker_devices(worker: RefWorkerPlacement, key: str) -> None:
    """For `placement.reference` and `placement.old_policy`, whose devices must hold whole copies of the model."""
    if worker.model_dump(exclude_defaults=True):
        in_a_copy = worker.tensor * worker.pipeline
        if not worker.devices or worker.devices % in_a_copy:
            raise InputError(f"`{key}.devices` is {worker.devices}. Set it to {in_a_copy}, or to a multiple of that.")


def require_batch(train: Train, rollout: Rollout) -> None:
    """The responses of a step must divide evenly among its updates, and then among the data-parallel ranks."""
    responses = rollout.prompts * rollout.samples
    _require_divisor("train.updates_per_step", train.updates_per_step, {"responses of a step": responses})
    layout, share = train.parallel, responses // train.updates_per_step
    if share % layout.copies == 0:
        return
    parts = layout.copies * train.updates_per_step
    prompts = _nearest(rollout.prompts, lambda prompts: prompts * rollout.samples % parts == 0, rollout.prompts + parts)
    fixes = [f"`rollout.prompts` to {prompts}"]
    in_a_copy = layout.tensor * layout.context
    if data := _nearest(layout.copies, lambda n: share % n == 0 and n * in_a_copy % layout.expert == 0, share):
        fixes.insert(0, f"`train.parallel.data` to {data}")
    raise InputError(
        f"`train.parallel.data` is {layout.copies}, which does not divide the {share} responses of an update. "
        f"The nearest that works: set {' or '.join(fixes)}."
    )


def _require_divisor(key: str, value: int, sizes: dict[str, int]) -> None:
    if (common := math.gcd(*sizes.values())) % value:
        nearest = _nearest(value, lambda n: common % n == 0, common)
        listed = " and the ".join(f"{size} {name}" for name, size in sizes.items())
        raise InputError(f"`{key}` is {value}, which does not divide the {listed}. The nearest that does is {nearest}.")


def _nearest(value: int, works: Callable[[int], bool], most: int) -> int | None:
    return min(filter(works, range(1, most + 1)), key=lambda n: abs(n - value), default=None)
