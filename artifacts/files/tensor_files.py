"""Where each tensor lies in a model's safetensors files, and the headers of new ones. Needs no torch."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.model_files import weight_files

_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_BLOCK_BYTES = 16 << 20


@dataclass(frozen=True)
class TensorType:
    shape: tuple[int, ...]
    dtype: str | None
    """torch's name, or None for a type that cannot be trained."""

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * (4 if self.dtype == "float32" else 2)


@dataclass(frozen=True)
class StoredTensor(TensorType):
    file: Path
    offset: int


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    """From the files' headers alone."""
    from safetensors import SafetensorError, safe_open

    tensors: dict[str, StoredTensor] = {}
    for path in weight_files(folder):
        try:
            # The library checks the header against the file, but does not tell the offsets.
            with safe_open(path, framework="np"), path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                start = file.tell()
        except (SafetensorError, OSError) as error:
            raise InputError(f"{path} is damaged or missing ({error}). Download it again.") from None
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if name in tensors:
                raise InputError(f"The tensor {name} is in {tensors[name].file} and in {path}. Download both again.")
            offset = start + entry["data_offsets"][0]
            tensors[name] = StoredTensor(tuple(entry["shape"]), _DTYPES.get(entry["dtype"]), path, offset)
    return tensors


def same_content(first: StoredTensor, second: StoredTensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    with first.file.open("rb") as one, second.file.open("rb") as other:
        one.seek(first.offset)
        other.seek(second.offset)
        sizes = (min(_BLOCK_BYTES, left) for left in range(first.bytes, 0, -_BLOCK_BYTES))
        return all(one.read(size) == other.read(size) for size in sizes)


def file_header(tensors: Mapping[str, TensorType]) -> bytes:
    """The tensors' bytes follow it, in this order. The library can write only a file that is whole in memory."""
    codes: dict[str | None, str] = {name: code for code, name in _DTYPES.items()}
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        header[name] = {"dtype": codes[tensor.dtype], "shape": tensor.shape, "data_offsets": [end, end + tensor.bytes]}
        end += tensor.bytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
