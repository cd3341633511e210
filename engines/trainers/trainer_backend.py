"""Everything that differs between the trainers' back ends, as the rest of Reprise sees it. Needs no torch."""

from abc import ABC, abstractmethod
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from reprise.artifacts.errors import InputError
from reprise.artifacts.formats.checkpoints import CheckpointState
from reprise.artifacts.recipe.schema import Precision
from reprise.artifacts.recipe.sections.train import Parallel, Train
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.models.architecture import ModelConfig
from reprise.engines.models.config import read_model_config
from reprise.engines.models.layouts import require_layout
from reprise.engines.trainers.base import RefWorker, Trainer, TrainerSettings
from reprise.engines.trainers.memory.footprint import TrainerMemory


class TrainerBackend(ABC):
    """A subclass lies in its back end's package, beside the modules `ranks` and `conversion`, which need torch.

    Each `require_` method raises InputError, and is called before any device is taken.
    """

    name: ClassVar[str]
    """As `train.backend` has it."""
    title: ClassVar[str]
    own_keys: ClassVar[tuple[str, ...]]
    """The keys of `train` that only this back end takes."""
    has_model_parallelism: ClassVar[bool]
    """Whether it has tensor and pipeline parallelism."""
    memory: ClassVar[type[TrainerMemory]]

    def can_train(self, model: ModelConfig) -> bool:
        return True

    def read_model(self, folder: Path) -> ModelConfig:
        """Refuses a model that this back end cannot train."""
        return read_model_config(folder)

    def require_settings(self, train: Train) -> None:
        """Checks its own keys against each other."""
        return None

    def require_transformers(self, release: str) -> None:
        return None

    def require_layout(
        self, train: Train, model: ModelConfig, layout: Parallel, prefix: str = "train.parallel."
    ) -> None:
        """`prefix` is how the user spells the layout's keys."""
        require_layout(model, layout, prefix)

    def require_replay(self, train: Train, model: ModelConfig) -> None:
        """For routing replay, which sends tokens to the experts that the generator chose."""
        if train.replay_experts and (not model.experts or model.unpackable):
            problem = "the model has no experts" if not model.experts else "it is not known how this model chooses them"
            raise InputError(f"`train.replay_experts` is on, but {problem}. Remove it.")

    def require_raw(self, train: Train, model: ModelConfig, accelerator: Accelerator, precision: Precision) -> None:
        return None

    def require_trained_parts(self, train: Train, model: Path) -> None:
        """Checks that the model has the parts that the recipe freezes or adapts. It reads the weights' headers."""
        return None

    def with_layout(self, train: Train, layout: Parallel) -> Train:
        """The trainer's settings, for a reference worker that has a layout of its own."""
        return train.model_copy(update={"parallel": layout})

    def raw_for_rehearsal(self, train: Train, precision: str) -> dict[str, Any]:
        """The part of `train.raw` that also holds for a tiny model on another accelerator."""
        return {}

    @abstractmethod
    def checkpoint_bytes(self, train: Train, model: Path, precision: Precision) -> int: ...

    @abstractmethod
    def prepare(self, settings: TrainerSettings, accelerator: Accelerator) -> None:
        """Has the accelerator adapt the engine, before anything imports that."""

    def start_rank(self, settings: TrainerSettings, trains: bool) -> Trainer | RefWorker:
        ranks = self._module("ranks")
        return ranks.start_trainer(settings) if trains else ranks.start_ref_worker(settings)

    @abstractmethod
    def wrote(self, checkpoint: Path) -> bool: ...

    @abstractmethod
    def parameters_in_export(self, checkpoint: Path) -> int: ...

    def export(self, checkpoint: Path, folder: Path, starting_model: Path | None) -> None:
        """Writes a checkpoint as a Hugging Face folder. Each weight is checked against its checksum as it is read."""
        self._module("conversion").export(checkpoint, folder, starting_model)

    def verify_export(self, folder: Path, state: CheckpointState) -> None:
        """Reads an export back, where its files can be checked against the trainer's checksums. Raises EngineError."""
        return None

    def _module(self, name: str) -> ModuleType:
        return import_module(f"{type(self).__module__.rpartition('.')[0]}.{name}")
