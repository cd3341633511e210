"""Usage: python -m tests.vendor_check SET [FOLDER...]

It downloads the set's wheels. Each FOLDER has what no index has: a checkout at the pin, or an unpacked wheel.
"""

import argparse
import os
import re
import subprocess
import sys
from collections import defaultdict
from fnmatch import fnmatch
from pathlib import Path

import yaml
from uv import find_uv_bin

from reprise.artifacts.recipe.sections.image import Image
from reprise.engines.images.sources import uv_environment
from reprise.engines.images.spec import environment_spec
from tests.engine_pytest import IMAGES, ROOT
from tests.engines.accelerators import torch_npu_stand_in
from tests.engines.images.version_sets import SETS
from tests.vendor_check.definitions import Definitions
from tests.vendor_check.uses import Use, uses_in

# Each package by the name that Python imports, with its distribution.
DISTRIBUTIONS = {
    "megatron": "megatron-core",
    "mindspeed": "mindspeed",
    "mindspeed_mm": "mindspeed-mm",
    "sgl_kernel": "sglang-kernel",
    "sglang": "sglang",
    "torch": "torch",
    "torch_memory_saver": "torch-memory-saver",
    "torch_npu": "torch-npu",
    "transformer_engine": "transformer-engine",
    "transformers": "transformers",
    "vllm": "vllm",
    "vllm_ascend": "vllm-ascend",
}
OF_SGLANG_ON_NPUS = ("sgl_kernel_npu", "deep_ep", "torch_memory_saver")
KERNELS = ("torch_npu", "transformer_engine", "sgl_kernel", *OF_SGLANG_ON_NPUS)
# Whose uses are checked: the folder in each package, and the packages that it uses.
USERS = {
    "reprise/engines": (*DISTRIBUTIONS, *KERNELS),
    "sglang/srt": KERNELS,
    "megatron/core": ("transformer_engine",),
    "mindspeed": ("torch_npu",),
    "mindspeed_mm/fsdp": ("torch_npu", "mindspeed"),
    "vllm_ascend": ("torch_npu",),
}
PLATFORMS = {"npu": "npu|ascend", "cuda": "cuda", "other": "cpu|hip|rocm|aiter|musa|xpu|mps|mlx|hpu|amx"}
UNREACHED = Path(__file__).with_name("unreached.yaml")


def unpacked(pin):
    if not (folder := IMAGES / "vendors" / pin).exists():
        install = [find_uv_bin(), "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:", pin]
        target = ["--python-version=3.11", "--python-platform=x86_64-manylinux_2_35", f"--target={folder}.draft"]
        subprocess.run([*install, *target], check=True, env=uv_environment(os.environ))
        Path(f"{folder}.draft").rename(folder)
    return folder


def packages_of(spec, folders):
    """The folder of each package that the set has. None if it was to be among `folders`, and is not."""
    releases = dict(pin.partition(" ")[0].split("==") for pin in spec.pins)
    from_the_index = {pin.partition("==")[0] for pin in (spec.torch, *spec.pinned)}
    wanted = [name for name, distribution in DISTRIBUTIONS.items() if distribution in releases]
    wanted += OF_SGLANG_ON_NPUS if {"sglang", "torch_npu"} <= set(wanted) else ()
    packages = {"reprise": ROOT / "src/reprise"}
    for name in wanted:
        given = [each.parent for folder in folders for each in folder.rglob(f"{name}/__init__.py")]
        # Every build of vllm-ascend has the same Python.
        if not given and ((own := DISTRIBUTIONS.get(name)) in from_the_index or name == "vllm_ascend"):
            given = [unpacked(f"{own}=={releases[own]}") / name]
        packages[name] = min(given, key=lambda each: len(each.parts), default=None)
    return packages


def uses_of(packages, accelerator):
    others = "|".join(words for name, words in PLATFORMS.items() if name != accelerator)
    for user, used in USERS.items():
        name, _, inner = user.partition("/")
        for file in sorted((packages[name] / inner).rglob("*.py")) if packages.get(name) else ():
            place = file.relative_to(packages[name].parent).as_posix()
            if not re.search(rf"[/_]({others})[/_.]", place) or name.startswith(("mindspeed", "vllm_")):
                found = uses_in(
                    file,
                    place,
                    [each for each in used if packages.get(each)],
                    re.compile(rf"(is|use)_(sgl_|intel_)?({others})"),
                )
                yield from (each for each in found if accelerator == "npu" or not each.name.startswith("operators."))
    if accelerator == "npu":
        yield from (
            Use(name, "the tests' stand-in") for name in (*torch_npu_stand_in.MODULES, *torch_npu_stand_in.NAMES)
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=[name for name in SETS if not name.startswith("cpu")])
    parser.add_argument("folders", nargs="*", type=Path)
    arguments = parser.parse_args()
    pool, pair = SETS[arguments.set]
    packages = packages_of(environment_spec(pool, Image(), *pair), arguments.folders)
    absent = [name for name in packages if not packages[name]]
    libraries = [
        file
        for name in ("torch_npu", "sgl_kernel_npu")
        if packages.get(name)
        for file in packages[name].glob("lib/*.so")
    ]
    binaries = [file for file in libraries if file.stem.endswith(("_npu", "_atb"))]
    sources = [file for folder in arguments.folders for file in folder.glob("csrc/*.cpp")]
    definitions = Definitions(packages, [*binaries, *sources])

    uses, problems = list(uses_of(packages, pool.accelerator)), defaultdict(list)
    unreached = [pattern for patterns in yaml.safe_load(UNREACHED.read_text()).values() for pattern in patterns]
    excused = 0
    for use in uses:
        if problem := definitions.problem(use):
            if any(fnmatch(f"{use.place.partition(':')[0]} {use.name} {problem}", pattern) for pattern in unreached):
                excused += 1
            else:
                problems[f"{use.name} {problem}"].append(use.place)
    for problem, places in sorted(problems.items()):
        print(f"{problem} ({', '.join(dict.fromkeys(places))})")
    calls = sum(use.positional is not None and definitions.knows_signature(use.name) for use in uses)
    print(
        f"{arguments.set}: {len(uses)} uses of {len({use.name for use in uses})} names, {calls} of them calls with a "
        f"known signature. {len(problems)} problems, and {excused} uses in code that Reprise does not reach."
    )
    if absent:
        print(f"Not checked, since no folder has them: {', '.join(absent)}.")
    return int(bool(problems or absent))


if __name__ == "__main__":
    sys.exit(main())
