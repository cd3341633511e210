"""Writes a Hugging Face model folder, and asks transformers what it makes of one."""

import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file

from reprise.artifacts.model_files import INDEX, read_json, side_files
from reprise.artifacts.recipe.schema import Precision

SHARD_BYTES = 1 << 30


def write_model(tensors: Iterable[tuple[str, torch.Tensor]], source: Path, folder: Path, precision: Precision) -> None:
    """The weights go in shards. All else comes from the `source` folder, with only the precision changed."""
    folder.mkdir(parents=True)
    file_of: dict[str, str] = {}
    size = 0
    for number, shard in enumerate(_shards(tensors), 1):
        name = f"model-{number:05d}.safetensors"
        save_file(shard, folder / name, metadata={"format": "pt"})
        file_of |= dict.fromkeys(shard, name)
        size += sum(tensor.nbytes for tensor in shard.values())
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": file_of}, indent=2))

    config = read_json(source / "config.json")
    config |= dict.fromkeys(config.keys() & {"dtype", "torch_dtype"} or ["dtype"], precision)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    for file in side_files(source):
        shutil.copyfile(file, folder / file.name)
    for name in set(file_of.values()):
        shutil.copymode(folder / INDEX, folder / name)  # safetensors writes files that only their owner can read


def _shards(tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[dict[str, torch.Tensor]]:
    shard: dict[str, torch.Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor.clone()  # the parts of a fused tensor share memory, which safetensors refuses
        size += tensor.nbytes
    yield shard


@torch.no_grad()
def transformers_logprobs(folder: Path, token_ids: Sequence[int]) -> list[float]:
    """The log-probability of each token but the first."""
    from transformers import AutoModelForCausalLM

    ids = torch.tensor(token_ids)
    logits = AutoModelForCausalLM.from_pretrained(folder, dtype="auto")(ids[None]).logits[0, :-1]
    return logits.float().log_softmax(dim=1).gather(1, ids[1:, None])[:, 0].tolist()
