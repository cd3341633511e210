"""The flows that do one stage's work on its own."""

import os
from pathlib import Path
from typing import Any, Literal

from prefect import flow

from reprise.artifacts.files.model_files import locate_model_from
from reprise.artifacts.store.runs import RunRecord
from reprise.engines.conversion.request import convert_folder
from reprise.flows.graph import run_stages
from reprise.flows.recipe_files import read_recipe
from reprise.flows.runtime.attempts import FLOW, Ending, attempt_own_run
from reprise.flows.runtime.reattaching import start_or_continue
from reprise.tasks.base.prefect_ui import log_info


@flow(name=FLOW, persist_result=False)
def image(recipe: str = "demo", overrides: list[str] | None = None, directory: str | None = None) -> Ending:
    """Build the engine environment of a recipe ahead of its runs: an image for KubeRay, else a virtual environment.

    Args:
        recipe: A recipe file, or the name of a shipped recipe.
        overrides: Changes to the recipe, such as image.packages=[math-verify].
        directory: The folder that relative paths start from.
    """
    start = Path(directory or ".").absolute()
    return attempt_own_run(
        lambda: RunRecord(kind="image", recipe=read_recipe(recipe, overrides or [], start)), run_stages
    )


@flow(name=FLOW, persist_result=False)
def evaluate(
    model: str, recipe: str = "demo", overrides: list[str] | None = None, directory: str | None = None
) -> Ending:
    """Score a model against the one that a recipe starts from, on that recipe's sets and pool. Nothing is registered.

    Args:
        model: A Hugging Face folder, such as an earlier run's export, or a name on the hub.
        recipe: A recipe file, or the name of a shipped recipe.
        overrides: Changes to the recipe, such as eval.sets.0.path=new.jsonl.
        directory: The folder that relative paths start from.
    """
    start = Path(directory or ".").absolute()

    def record() -> RunRecord:
        subject = locate_model_from(start, model)
        return RunRecord(kind="evaluate", recipe=read_recipe(recipe, overrides or [], start), subject=subject)

    return start_or_continue(record, [model, recipe, overrides or [], str(start)], run_stages)


@flow(name=FLOW, persist_result=False)
def convert(
    source: str,
    target: str,
    to: Literal["hf", "megatron"] = "hf",
    tensor: int = 1,
    pipeline: int = 1,
    expert: int = 1,
    directory: str | None = None,
) -> dict[str, Any]:
    """Turn a Megatron checkpoint into a Hugging Face folder, or back, on the worker.

    Args:
        source: A run's checkpoints/step-N, or a model's folder or name on the hub.
        target: A new folder.
        to: What the target becomes.
        tensor: For megatron, the tensor-parallel ranks to write for.
        pipeline: For megatron, the pipeline-parallel ranks to write for.
        expert: For megatron, the expert-parallel ranks to write for.
        directory: The folder that relative paths start from.
    """
    start, layout = Path(directory or ".").absolute(), {"tensor": tensor, "pipeline": pipeline, "expert": expert}
    is_folder = to == "hf" or _from(start, source).exists()
    done = convert_folder(str(_from(start, source)) if is_folder else source, _from(start, target), to, layout)
    log_info("convert", done.describe())
    return done.model_dump(mode="json")


def _from(start: Path, path: str) -> Path:
    return start / os.path.expanduser(path)  # noqa: PTH111 (Path's raises on ~nobody)
