"""Megatron-core, as the rest of Reprise sees it. Needs no torch."""

from pathlib import Path
from typing import Any

from reprise.artifacts.errors import InputError
from reprise.artifacts.formats import checkpoints
from reprise.artifacts.formats.checkpoints import BYTES_PER_PARAMETER, CheckpointState, FsdpRecord
from reprise.artifacts.recipe.schema import Precision
from reprise.artifacts.recipe.sections.train import Parallel, Train
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.models.architecture import ModelConfig
from reprise.engines.models.config import read_family_config
from reprise.engines.models.families.base import FamilyConfig
from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.megatron.memory import MegatronMemory
from reprise.engines.trainers.megatron.raw import EVERYWHERE, raw_settings, raw_settings_of, with_layout
from reprise.engines.trainers.trainer_backend import TrainerBackend


class MegatronBackend(TrainerBackend):
    name = "megatron"
    title = "Megatron-core"
    own_keys = ("raw", "overlap_reduce", "overlap_gather")
    has_model_parallelism = True
    memory = MegatronMemory

    def can_train(self, model: ModelConfig) -> bool:
        return isinstance(model, FamilyConfig)

    def read_model(self, folder: Path) -> FamilyConfig:
        return read_family_config(folder)

    def require_replay(self, train: Train, model: ModelConfig) -> None:
        super().require_replay(train, model)
        if not train.replay_experts:
            return
        raw = {name.replace("-", "_"): value for name, value in train.raw.items()}
        if str(raw.get("moe_router_fusion", "false")).lower() != "false":
            raise InputError("A fused router makes its own choice. Remove `train.raw.moe_router_fusion`.")
        if "moe" in raw.get("recompute_modules", ()) and train.parallel.pipeline > 1:
            raise InputError(
                "A pipeline cannot replay experts that it computes again on their own. Set train.recompute=full."
            )

    def require_raw(self, train: Train, model: ModelConfig, accelerator: Accelerator, precision: Precision) -> None:
        if self.can_train(model):  # a run that only evaluates may have any model
            raw_settings(train, accelerator, model, precision)

    def with_layout(self, train: Train, layout: Parallel) -> Train:
        return with_layout(train, layout)

    def raw_for_rehearsal(self, train: Train, precision: str) -> dict[str, Any]:
        return {
            key: value
            for key, value in train.raw.items()
            if (known := EVERYWHERE.get(key.replace("-", "_")))
            and "layers" not in key
            and (known.needs != "bfloat16" or precision == "bfloat16")
        }

    def checkpoint_bytes(self, train: Train, model: Path, precision: Precision) -> int:
        return self._parameters(model) * BYTES_PER_PARAMETER[precision]

    def prepare(self, settings: TrainerSettings, accelerator: Accelerator) -> None:
        accelerator.prepare_megatron(raw_settings_of(settings)["model"])

    def wrote(self, checkpoint: Path) -> bool:
        return not FsdpRecord.find(checkpoint)  # its own checkpoints have no record that names it

    def parameters_in_export(self, checkpoint: Path) -> int:
        return self._parameters(checkpoint / checkpoints.FOLDER)

    def verify_export(self, folder: Path, state: CheckpointState) -> None:
        self._module("conversion").verify_export(folder, state)

    def _parameters(self, model: Path) -> int:
        return sum(weight.size for weight in self.read_model(model).weight_map())
