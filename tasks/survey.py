"""Before a recipe shrinks for a rehearsal, it passes the checks at its own size, which the small one would hide."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import jinja2
import numpy as np

from reprise.artifacts.data.row_sets import RowSet
from reprise.artifacts.data.tokenising import Tokenising
from reprise.artifacts.data.tokenizer import Tokenizer
from reprise.artifacts.errors import InputError
from reprise.artifacts.model_files import SINGLE_FILE, locate_description
from reprise.artifacts.recipe.schema import Image, Pool, Recipe
from reprise.artifacts.rehearsals import Rehearsal, SurveyedSet
from reprise.artifacts.workspace import Workspace
from reprise.engines.generators.sglang.server import CONTEXT_MARGIN
from reprise.engines.models.shape import read_outline
from reprise.engines.rehearsal.layout import Layout, Room
from reprise.engines.rehearsal.shrinking import HELD_OUT_ROWS, TRAINING_ROWS, shrunk
from reprise.engines.rehearsal.twin import prepare_twin
from reprise.tasks.preflight import preflight
from reprise.tasks.recipe_data import RecipeData

_QUESTION = "REPRISE-QUESTION"


def survey(recipe: Recipe, workspace: Workspace, room: Room) -> tuple[Rehearsal, Recipe]:
    """With the recipe to run. Raises InputError. It reads no weights, and asks no pool."""
    models = [locate_description(path) for path in (recipe.model.path, recipe.algorithm.teacher.path) if path]
    _preflight_at_full_size(recipe, models)
    if (fewer := read_outline(models[-1]).vocabulary) < (more := read_outline(models[0]).vocabulary):
        raise InputError(f"The teacher scores {fewer} ids, but the student can write {more}. Use a larger teacher.")
    layout, folder = Layout.within(room, recipe), workspace.root / "twins"
    twins = [prepare_twin(model, layout, seed, folder, workspace.digests) for seed, model in enumerate(models)]
    with _naming_originals([twins[0].folder], models):
        data = RecipeData(recipe.data, recipe.eval.sets)
        sets, problems = data.audited(recipe.reward, Tokenising(twins[0].folder, recipe.data, workspace))
    if any(each.action == "refuse" for each in problems):
        raise InputError("\n".join(str(each) for each in problems if each.action != "keep"))
    _require_the_question(recipe, models[0])
    surveyed = [_surveyed(recipe, rows, models, trains=key == "train") for key, rows in sets.items()]
    warnings = tuple(dict.fromkeys(map(str, problems)))
    rehearsal = Rehearsal(original=recipe, twins=tuple(twins), sets=tuple(surveyed), warnings=warnings)
    return rehearsal, shrunk(rehearsal, layout)


def _preflight_at_full_size(recipe: Recipe, models: Sequence[Path]) -> None:
    """As for a cluster that is somewhere else, and with models whose weights are there."""
    settings = recipe.model_dump()
    elsewhere = {"kind": "existing", "address": "http://pool.invalid", "token_file": None}
    settings["pool"] |= elsewhere | {"kubernetes": Pool().kubernetes}
    settings["image"] = Image()
    with tempfile.TemporaryDirectory() as scratch:
        outlines = [Path(scratch, str(number)) for number in range(len(models))]
        sections = settings["model"], settings["algorithm"]["teacher"]
        for section, outline, model in zip(sections, outlines, models, strict=False):
            outline.mkdir()
            (outline / SINGLE_FILE).touch()
            for name in ("config.json", "tokenizer.json"):
                (outline / name).symlink_to(model / name)
            section["path"] = str(outline)
        with _naming_originals(outlines, models):
            preflight(Recipe.model_validate(settings))


@contextmanager
def _naming_originals(copies: Sequence[Path], originals: Sequence[Path]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        message = str(error)
        for copy, original in zip(copies, originals, strict=False):
            message = message.replace(str(copy), str(original))
        raise InputError(message) from None


def _require_the_question(recipe: Recipe, model: Path) -> None:
    """A real model's answers would show this fault, and a twin's cannot."""
    if all(source.templated for source in (*recipe.data.sources, *recipe.eval.sets)):
        return
    with suppress(jinja2.TemplateError, TypeError, ValueError):  # it may insist on something that the rows have
        if _QUESTION not in Tokenizer(model, recipe.data.template_options).render(
            [{"role": "user", "content": _QUESTION}]
        ):
            raise InputError(f"The chat template of {model} leaves out the user's message. Mend the template.")


def _surveyed(recipe: Recipe, rows: RowSet, models: Sequence[Path], trains: bool) -> SurveyedSet:
    needed = rows.longest + (recipe.rollout.max_new_tokens if trains else recipe.eval_new_tokens) + CONTEXT_MARGIN
    limits = {
        "the model's context": read_outline(models[0]).max_positions,
        "the teacher's context": read_outline(models[-1] if trains else models[0]).max_positions,
        "`rollout.cache_tokens`": recipe.rollout.cache_tokens,
    }
    for what, limit in limits.items():
        if needed > limit:
            raise InputError(
                f"The longest prompt of the {rows.name} set and its answer need {needed} tokens, "
                f"but {what} is {limit}. Lower `data.max_prompt_tokens` or `max_new_tokens`."
            )
    wanted = TRAINING_ROWS if trains else HELD_OUT_ROWS
    starts = [int(np.flatnonzero(kept)[:wanted][-1]) + 1 for _, kept in rows.by_source(rows.kept)]
    return SurveyedSet(name=rows.name, rows=int(rows.kept.sum()), longest=rows.longest, limits=tuple(starts))
