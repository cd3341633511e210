"""Loads the recipe's tasks of lm-evaluation-harness, before any device is taken."""

from functools import partial
from typing import TYPE_CHECKING

from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.formats.outputs import Inputs
from reprise.artifacts.recipe.schema import Recipe
from reprise.engines.inference.base import CONTEXT_MARGIN
from reprise.engines.models.config import read_model_config
from reprise.tasks.base.log import log_info, log_warning
from reprise.tasks.base.retry import with_retries

if TYPE_CHECKING:
    from reprise.engines.evaluation.harness import Harness


def load_harness_tasks(recipe: Recipe, inputs: Inputs) -> "list[Harness]":
    if not recipe.eval.lm_eval:
        return []
    from reprise.engines.evaluation.harness import Harness

    model, loaded = inputs.model.folder, []
    tokenizer = Tokenizer(model, inputs.model.template_options)
    context = min(read_model_config(model).max_positions, recipe.rollout.cache_tokens) - CONTEXT_MARGIN
    for settings in recipe.eval.lm_eval:
        load = partial(Harness, settings, tokenizer, recipe.data.system_prompt, context, recipe.eval_new_tokens)
        loaded.append(with_retries(load, recipe.recovery.retries, partial(log_warning, "check")))
        log_info("check", f"{settings.label}: {loaded[-1].rows} rows")
    return loaded
