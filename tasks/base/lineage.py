"""What leads from a registered model to all that made it."""

import time
from pathlib import Path
from typing import Any

from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.formats.manifests import MANIFEST, Manifest
from reprise.artifacts.formats.outputs import Environment, Exported, Inputs, Scores, Trained
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.report.page import lasting_report
from reprise.artifacts.store.code import code_version
from reprise.artifacts.tracking.registry import CHECKPOINT, PATH, RECIPE, RUN, SOURCES, URI
from reprise.tasks.base.context import Context, Result


def version_tags(context: Context) -> dict[str, Any]:
    run, results = context.run, context.results
    inputs: Inputs = results["check"].output
    environment: Environment = results["image"].output
    trained: Result[Trained] = results["train"]
    exported: Result[Exported] = results["convert"]
    scored: Result[Scores] = results["evaluate"]

    def mlflow_run(folder: Path) -> str:
        return context.mlflow.ensure_run(
            context.pipeline_run.child(folder.parent.name, folder.name).identity, time.time()
        )

    tags = {
        RUN: run.id,
        PATH: exported.folder / exported.output.folder,
        URI: results["publish"].output.uri if "publish" in results else None,
        CHECKPOINT: trained.folder / trained.output.checkpoint,
        "reprise.step": trained.output.step,
        "reprise.training_run": mlflow_run(trained.folder),
        "reprise.evaluation_run": mlflow_run(scored.folder),
        "reprise.starting_model": inputs.model.digest,
        "reprise.data.train": inputs.train.digest,
        **{f"reprise.data.eval.{each.name}": each.digest for each in inputs.eval},
        **{f"reprise.accuracy.{each.name}": round(each.accuracy, 4) for each in scored.output.sets},
        "reprise.image": environment.image or environment.digest,
        SOURCES: " ".join(source_marks(run.record.recipe)),
        RECIPE: recipe_file(context).name,
        "reprise.report": lasting_report(run).name,
        "reprise.code": Manifest.read(trained.folder / MANIFEST).code,
        "reprise.code_version": code_version(context.workspace.code / Manifest.read(trained.folder / MANIFEST).code),
    }
    return {name: value for name, value in tags.items() if value is not None}


def source_marks(recipe: Recipe) -> list[str]:
    """Short digests of where its data lies, which stay the same as the data grows. Guard sets suit any task."""
    guards = {each.path for each in recipe.eval.sets if each.max_drop is not None}
    return sorted({digest_of(each.path)[:8] for each in recipe.sources if each.path not in guards})


def recipe_file(context: Context) -> Path:
    """A retry can change the recipe, so each that a run has had is a file of its own."""
    run = context.run
    return run.folder / "recipes" / f"recipe-{digest_of(run.recipe.model_dump(mode='json'))[:12]}.yaml"
