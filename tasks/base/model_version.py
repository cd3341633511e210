"""What a registered model version carries: tags that lead to all that made it, and its settings for serving."""

import time
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2

from reprise.artifacts.data.tokens.prompts import read_prompts
from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.formats.manifests import MANIFEST, Manifest
from reprise.artifacts.formats.outputs import Environment, Exported, Inputs, Scores, Trained
from reprise.artifacts.formats.serving import ServingSettings, main_source
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.report.page import lasting_report
from reprise.artifacts.store.code import code_version
from reprise.artifacts.tracking.registry import CHECKPOINT, PATH, RECIPE, RUN, SOURCES, URI
from reprise.tasks.base.context import Context

_SYSTEM, _USER = "REPRISE-SYSTEM", "REPRISE-USER"
_TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": {"properties": {}}}}
_ROWS_SAMPLED = 500


def version_tags(context: Context) -> dict[str, Any]:
    run, results = context.run, context.results
    inputs, environment = context.result("check", Inputs).output, context.result("image", Environment).output
    trained, exported = context.result("train", Trained), context.result("convert", Exported)
    scored, code = context.result("evaluate", Scores), Manifest.read(trained.folder / MANIFEST).code

    def mlflow_run(folder: Path) -> str:
        return context.mlflow.ensure_run(
            context.pipeline_run.child(folder.parent.name, folder.name).identity, time.time()
        )

    tags = {
        RUN: run.id,
        PATH: exported.folder / exported.output.folder,
        URI: results["publish"].output.uri if "publish" in results else None,
        CHECKPOINT: trained.folder / trained.output.checkpoint,
        "reprise.forked_from": run.record.fork and run.record.fork.title,
        "reprise.sweep": run.record.parent,
        "reprise.step": trained.output.step,
        "reprise.training_run": mlflow_run(trained.folder),
        "reprise.evaluation_run": mlflow_run(scored.folder),
        "reprise.starting_model": inputs.model.digest,
        "reprise.data.train": inputs.train.digest,
        **{f"reprise.data.eval.{each.name}": each.digest for each in inputs.eval},
        **{f"reprise.accuracy.{each.name}": round(each.accuracy, 4) for each in scored.output.sets},
        "reprise.image": environment.image or environment.digest,
        SOURCES: " ".join(source_digests(run.record.recipe)),
        RECIPE: context.recipe_file.name,
        "reprise.report": lasting_report(run).name,
        "reprise.code": code,
        "reprise.code_version": code_version(context.workspace.code / code),
    }
    return {name: value for name, value in tags.items() if value is not None}


def source_digests(recipe: Recipe) -> list[str]:
    """Short digests of where its data lies, which stay the same as the data grows. Guard sets suit any task."""
    guards = {each.path for each in recipe.eval.sets if each.max_drop is not None}
    return sorted({digest_of(each.path)[:8] for each in recipe.sources if each.path not in guards})


def serving_settings(context: Context) -> ServingSettings:
    """The model is served as it was evaluated."""
    recipe, checked = context.run.recipe, context.result("check", Inputs)
    inputs, source = checked.output, main_source(recipe)
    settings = ServingSettings.of(recipe, context.result("train", Trained).output.precision, inputs.model.stop_ids)
    evaluated = next((own for own, each in zip(inputs.eval, recipe.eval.sets, strict=True) if each is source), None)
    if evaluated and not settings.templated:
        texts = [each.text for each in islice(read_prompts(checked.folder / evaluated.file), _ROWS_SAMPLED)]
        tokenizer = Tokenizer(inputs.model.folder, settings.template_options)
        settings.system_prompt = common_system_prompt(texts, tokenizer, settings.system_prompt)
    return settings


def common_system_prompt(texts: list[str], tokenizer: Tokenizer, of_the_recipe: str | None) -> str | None:
    """The rows of a chat file often all have one system message, which the recipe then does not name."""

    def opening(system: str | None, tools: list[Any] | None = None) -> str:
        first = [{"role": "system", "content": system}] if system else []
        return tokenizer.render([*first, {"role": "user", "content": _USER}], tools).partition(_USER)[0]

    def opens_all(system: str | None) -> bool:
        start = opening(system)
        return all(text.startswith(start) for text in texts)

    with suppress(jinja2.TemplateError, TypeError):  # some templates have no system role
        before, _, after = opening(_SYSTEM).partition(_SYSTEM)
        if after and not opens_all(of_the_recipe):
            own = texts[0].removeprefix(before).partition(after)[0]
            # A template may describe the rows' tools there, which a client that sends them would get twice.
            about_tools = set(opening(_SYSTEM, [_TOOL]).splitlines()) - {"", *opening(_SYSTEM).splitlines()}
            if opens_all(own) and about_tools.isdisjoint(own.splitlines()):
                return own
    return of_the_recipe
