"""Sets one task up for Reprise, and runs it with TRL, in an environment of its own."""

import inspect
import json
import os
import subprocess
import sys
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path

import psutil
import yaml
from accuracy_tasks import Row, Task, is_the_label, row
from uv import find_uv_bin

from reprise.artifacts.files.model_files import locate_model
from reprise.artifacts.formats.outputs import Environment
from reprise.artifacts.recipe.sections.image import Image
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.accelerators import find_accelerator
from reprise.engines.images.sources import OWN_SOURCES, uv_environment
from reprise.engines.images.spec import environment_spec
from reprise.engines.images.virtualenv import ensure_environment
from reprise.engines.rollout.prompt_order import PromptOrder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU = find_accelerator("cpu")
# The last two are for Reprise's reward, which both sides use.
TRL_PACKAGES = ["trl==1.20.0", "torch==2.13.0", "math-verify==0.9.0", "pydantic"]
# The fastest of those that docs/performance.md lists.
TRL_SETTINGS = {
    "dtype": "float32",  # as Reprise's master weights are. In bfloat16, most updates would be rounded away
    "bf16": CPU.fastest_precision() == "bfloat16",
    "attn_implementation": "sdpa",
    "gradient_checkpointing": False,
    "per_device_train_batch_size": 8,
    "optim": "adamw_torch_fused",
}


def write_recipe(task: Task, folder: Path) -> Path:
    """All that it does not name is Reprise's default."""
    for name, rows in [("train", task.train), ("test", task.held_out or [row("What is 1 + 1?", "2")])]:
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    recipe: Row = {
        "seed": task.seed,
        "model": {"path": MODEL},
        "data": {"train": {"path": "train.jsonl"}},
        "train": {"steps": task.steps, "optimizer": {"learning_rate": task.learning_rate}},
        "eval": {"sets": [{"path": "test.jsonl"}], "max_new_tokens": task.new_tokens, "early_baseline": False},
    }
    if task.is_supervised:
        recipe["algorithm"] = {"name": "sft"}
    else:
        recipe["rollout"] = {"prompts": task.prompts, "samples": task.samples, "max_new_tokens": task.new_tokens}
        recipe["eval"]["every"] = task.every if task.held_out else None
    if task.has_labels:
        (folder / "label.py").write_text(inspect.getsource(is_the_label))
        recipe["reward"] = {"name": "label.py:is_the_label"}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"


def start_trl(task: Task, folder: Path, settings: Row) -> psutil.Popen:
    """It gets the rows in Reprise's order. It writes result.json in the folder after each step."""
    order, count = PromptOrder(len(task.train), task.seed), task.steps * task.prompts * (1 + task.is_supervised)
    given = asdict(task) | {
        "train": [task.train[order.row_of(index)] for index in range(count)],
        "model": str(locate_model(MODEL)),
        "settings": TRL_SETTINGS | settings,
    }
    (folder / "task.json").write_text(json.dumps(given))
    # It gets the same threads and the same tuning of the allocator.
    variables = {name: value for name, value in CPU.environment(1).items() if name != "TORCHDYNAMO_DISABLE"}
    variables |= {"PYTHONPATH": str(Path(__file__).parents[1] / "src"), "HF_HUB_OFFLINE": "1"}
    command = [trl_python(), Path(__file__).with_name("trl_side.py"), folder / "task.json", folder / "result.json"]
    return psutil.Popen(command, stdout=sys.stderr, env=os.environ | variables | {"HF_HUB_DISABLE_TELEMETRY": "1"})


def install_both() -> None:
    """So that no timed run installs or downloads anything."""
    engine_environment()
    locate_model(MODEL)
    trl_python()


def engine_environment() -> Environment:
    images, spec = Workspace.from_environment().images, environment_spec(Pool(), Image())
    return ensure_environment(spec, images, images / "build.log", partial(print, file=sys.stderr))


@cache
def trl_python() -> Path:
    folder = Workspace.from_environment().root / "benchmarks" / "trl"
    python, uv, variables = folder / "bin" / "python", find_uv_bin(), uv_environment(os.environ)
    if not python.exists():
        subprocess.run([uv, "venv", "--quiet", "--no-project", "--python", sys.executable, folder], check=True)
    if not variables.keys() & set(OWN_SOURCES):  # the default index's torch is built for CUDA, and is gigabytes larger
        variables["UV_TORCH_BACKEND"] = "cpu"
    install = [uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", python, *TRL_PACKAGES]
    subprocess.run(install, check=True, env=variables)
    return python
