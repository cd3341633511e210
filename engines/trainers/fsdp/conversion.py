"""Writes a checkpoint of FSDP as the starting model's files, with the trained weights in place of its own."""

import json
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import save_file

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.tensor_files import StoredTensor, TensorType, stored_tensors
from reprise.artifacts.formats import checkpoints
from reprise.artifacts.formats.checkpoints import Checkpoint
from reprise.engines.models.checksums import checksum, state_key
from reprise.engines.models.hugging_face import read_tensor, write_model
from reprise.engines.models.lora import Adapters
from reprise.engines.models.state_dict_adapter import StateDictAdapter, build_skeleton
from reprise.engines.models.weight_map import Weight
from reprise.engines.trainers.worker.checkpointing import Chunks

ADAPTER_FOLDER = "adapter"


def export(checkpoint: Path, folder: Path, starting_model: Path | None) -> None:
    record = checkpoints.FsdpRecord.read(checkpoint / checkpoints.FsdpRecord.FILE)
    _Export(checkpoint, record.model_copy(update={"model": starting_model or record.model})).write(folder)


class _Export:
    """Each weight is checked against the checksum that the trainer saved, wherever it comes from."""

    def __init__(self, checkpoint: Path, record: checkpoints.FsdpRecord) -> None:
        self._checkpoint = checkpoint
        self._record = record
        self._dtype = getattr(torch, record.precision)
        self._checksums = Checkpoint.open(checkpoint).state.checksums
        self._trained = Chunks(checkpoint)
        model = build_skeleton(checkpoint / checkpoints.FOLDER)
        self._state_dict = StateDictAdapter(model, record.tensors)
        self._adapters = Adapters(model, record.lora)

    def write(self, folder: Path) -> None:
        state_dict, shapes = self._state_dict, self._record.tensors

        def repeats_of(weight: Weight) -> list[str]:
            return [name for name, first in state_dict.repeats.items() if first == weight.name]

        names = [name for weight in state_dict.weights for name in [*weight.parts, *repeats_of(weight)]]
        # Such as Qwen3.5's layer for speculative decoding, which transformers does not build.
        unused = [name for name in sorted(shapes.keys() - set(names)) if self._starting_model[name].dtype]

        def tensors() -> Iterator[torch.Tensor]:
            for weight in state_dict.weights:
                yield from state_dict.split(weight, whole := self._merged(weight)).values()
                yield from [whole] * len(repeats_of(weight))
            yield from (read_tensor(self._starting_model[name]) for name in unused)

        types = {name: TensorType(shapes[name], self._record.precision) for name in names}
        types |= {name: self._starting_model[name] for name in unused}
        write_model(types, tensors(), self._checkpoint / checkpoints.FOLDER, folder)
        if self._adapters.factors:
            self._write_adapter(folder / ADAPTER_FOLDER)

    def _merged(self, weight: Weight) -> torch.Tensor:
        if state_key("param", weight.name) in self._trained.entries:
            return self._master(weight.name).to(self._dtype)
        whole = self._state_dict.join(weight, lambda name: read_tensor(self._starting_model[name])).to(self._dtype)
        if weight.name in self._checksums and checksum(whole) != self._checksums[weight.name]:
            raise InputError(f"{weight.name} in {self._record.model} is not what was trained on. Put that model back.")
        factors = [self._master(name) for name in self._adapters.factors.get(weight.name, ())]
        return self._adapters.merged(whole, *factors) if factors else whole

    def _master(self, name: str) -> torch.Tensor:
        if not (entry := self._trained.entries.get(key := state_key("param", name))):
            raise self._trained.damaged(f"{name} is missing")
        values = self._trained.read(key, entry.chunks, entry.size)
        if checksum(values) != self._checksums[key]:
            raise self._trained.damaged(f"{name} is not what the trainer saved")
        return values

    @cached_property
    def _starting_model(self) -> dict[str, StoredTensor]:
        model = self._record.model
        stored = stored_tensors(model) if model.is_dir() else {}
        if {name: each.shape for name, each in stored.items()} != self._record.tensors:
            raise InputError(f"The checkpoint has only the trained weights. Put the starting model back at {model}.")
        return stored

    def _write_adapter(self, folder: Path) -> None:
        """Writes the LoRA adapter as PEFT saves one."""
        lora, adapters = self._record.lora, self._adapters
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": str(self._record.model),
            "r": lora.rank,
            "lora_alpha": lora.scale * lora.rank,
            "target_modules": [name.removesuffix(".weight") for name in adapters.factors],
        }
        folder.mkdir()
        (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
        tensors = {f"base_model.model.{name}": self._master(name) for name in adapters.names}
        save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
