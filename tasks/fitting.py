"""Whether a recipe's prompts suit its models and engines. It reads no weights."""

from collections.abc import Mapping
from pathlib import Path

from reprise.artifacts.data.row_sets import Problem, RowSet
from reprise.artifacts.data.sight import Sight, image_marks
from reprise.artifacts.data.tokenising import Tokenising
from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.schema import Recipe
from reprise.engines.generators.base import CONTEXT_MARGIN
from reprise.engines.generators.sglang.release import require_images
from reprise.engines.images.spec import spec_of
from reprise.engines.models.shape import read_outline
from reprise.tasks.recipe_data import RecipeData


def fitting_sets(
    recipe: Recipe, data: RecipeData, tokenising: Tokenising, model: Path, teacher: Path | None
) -> tuple[dict[str, RowSet], tuple[str, ...]]:
    """The audited sets, and the warnings about them. Raises InputError."""
    sets, problems = data.audited(recipe.reward, tokenising, read_outline(model).max_positions)
    if any(each.action == "refuse" for each in problems):
        raise InputError("\n".join(str(each) for each in problems if each.action != "keep"))
    if any(dataset.has_images for rows in sets.values() for dataset in rows.datasets):
        _require_sight(recipe, model, teacher)
    if (train := sets.get("train")) and not train.is_supervised:  # else the audit has held it to the model's context
        _require_room(recipe, train, model, teacher)
    if unfit := unfit_held_out(recipe, sets, model):
        raise InputError("\n".join(map(str, unfit)))
    return sets, tuple(dict.fromkeys(map(str, problems)))


def unfit_held_out(recipe: Recipe, sets: Mapping[str, RowSet], model: Path) -> list[Problem]:
    """Rows of validation and evaluation that could not be scored. The sets have been tokenised."""
    context, problems = read_outline(model).max_positions, list[Problem]()
    for key, rows in sets.items():
        if key == "train" or rows.lengths is None:
            continue
        limits = [(context, "the model's context", "")]
        if rows.response_lengths is not None:  # the trainer scores these
            needed, remedy = rows.lengths + rows.response_lengths, ""
        else:
            section = "eval" if key.startswith("eval/") else "rollout"
            new_tokens = recipe.eval_new_tokens if section == "eval" else recipe.rollout.max_new_tokens
            needed, remedy = rows.lengths + new_tokens + CONTEXT_MARGIN, f"lower `{section}.max_new_tokens`, or "
            limits.append((recipe.rollout.cache_tokens, "`rollout.cache_tokens`", "raise that, "))
        for limit, what, further in limits:
            message = (
                f"up to {needed[rows.kept].max(initial=0)} tokens with the response, but {what} is {limit}. "
                f"Every held-out row is scored, so {further}{remedy}shorten or remove such rows."
            )
            known = len(rows.problems)
            rows.note("too_long", (needed > limit) & rows.kept, ("row needs", "rows need"), message, "refuse")
            problems += rows.problems[known:]
    return problems


def _require_sight(recipe: Recipe, model: Path, teacher: Path | None) -> None:
    if recipe.rollout.backend == "sglang":
        require_images(spec_of(recipe).versions["sglang"])
    if reason := read_outline(model).unpackable:
        raise InputError(f"Images are trained in packed rows, but {reason}. Use a model without that.")
    if teacher and not (image_marks(teacher) and Sight.of(teacher) == Sight.of(model)):
        raise InputError("The teacher does not take images as the student does. Use one of the student's family.")


def _require_room(recipe: Recipe, rows: RowSet, model: Path, teacher: Path | None) -> None:
    needed = rows.longest + recipe.rollout.max_new_tokens + CONTEXT_MARGIN
    limits = {
        "the model's context": read_outline(model).max_positions,
        "`rollout.cache_tokens`": recipe.rollout.cache_tokens,
    }
    if teacher:
        limits["the teacher's context"] = read_outline(teacher).max_positions
    for what, limit in limits.items():
        if needed > limit:
            raise InputError(
                f"The longest prompt of the {rows.name} set and its answer need {needed} tokens, "
                f"but {what} is {limit}. Lower `data.max_prompt_tokens` or `max_new_tokens`."
            )
