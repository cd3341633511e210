"""`reprise convert` against `cp` and `sync` of the same files: time and peak memory, as one line of JSON for each way.

The model has random weights in the shape of a config. Every run starts with its source out of the page cache.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from reprise.artifacts.files.atomic import files_under
from reprise.artifacts.files.tensor_files import TensorType, file_header
from reprise.engines.models.config import read_family_config


def write_random_model(config: dict[str, object], folder: Path) -> int:
    """Gives the bytes of its largest tensor."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    weights = read_family_config(folder).weight_map()
    types = {name: TensorType(shape, "bfloat16") for weight in weights for name, shape in weight.parts.items()}
    source = random.Random(0)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(file_header(types))
        for left in range(sum(each.bytes for each in types.values()), 0, -(1 << 24)):
            file.write(source.randbytes(min(left, 1 << 24)))
    return max(each.bytes for each in types.values())


def start_cold(source: Path, target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    os.sync()
    for path in files_under(source):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def copy(source: Path, target: Path) -> float:
    start_cold(source, target)
    start = time.monotonic()
    subprocess.run(["cp", "-r", "--reflink=never", source, target], check=True)
    os.sync()
    return time.monotonic() - start


def convert(source: Path, target: Path, flags: list[str]) -> tuple[float, int]:
    """The seconds without start-up, and the peak resident bytes of the largest process."""
    start_cold(source, target)
    command = [str(Path(sys.executable).with_name("reprise")), "convert", str(source), str(target), *flags, "--json"]
    with tempfile.TemporaryFile() as output:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=output).pid, 0)
        if status:
            raise subprocess.CalledProcessError(status, command)
        output.seek(0)
        return json.load(output)["seconds"], usage.ru_maxrss << 10


def compare(source: Path, target: Path, flags: list[str], repeats: int, largest: int) -> dict[str, object]:
    copies, conversions, peaks = [], [], []
    for _ in range(repeats):
        copies.append(round(copy(source, target), 2))
        seconds, peak = convert(source, target, flags)
        conversions.append(seconds)
        peaks.append(peak)
    return {
        "flags": " ".join(flags),
        "gb": round(sum(file.stat().st_size for file in files_under(source)) / 1e9, 2),
        "copy_seconds": copies,
        "convert_seconds": conversions,
        "ratio": round(statistics.median(conversions) / statistics.median(copies), 2),
        "peak_gib": round(max(peaks) / 2**30, 2),
        "allowed_gib": round(1 + 2 * largest / 2**30, 2),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a model's config.json")
    parser.add_argument("--layers", type=int, help="in place of the config's")
    parser.add_argument("--tensor", default="1")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    config = json.loads(arguments.config.read_text())
    config["num_hidden_layers"] = arguments.layers or config["num_hidden_layers"]
    with tempfile.TemporaryDirectory() as scratch:
        model, checkpoint, back = (Path(scratch, name) for name in ("model", "checkpoint", "back"))
        largest = write_random_model(config, model)
        for source, target, flags in [
            (model, checkpoint, ["--to=megatron", f"--tensor={arguments.tensor}"]),
            (checkpoint, back, ["--to=hf"]),
        ]:
            print(json.dumps(compare(source, target, flags, arguments.repeats, largest)), flush=True)
