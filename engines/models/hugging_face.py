"""Reads and writes the tensors of a Hugging Face folder, one at a time, and fuses them as the weight map says."""

import json
import mmap
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reprise.artifacts.files.atomic import flushing_in_background
from reprise.artifacts.files.model_files import INDEX, copy_all_but_weights, read_json
from reprise.artifacts.files.tensor_files import StoredTensor, TensorType, file_header
from reprise.engines.models.batching import in_batches
from reprise.engines.models.weight_map import Weight

SHARD_BYTES = 1 << 30
_GENERATION_CONFIG = "generation_config.json"


def model_class(config: Any) -> Any:
    """A model with a vision tower stays whole, so that its tensors keep their names."""
    import transformers

    has_tower = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM


def fuse(weight: Weight, read: Callable[[str], torch.Tensor]) -> torch.Tensor:
    """Megatron's tensor, from the Hugging Face tensors that `read` gives by name."""
    grouped = [read(name).unflatten(0, (weight.groups, -1)) for name in weight.parts]
    return (torch.cat(grouped, dim=1) if len(grouped) > 1 else grouped[0]).flatten(0, 1)


def unfuse(weight: Weight, fused: torch.Tensor) -> dict[str, torch.Tensor]:
    """The Hugging Face tensors in Megatron's, without the rows that pad a vocabulary."""
    grouped = fused[: weight.shape[0]].unflatten(0, (weight.groups, -1))
    pieces = grouped.split([shape[0] // weight.groups for shape in weight.parts.values()], dim=1)
    return {name: piece.flatten(0, 1).contiguous() for name, piece in zip(weight.parts, pieces, strict=True)}


def read_tensor(stored: StoredTensor) -> torch.Tensor:
    """Each tensor has a memory map of its own, so that its pages are freed with it."""
    skipped = stored.offset % mmap.ALLOCATIONGRANULARITY
    with stored.file.open("rb") as file:
        pages = mmap.mmap(
            file.fileno(), skipped + stored.bytes, access=mmap.ACCESS_COPY, offset=stored.offset - skipped
        )
    return torch.frombuffer(pages, dtype=getattr(torch, str(stored.dtype)), offset=skipped).view(stored.shape)


def write_model(types: Mapping[str, TensorType], tensors: Iterator[torch.Tensor], source: Path, folder: Path) -> None:
    """`tensors` come in the order of `types`. All else is copied from `source`, with only the precision changed."""
    folder.mkdir(parents=True, exist_ok=True)
    shards = [dict(shard) for shard in in_batches(types.items(), lambda item: item[1].bytes, SHARD_BYTES)]
    file_of: dict[str, str] = {}
    with flushing_in_background() as flush:
        for number, shard in enumerate(shards, 1):
            path = folder / f"model-{number:05d}-of-{len(shards):05d}.safetensors"
            file_of |= dict.fromkeys(shard, path.name)
            with path.open("wb") as file:
                file.write(file_header(shard))
                for _ in shard:
                    # `numpy()` would fix the size of a live weight's storage, which could then not be released.
                    file.write(np.from_dlpack(next(tensors).contiguous().view(torch.uint8)).data)
            flush(path)
    index = {"metadata": {"total_size": sum(each.bytes for each in types.values())}, "weight_map": file_of}
    (folder / INDEX).write_text(json.dumps(index, indent=2))
    _write_side_files(source, folder, precision=str(next(iter(types.values())).dtype))


def _write_side_files(source: Path, folder: Path, precision: str) -> None:
    copy_all_but_weights(source, folder)
    config = read_json(source / "config.json")
    changed = config | dict.fromkeys(config.keys() & {"dtype", "torch_dtype"} or ["dtype"], precision)
    if changed != config:
        (folder / "config.json").write_text(json.dumps(changed, indent=2))
    if not (folder / _GENERATION_CONFIG).exists():
        names = ("bos_token_id", "eos_token_id", "pad_token_id")
        tokens = {name: config[name] for name in names if config.get(name) is not None}
        (folder / _GENERATION_CONFIG).write_text(json.dumps(tokens, indent=2))
