"""Chooses a trainer's back end. A rank imports only the one that it runs."""

from importlib import import_module

from reprise.engines.accelerators import find_accelerator
from reprise.engines.trainers.base import RefWorker, Trainer, TrainerSettings
from reprise.engines.trainers.megatron.raw import raw_settings_of

TITLES = {"megatron": "Megatron-core", "fsdp": "FSDP"}


def prepare_backend(settings: TrainerSettings) -> None:
    """After the rank has taken its device, and before its first process group."""
    accelerator = find_accelerator(settings.accelerator)
    if settings.train.backend == "megatron":
        accelerator.prepare_megatron(raw_settings_of(settings)["model"])
    else:
        accelerator.prepare_transformers()


def start_rank(settings: TrainerSettings, trains: bool) -> Trainer | RefWorker:
    ranks = import_module(f"reprise.engines.trainers.{settings.train.backend}.ranks")
    return ranks.trainer(settings) if trains else ranks.scorer(settings)
