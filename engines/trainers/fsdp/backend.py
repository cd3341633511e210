"""FSDP, as the rest of Reprise sees it. Needs no torch."""

import math
from pathlib import Path

from reprise.artifacts.data.tokens.image_processor import image_marks
from reprise.artifacts.errors import InputError
from reprise.artifacts.files.tensor_files import stored_tensors
from reprise.artifacts.formats.checkpoints import BYTES_PER_PARAMETER, FsdpRecord
from reprise.artifacts.recipe.schema import Precision
from reprise.artifacts.recipe.sections.train import Lora, Parallel, Train
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.models.architecture import ModelConfig
from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.fsdp.memory import FsdpMemory
from reprise.engines.trainers.trainer_backend import TrainerBackend

_OLDEST_TRANSFORMERS = "5.12"
# These are not linear layers of the language model, though their tensors are named and shaped like those.
_WITHOUT_ADAPTERS = ("embed", "lm_head", ".experts.", ".gate.", "visual", "vision", "mtp.")


class FsdpBackend(TrainerBackend):
    name = "fsdp"
    title = "FSDP"
    own_keys = ("lora", "offload_weights", "prefetch_layers", "freeze_vision")
    has_model_parallelism = False
    memory = FsdpMemory

    def require_settings(self, train: Train) -> None:
        if not train.lora.rank and train.lora != Lora():
            raise InputError("`train.lora` has no effect. Set its `rank` too.")
        if train.offload_weights and train.offload_optimizer:
            raise InputError(
                "`train.offload_weights` keeps the moments on the host too. Remove `train.offload_optimizer`."
            )

    def require_transformers(self, release: str) -> None:
        if _major_and_minor(release) < _major_and_minor(_OLDEST_TRANSFORMERS):
            raise InputError(
                f"FSDP needs transformers {_OLDEST_TRANSFORMERS} or later, and the image has {release}. "
                "Set rollout.backend=vllm, whose image for FSDP has it, or train.backend=megatron."
            )

    def require_layout(
        self, train: Train, model: ModelConfig, layout: Parallel, prefix: str = "train.parallel."
    ) -> None:
        if layout.tensor > 1 or layout.pipeline > 1:
            key = "tensor" if layout.tensor > 1 else "pipeline"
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
        super().require_layout(train, model, layout, prefix)

    def require_trained_parts(self, train: Train, model: Path) -> None:
        if not train.freeze_vision and (train.lora.rank or not image_marks(model)):
            problem = "adapters leave the model frozen" if train.lora.rank else "the model takes no images"
            raise InputError(f"`train.freeze_vision` has no effect: {problem}. Remove it.")
        if train.lora.rank:
            kinds = sorted({kind for kind, _ in _linear_layers(model)})
            for target in (each for each in train.lora.targets if each not in kinds):
                raise InputError(
                    f"`train.lora.targets` has `{target}`, which is no linear layer. Use: {', '.join(kinds)}."
                )

    def checkpoint_bytes(self, train: Train, model: Path, precision: Precision) -> int:
        if rank := train.lora.rank:
            adapted = (shape for kind, shape in _linear_layers(model) if kind in (train.lora.targets or [kind]))
            sizes = [rank * sum(shape) for shape in adapted]
        else:
            sizes = [
                math.prod(each.shape)
                for name, each in stored_tensors(model).items()
                if not (train.freeze_vision and ".visual." in name)
            ]
        return sum(sizes) * BYTES_PER_PARAMETER["float32"]  # only the master weights are stored

    def prepare(self, settings: TrainerSettings, accelerator: Accelerator) -> None:
        accelerator.prepare_transformers()

    def wrote(self, checkpoint: Path) -> bool:
        return FsdpRecord.find(checkpoint) is not None

    def parameters_in_export(self, checkpoint: Path) -> int:
        return sum(map(math.prod, FsdpRecord.read(checkpoint / FsdpRecord.FILE).tensors.values()))


def _major_and_minor(release: str) -> list[int]:
    return [int(part) for part in release.split(".")[:2]]


def _linear_layers(model: Path) -> list[tuple[str, tuple[int, ...]]]:
    """The kind and the shape of each layer that can take a LoRA adapter."""
    return [
        (name.split(".")[-2], each.shape)
        for name, each in stored_tensors(model).items()
        if len(each.shape) == 2 and name.endswith(".weight") and not any(word in name for word in _WITHOUT_ADAPTERS)
    ]
