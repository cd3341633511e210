"""How a run's model is to be served: as it was evaluated."""

from contextlib import suppress
from itertools import islice
from typing import Any

import jinja2

from reprise.artifacts.data.prompts import read_prompts
from reprise.artifacts.data.tokenizer import Tokenizer
from reprise.artifacts.outputs import Inputs
from reprise.artifacts.serving import ServingSettings, main_source
from reprise.tasks.context import Context, Result

_SYSTEM, _USER = "REPRISE-SYSTEM", "REPRISE-USER"
_TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": {"properties": {}}}}
_ROWS_LOOKED_AT = 500


def serving_settings(context: Context) -> ServingSettings:
    recipe, results = context.run.recipe, context.results
    checked: Result[Inputs] = results["check"]
    inputs, source = checked.output, main_source(recipe)
    settings = ServingSettings.of(recipe, results["train"].output.precision, inputs.model.stop_ids)
    evaluated = next((own for own, each in zip(inputs.eval, recipe.eval.sets, strict=True) if each is source), None)
    if evaluated and not settings.templated:
        texts = [each.text for each in islice(read_prompts(checked.folder / evaluated.file), _ROWS_LOOKED_AT)]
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

    with suppress(jinja2.TemplateError, TypeError):  # some have no system role
        before, _, after = opening(_SYSTEM).partition(_SYSTEM)
        if after and not opens_all(of_the_recipe):
            own = texts[0].removeprefix(before).partition(after)[0]
            # A template may describe the rows' tools there, which a client that sends them would get twice.
            about_tools = set(opening(_SYSTEM, [_TOOL]).splitlines()) - {"", *opening(_SYSTEM).splitlines()}
            if opens_all(own) and about_tools.isdisjoint(own.splitlines()):
                return own
    return of_the_recipe
