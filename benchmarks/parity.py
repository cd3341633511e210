"""Runs `reprise parity` on real runs: Megatron in float32 against FSDP, against bfloat16, and against a planted fault.

Usage: python benchmarks/parity.py FOLDER. Called again, it goes on from what FOLDER holds.
"""

import argparse
import itertools
import json
import os
import random
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from reprise.artifacts.recipe.sections.image import Image
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.artifacts.store.workspace import HOME_VARIABLE, Workspace
from reprise.engines.images.spec import environment_spec
from reprise.engines.images.virtualenv import ensure_environment

TASK = Path(__file__).absolute().with_name("parity_task")
SEEDS = (3, 4, 5, 6)
REFERENCE = "megatron"
SET_UPS = {
    REFERENCE: [],
    "fsdp": ["train.backend=fsdp"],
    "fault": ["pool.environment.FAULTY_POOL=1"],
    "bfloat16": ["model.precision=bfloat16"],
}
MARGINS = {"logprobs": 0.05, "grad_norm": 0.05, "reward": 0.05, "accuracy": 0.05}
_HELD_OUT = 128


def write_task(folder: Path, images: Path) -> None:
    shutil.copytree(TASK, folder, dirs_exist_ok=True)
    digits = list(itertools.product("0123", *["4567"] * 3))
    random.Random(0).shuffle(digits)
    rows = [json.dumps({"question": f"{n} {n} {a} {b} {c}", "answer": f"{n} {n}"}) + "\n" for n, a, b, c in digits]
    (folder / "test.jsonl").write_text("".join(rows[:_HELD_OUT]))
    (folder / "train.jsonl").write_text("".join(rows[_HELD_OUT:]))
    python = ensure_environment(environment_spec(Pool(), Image()), images, images / "logs/build.log", print).python
    variables = {**os.environ, "PYTHONPATH": str(TASK.parents[1] / "src")}
    subprocess.run([python, TASK / "model.py", folder / "model"], check=True, env=variables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the task, the workspace and the results")
    parser.add_argument("--under", default="", metavar="COMMAND", help="starts each command, such as `nice`")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="seeds that are started at once")
    arguments = parser.parse_args()
    folder = arguments.folder.absolute()
    workspace, images = Workspace(folder / "workspace"), Workspace.from_environment().images
    if not workspace.images.exists():
        write_task(folder, images)
        workspace.root.mkdir(exist_ok=True)
        workspace.images.symlink_to(images)

    def reprise(name: str, *words: str) -> dict[str, Any]:
        if not (file := folder / f"{name}.json").exists():
            command = [*shlex.split(arguments.under), Path(sys.executable).with_name("reprise"), *words, "--json"]
            variables = {**os.environ, HOME_VARIABLE: str(workspace.root)}
            output = subprocess.run(command, cwd=folder, env=variables, stdout=subprocess.PIPE, text=True).stdout
            if json.loads(output).get("state", "completed") != "completed":
                sys.exit(f"{name} did not complete.")
            file.write_text(output)
        return json.loads(file.read_text())

    def runs_of(set_up: str) -> str:
        def run(seed: int) -> str:
            return reprise(f"{set_up}-{seed}", "run", "recipe.yaml", f"seed={seed}", *SET_UPS[set_up])["run"]

        with ThreadPoolExecutor(arguments.jobs) as threads:
            return ",".join(threads.map(run, SEEDS))

    margins = [f"--margin={name}={value}" for name, value in MARGINS.items()]
    verdicts = {
        name: reprise(name, "parity", runs_of(REFERENCE), runs_of(name), *margins)
        for name in SET_UPS
        if name != REFERENCE
    }
    print(json.dumps(verdicts, indent=2))


if __name__ == "__main__":
    main()
