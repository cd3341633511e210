"""Time and peak memory of `reprise rehearse`, each in a new workspace, on made-up rows in DAPO-Math-17k's format.

The Qwen recipes get their model's config from --configs, and SmolLM2's tokenizer.
"""

import argparse
import json
import os
import random
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from measured_run import peak_gib

from reprise.artifacts.model_files import copy_all_but_weights, locate_description
from reprise.artifacts.workspace import HOME_VARIABLE, Workspace
from reprise.flows.recipe_files import read_recipe

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_RECIPES = ["demo", "calculator", "qwen3-4b-dapo", "qwen3-30b-a3b-grpo"]


def write_sums(file: Path, rows: int) -> Path:
    generator, table = random.Random(file.name), []
    for index in range(rows):
        terms = [generator.randrange(1000) for _ in range(generator.randrange(5, 60))]
        question = f"Solve step by step, and end with a line `Answer: N`. What is ${' + '.join(map(str, terms))}$?"
        table.append(
            {
                "data_source": "math_dapo",
                "prompt": [{"role": "user", "content": question}],
                "reward_model": {"ground_truth": str(sum(terms)), "style": "rule"},
                "extra_info": {"index": str(index)},
            }
        )
    pq.write_table(pa.Table.from_pylist(table), file)
    return file


def stand_ins(name: str, configs: Path | None, folder: Path) -> list[str]:
    """Overrides for a recipe whose model and data are not at hand."""
    if (model := read_recipe(name, [], folder).model.path) == _TOKENIZER:
        return []
    if configs is None:
        sys.exit(f"{name} needs --configs.")
    copy_all_but_weights(locate_description(_TOKENIZER), folder / "model")
    shutil.copyfile(configs / Path(model).name / "config.json", folder / "model/config.json")
    if (template := configs / "chat_templates/qwen3.jinja").exists():
        shutil.copyfile(template, folder / "model/chat_template.jinja")
    train, held_out = write_sums(folder / "train.parquet", 17_000), write_sums(folder / "held-out.parquet", 30)
    return [f"model.path={folder / 'model'}", f"data.train.path={train}", f"eval.sets.0.path={held_out}"]


def measure(name: str, configs: Path | None, folder: Path) -> dict[str, Any]:
    images, workspace = Workspace.from_environment().images, Workspace(folder / "workspace")
    for each in (images, workspace.root):
        each.mkdir(parents=True, exist_ok=True)
    workspace.images.symlink_to(images)
    command = [str(Path(sys.executable).with_name("reprise")), "rehearse", name, *stand_ins(name, configs, folder)]
    loads, busy = [], {}

    def note_load() -> bool:
        loads.append(os.getloadavg()[0])
        with suppress(psutil.Error):
            for each in [process, *process.children(recursive=True)]:
                with suppress(psutil.Error):
                    busy[each] = sum(each.cpu_times()[:2])
        return False

    with (folder / "result.json").open("w") as output:
        start, before = time.monotonic(), psutil.cpu_times()
        process = psutil.Popen(
            [*command, "--json"], stdout=output, env={**os.environ, HOME_VARIABLE: str(workspace.root)}
        )
        peak, seconds, after = peak_gib(process, until=note_load), time.monotonic() - start, psutil.cpu_times()
    result = json.loads((folder / "result.json").read_text())
    return {
        "recipe": name,
        "state": result["state"],
        "seconds": round(seconds),
        "peak_gib": peak,
        "own_cpu_seconds": round(sum(busy.values())),
        "machines_cpu_seconds": round(sum(after[:3]) - sum(before[:3])),
        "mean_load": round(fmean(loads), 1),
        "stage_seconds": {stage: round(each["seconds"]) for stage, each in result.get("stages", {}).items()},
        **{key: result.get(key) for key in ("proved", "not_proved")},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=_RECIPES)
    parser.add_argument("--configs", type=Path, help="has NAME/config.json, such as Qwen3-4B/config.json")
    parser.add_argument("--keep", type=Path, help="a new folder, in which the workspaces stay")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for recipe in arguments.recipes:
            own = (arguments.keep or Path(scratch)).absolute() / recipe
            print(json.dumps(measure(recipe, arguments.configs, own), indent=2), flush=True)
