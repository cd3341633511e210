"""The back ends that `train.backend` names. A rank imports the engine of only the one that it runs."""

from collections.abc import Iterable
from pathlib import Path

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.train import Train
from reprise.engines.accelerators import find_accelerator
from reprise.engines.models.architecture import ModelConfig
from reprise.engines.trainers.base import RefWorker, Trainer, TrainerSettings
from reprise.engines.trainers.fsdp.backend import FsdpBackend
from reprise.engines.trainers.megatron.backend import MegatronBackend
from reprise.engines.trainers.trainer_backend import TrainerBackend

TRAINERS: dict[str, TrainerBackend] = {backend.name: backend for backend in (MegatronBackend(), FsdpBackend())}


def backend_for(model: ModelConfig, keys: Iterable[str] = ()) -> TrainerBackend:
    """The first that trains this model and takes these keys of `train`."""
    return next(each for each in TRAINERS.values() if each.can_train(model) and set(keys) <= set(each.own_keys))


def backend_that_wrote(checkpoint: Path) -> TrainerBackend:
    return next(each for each in TRAINERS.values() if each.wrote(checkpoint))


def require_settings(train: Train) -> None:
    """Refuses the keys of another back end, and those that contradict each other."""
    given, chosen = train.model_dump(exclude_defaults=True), TRAINERS[train.backend]
    for other in TRAINERS.values():
        for key in other.own_keys:
            if other is not chosen and given.get(key) not in (None, {}):
                raise InputError(
                    f"`train.{key}` is not for `{chosen.name}`. Remove it, or set train.backend={other.name}."
                )
    chosen.require_settings(train)


def prepare_backend(settings: TrainerSettings) -> None:
    """Called on a rank after it has taken its device, and before its first process group."""
    TRAINERS[settings.train.backend].prepare(settings, find_accelerator(settings.accelerator))


def start_rank(settings: TrainerSettings, trains: bool) -> Trainer | RefWorker:
    return TRAINERS[settings.train.backend].start_rank(settings, trains)
