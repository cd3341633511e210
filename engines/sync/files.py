"""Weight sync through storage: one file for each bucket, which after the first sync holds only what has changed.

The rank that writes a bucket and the rank that reads it both keep its last version in the host's memory. The file is
the XOR of the two versions, which is exact, and mostly zeros that zstd removes.
"""

import struct
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from reprise.artifacts.errors import EngineError
from reprise.engines.models.checksums import checksum
from reprise.engines.sync.plan import Bucket, decode_buckets

BUCKETS_FILE = "buckets"
# The checksum of the bucket, whether the rest is a difference, and whether the reader is to keep the result.
_HEADER = struct.Struct("<q??6x")


def buckets_in(folder: Path) -> list[Bucket]:
    try:
        return decode_buckets((folder / BUCKETS_FILE).read_bytes())
    except (OSError, zlib.error) as error:
        raise EngineError(
            f"The weights in {folder} cannot be read: {error}. For rollout.sync=disk, all nodes must see the workspace."
        ) from None


class BucketFiles:
    """One rank's end of it."""

    def __init__(self) -> None:
        self._last: dict[int, np.ndarray] = {}

    def write(self, folder: Path, index: int, flat: torch.Tensor, whole: bool, keeps: bool) -> None:
        """Unless it is written `whole`, the last call for this bucket must have had `keeps`."""
        values = flat.view(torch.uint8).cpu().numpy()
        with _path(folder, index).open("wb") as file:
            file.write(_HEADER.pack(checksum(flat), not whole, keeps))
            file.write(values.data if whole else pa.compress(values ^ self._last[index], "zstd"))
        if keeps:
            self._last[index] = values

    def read(self, folder: Path, index: int, bucket: Bucket, device: str) -> torch.Tensor:
        path, dtype = _path(folder, index), getattr(torch, bucket.precision)
        size = bucket.size * dtype.itemsize
        try:
            stored = np.fromfile(path, np.uint8)
            expected, is_difference, keeps = _HEADER.unpack_from(stored.data)
            values = stored[_HEADER.size :]
            if is_difference:
                values = self._last[index] ^ np.frombuffer(pa.decompress(values, size, "zstd"), np.uint8)
        except (OSError, struct.error) as error:
            raise EngineError(f"The weights in {path} cannot be read: {error}") from None
        # A copy, since a loader may write to what it is given.
        if len(values) != size or checksum(flat := torch.from_numpy(values).to(device, copy=keeps)) != expected:
            raise EngineError(f"The weights in {path} do not match their checksum.")
        if keeps:
            self._last[index] = values
        return flat.view(dtype)


def _path(folder: Path, index: int) -> Path:
    return folder / f"bucket-{index:05d}"
