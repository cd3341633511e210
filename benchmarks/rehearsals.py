"""Time and peak memory of `reprise rehearse` for the shipped recipes, each in a new workspace.

The Qwen recipes get their model's config and template from --configs, SmolLM2's tokenizer, and made-up rows that are as
many as their data sets', in the same format.
"""

import argparse
import io
import json
import os
import random
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from measured_run import peak_gib
from PIL import Image, ImageDraw

from reprise.artifacts.files.model_files import copy_all_but_weights, locate_description, read_json
from reprise.artifacts.store.workspace import HOME_VARIABLE, Workspace
from reprise.flows.recipe_files import SHIPPED, SITE_FILE, read_recipe

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROCESSOR = {
    "processor_class": "Qwen3VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "size": {"shortest_edge": 256**2, "longest_edge": 4096**2},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
}


def figure(generator: random.Random) -> bytes:
    image, corners = Image.new("L", (320, 256), "white"), [generator.randrange(256) for _ in range(8)]
    ImageDraw.Draw(image).polygon(corners, outline="black")
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_sums(file: Path, rows: int, with_figures: bool) -> Path:
    generator, table = random.Random(file.name), []
    for index in range(rows):
        terms = [generator.randrange(1000) for _ in range(generator.randrange(5, 60))]
        question = f"Solve step by step, and box the result. What is ${' + '.join(map(str, terms))}$?"
        table.append(
            {
                "data_source": "sums",
                "prompt": [{"role": "user", "content": "<image>" * with_figures + question}],
                "reward_model": {"ground_truth": str(sum(terms)), "style": "rule"},
                "extra_info": {"index": str(index)},
                **({"images": [{"bytes": figure(generator)}]} if with_figures else {}),
            }
        )
    pq.write_table(pa.Table.from_pylist(table), file)
    return file


def stand_ins(name: str, configs: Path | None, folder: Path) -> list[str]:
    """Overrides for a recipe whose model and data are not at hand."""
    if (original := read_recipe(name, [], folder).model.path) == _TOKENIZER:
        return []
    if configs is None:
        sys.exit(f"{name} needs --configs.")
    copy_all_but_weights(locate_description(_TOKENIZER), model := folder / "model")
    shutil.copyfile(configs / Path(original).name / "config.json", model / "config.json")
    if sees := "vision_config" in read_json(model / "config.json"):
        (model / "preprocessor_config.json").write_text(json.dumps(_PROCESSOR))
    shutil.copyfile(configs / f"chat_templates/qwen3{'_5_think' * sees}.jinja", model / "chat_template.jinja")
    train = write_sums(folder / "train.parquet", 2101 if sees else 17_000, sees)
    held_out = write_sums(folder / "held-out.parquet", 601 if sees else 30, sees)
    return [f"model.path={model}", f"data.train.path={train}", f"eval.sets.0.path={held_out}"]


def measure(name: str, configs: Path | None, folder: Path, options: list[str]) -> dict[str, Any]:
    """Only the engine environments and the site's file are shared with your own workspace."""
    own, workspace = Workspace.from_environment(), Workspace(folder / "workspace")
    for each in (own.images, workspace.root):
        each.mkdir(parents=True, exist_ok=True)
    for shared in (own.images.name, SITE_FILE):
        (workspace.root / shared).symlink_to(own.root / shared)
    command = [str(Path(sys.executable).with_name("reprise")), "rehearse", name, *stand_ins(name, configs, folder)]
    busy = {}

    def note_work() -> bool:
        with suppress(psutil.Error):
            for each in [process, *process.children(recursive=True)]:
                with suppress(psutil.Error):
                    busy[each] = sum(each.cpu_times()[:2])
        return False

    with (folder / "result.json").open("w") as output:
        start, before = time.monotonic(), psutil.cpu_times()
        variables = {**os.environ, HOME_VARIABLE: str(workspace.root)}
        process = psutil.Popen([*command, *options, "--json"], stdout=output, env=variables)
        peak, seconds, after = peak_gib(process, until=note_work), time.monotonic() - start, psutil.cpu_times()
    result = json.loads((folder / "result.json").read_text())
    return {
        "recipe": name,
        "state": result["state"],
        "seconds": round(seconds),
        "peak_gib": peak,
        "own_cpu_seconds": round(sum(busy.values())),
        "machines_cpu_seconds": round(sum(after[:3]) - sum(before[:3])),
        "stage_seconds": {stage: round(each["seconds"]) for stage, each in result.get("stages", {}).items()},
        **{key: result.get(key) for key in ("proved", "not_proved")},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=sorted(file.stem for file in SHIPPED.glob("*.yaml")))
    parser.add_argument(
        "--configs", type=Path, help="has NAME/config.json, such as Qwen3-4B/config.json, and chat_templates/"
    )
    parser.add_argument("--keep", type=Path, help="a new folder, in which the workspaces stay")
    arguments, options = parser.parse_known_args()  # other flags are the command's
    with tempfile.TemporaryDirectory() as scratch:
        for recipe in arguments.recipes:
            own = (arguments.keep or Path(scratch)).absolute() / recipe
            print(json.dumps(measure(recipe, arguments.configs, own, options), indent=2), flush=True)
