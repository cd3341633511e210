"""What each back end can train, and how much it stores. Needs no torch."""

import math
from pathlib import Path

from reprise.artifacts.data.tokens.image_processor import image_marks
from reprise.artifacts.errors import InputError
from reprise.artifacts.files.tensor_files import stored_tensors
from reprise.artifacts.formats.checkpoints import BYTES_PER_PARAMETER
from reprise.artifacts.recipe.schema import Lora, Parallel, Precision, Train
from reprise.engines.models.config import ModelConfig, ModelShape, read_model_config
from reprise.engines.models.layouts import require_layout
from reprise.engines.models.weight_map import parameter_count, require_mapped_tensors

_ONLY_ON = {
    "megatron": ("raw", "overlap_reduce", "overlap_gather"),
    "fsdp": ("lora", "offload_weights", "prefetch_layers", "freeze_vision"),
}
_OLDEST_TRANSFORMERS = "5.12"
# No linear layers of the language model, though their tensors are named like those.
_WITHOUT_ADAPTERS = ("embed", "lm_head", ".experts.", ".gate.", "visual", "vision", "mtp.")


def model_config_for(train: Train, model: Path) -> ModelConfig:
    return ModelShape.read(model) if train.backend == "megatron" else read_model_config(model)


def require_settings(train: Train) -> None:
    given = train.model_dump(exclude_defaults=True)
    for backend, keys in _ONLY_ON.items():
        for key in (key for key in keys if given.get(key) not in (None, {}) and backend != train.backend):
            raise InputError(f"`train.{key}` is not for `{train.backend}`. Remove it, or set train.backend={backend}.")
    if not train.lora.rank and train.lora != Lora():
        raise InputError("`train.lora` has no effect. Set its `rank` too.")
    if train.offload_weights and train.offload_optimizer:
        raise InputError("`train.offload_weights` keeps the moments on the host too. Remove `train.offload_optimizer`.")


def require_transformers(train: Train, release: str) -> None:
    if train.backend == "fsdp" and _minor(release) < _minor(_OLDEST_TRANSFORMERS):
        raise InputError(
            f"FSDP needs transformers {_OLDEST_TRANSFORMERS} or later, and the image has {release}. "
            "Set rollout.backend=vllm, whose image for FSDP has it, or train.backend=megatron."
        )


def require_replay(train: Train, model: ModelConfig) -> None:
    if not train.replay_experts:
        return
    if not model.experts or model.unpackable:
        problem = "the model has no experts" if not model.experts else "it is not known how this model chooses them"
        raise InputError(f"`train.replay_experts` is on, but {problem}. Remove it.")
    raw = {name.replace("-", "_"): value for name, value in train.raw.items()}
    if str(raw.get("moe_router_fusion", "false")).lower() != "false":
        raise InputError("A fused router makes its own choice. Remove `train.raw.moe_router_fusion`.")
    if "moe" in raw.get("recompute_modules", ()) and train.parallel.pipeline > 1:
        raise InputError(
            "A pipeline cannot replay experts that it computes again on their own. Set train.recompute=full."
        )


def require_ranks(train: Train, model: ModelConfig, layout: Parallel, prefix: str = "train.parallel.") -> None:
    """`prefix` is how the user spells the layout's settings."""
    if train.backend == "fsdp":
        for key in (key for key in ("tensor", "pipeline") if getattr(layout, key) > 1):
            nearest = f", and set train.parallel.data={layout.ranks // layout.context}" * prefix.startswith("train")
            raise InputError(
                f"`{prefix}{key}` is for Megatron: FSDP shards the weights over all ranks. Remove it{nearest}."
            )
        if model.unpackable and layout.context > 1:
            raise InputError(
                f"`{prefix}context` needs packed rows, but {model.unpackable}. Use `{prefix}data` instead."
            )
        if model.unpackable and train.recompute == "selective":
            raise InputError(f"`selective` needs packed rows, but {model.unpackable}. Set train.recompute=full.")
    require_layout(model, layout, prefix)


def require_tensors(model: Path) -> None:
    """Without a weight map, only the files' headers are read here. transformers is asked when the ranks start."""
    if isinstance(read_model_config(model), ModelShape):
        require_mapped_tensors(model)
    else:
        stored_tensors(model)


def require_trained_parts(train: Train, model: Path) -> None:
    if not train.freeze_vision and (train.lora.rank or not image_marks(model)):
        problem = "adapters leave the model frozen" if train.lora.rank else "the model takes no images"
        raise InputError(f"`train.freeze_vision` has no effect: {problem}. Remove it.")
    if train.lora.rank:
        kinds = sorted({kind for kind, _ in _linear_layers(model)})
        for target in (each for each in train.lora.targets if each not in kinds):
            raise InputError(f"`train.lora.targets` has `{target}`, which is no linear layer. Use: {', '.join(kinds)}.")


def checkpoint_bytes(train: Train, model: Path, precision: Precision) -> int:
    if train.backend == "megatron":
        return parameter_count(ModelShape.read(model)) * BYTES_PER_PARAMETER[precision]
    if lora := train.lora.rank:
        sizes = [lora * sum(shape) for kind, shape in _linear_layers(model) if kind in (train.lora.targets or [kind])]
    else:
        sizes = [
            math.prod(each.shape)
            for name, each in stored_tensors(model).items()
            if not (train.freeze_vision and ".visual." in name)
        ]
    return sum(sizes) * BYTES_PER_PARAMETER["float32"]  # the working copy is not stored


def _minor(release: str) -> list[int]:
    return [int(part) for part in release.split(".")[:2]]


def _linear_layers(model: Path) -> list[tuple[str, tuple[int, ...]]]:
    return [
        (name.split(".")[-2], each.shape)
        for name, each in stored_tensors(model).items()
        if len(each.shape) == 2 and name.endswith(".weight") and not any(word in name for word in _WITHOUT_ADAPTERS)
    ]
