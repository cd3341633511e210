"""Whether a recipe's layouts suit its models, its batch and its nodes."""

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.schema import Precision, Recipe
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.inference.backends import GENERATORS
from reprise.engines.inference.base import CONTEXT_MARGIN
from reprise.engines.models.architecture import ModelConfig
from reprise.engines.models.layouts import require_batch, require_replicas, require_worker_devices
from reprise.engines.pools.placement import Devices
from reprise.engines.trainers.backends import TRAINERS, require_settings


def require_layouts(
    recipe: Recipe, model: ModelConfig, reference: ModelConfig, accelerator: Accelerator, trains: bool
) -> None:
    """`reference` is the teacher, or else the model."""
    train, trainer, precision = recipe.train, TRAINERS[recipe.train.backend], precision_of(recipe, accelerator)
    require_settings(train)
    trainer.require_replay(train, model)
    trainer.require_layout(train, model, train.parallel)
    if trains and recipe.algorithm.is_supervised:
        for key in train.model_dump(include={"updates_per_step", "replay_experts"}, exclude_defaults=True):
            raise InputError(f"`train.{key}` has no effect on `sft`. Remove it.")
    elif trains:
        require_batch(train, recipe.rollout)
    require_replicas(model, recipe.rollout)
    try:
        if not recipe.placement.reference.devices:
            trainer.require_layout(train, reference, train.parallel)
    except InputError as error:
        raise InputError(f"For the teacher: {error} Or give it devices, with `placement.reference`.") from None
    for key, scored in (("reference", reference), ("old_policy", model)):
        require_worker_devices(worker := getattr(recipe.placement, key), f"placement.{key}")
        if worker.devices:
            trainer.require_layout(train, scored, worker.layout, f"placement.{key}.")
    Devices.of(recipe).require_room_for(recipe.rollout.replicas)
    GENERATORS[recipe.rollout.backend].require_kernels(accelerator, recipe, bool(model.linear), precision)
    trainer.require_raw(train, model, accelerator, precision)


def longest_response(recipe: Recipe, held_out_tokens: int = 0) -> int:
    """The tokens that the longest response and its prompt take of the KV cache."""
    in_training = 0 if recipe.algorithm.is_supervised else recipe.rollout.max_new_tokens
    prompt = recipe.rollout.longest_prompt(max(recipe.data.max_prompt_tokens, held_out_tokens))
    return prompt + max(in_training, recipe.eval_new_tokens) + CONTEXT_MARGIN


def length_limits(recipe: Recipe, model: ModelConfig) -> dict[str, int]:
    """What a prompt with its response must fit in, each by its name for the user."""
    limits = {"the model's context": model.max_positions, "`rollout.cache_tokens`": recipe.rollout.cache_tokens}
    return {what: limit for what, limit in limits.items() if limit}


def require_lengths(recipe: Recipe, model: ModelConfig) -> list[str]:
    """Without the data: refuses what no prompt would fit, and gives warnings for what only short ones would."""
    limits = length_limits(recipe, model)
    needed, warnings = longest_response(recipe), []
    for what, limit in limits.items():
        for_a_prompt = limit - needed + recipe.rollout.longest_prompt(recipe.data.max_prompt_tokens)
        if for_a_prompt < recipe.rollout.longest_prompt(0):
            raise InputError(
                f"An agent's request and its reply need up to {needed} tokens, but {what} is {limit}. "
                "Lower `rollout.agent.max_prompt_tokens` or `max_new_tokens`."
            )
        if for_a_prompt < 1:
            raise InputError(f"A response needs up to {needed} tokens, but {what} is {limit}. Lower `max_new_tokens`.")
        if needed > limit:
            warnings.append(f"A prompt of over {for_a_prompt} tokens would stop the run, since {what} is {limit}.")
    return warnings


def precision_of(recipe: Recipe, accelerator: Accelerator) -> Precision:
    return accelerator.fastest_precision() if recipe.model.precision == "auto" else recipe.model.precision
