"""Before a recipe shrinks for a rehearsal, it passes the checks at its own size, which the small one would hide."""

import secrets
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import jinja2
import numpy as np

from reprise.artifacts.data.prompts import Prompt, write_prompts
from reprise.artifacts.data.row_sets import RowSet, sources_in
from reprise.artifacts.data.tokenising import Tokenising
from reprise.artifacts.data.tokenizer import Tokenizer
from reprise.artifacts.errors import InputError
from reprise.artifacts.model_files import locate_description
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.rehearsals import Rehearsal, SurveyedSet
from reprise.artifacts.workspace import Workspace
from reprise.engines.planning.census import UncountableError
from reprise.engines.planning.job import Job
from reprise.engines.planning.verdict import require_memory
from reprise.engines.rehearsal.layout import Layout, Room
from reprise.engines.rehearsal.shrinking import HELD_OUT_ROWS, TRAINING_ROWS, shrunk
from reprise.engines.rehearsal.twin import prepare_twin
from reprise.tasks.fitting import fitting_sets
from reprise.tasks.preflight import preflight
from reprise.tasks.recipe_data import RecipeData
from reprise.tasks.teacher import require_same_ids

_QUESTION = "REPRISE-QUESTION"
_SPREAD_ROWS, _MOST_SOURCES = 8, 32


def survey(recipe: Recipe, workspace: Workspace, room: Room) -> tuple[Rehearsal, Recipe]:
    """With the recipe to run. Raises InputError. It reads no weights, and asks no pool."""
    preflight(recipe, from_afar=True)
    models = [locate_description(path) for path in (recipe.model.path, recipe.algorithm.teacher.path) if path]
    if models[1:]:
        require_same_ids(models[1], models[0])
    layout, folder = Layout.within(room, recipe), workspace.root / "twins"
    twins = [prepare_twin(model, layout, seed, folder, workspace.digests) for seed, model in enumerate(models)]
    # A twin has its original's context, and its image tokens are sure to be in its tokenizer.
    model, teacher = twins[0].folder, twins[1].folder if twins[1:] else None
    tokenising = Tokenising(model, recipe.data, workspace)
    try:
        sets, warnings = fitting_sets(recipe, RecipeData(recipe.data, recipe.eval.sets), tokenising, model, teacher)
    except InputError as error:
        raise InputError(str(error).replace(str(model), str(models[0]))) from None
    _require_the_question(recipe, models[0])
    warnings += tuple(_tight_memory(recipe, models, sets["train"].longest))

    surveyed = []
    for key, rows in sets.items():
        file = workspace.tokens / f"trial-{secrets.token_hex(8)}.parquet"
        write_prompts(list(_spread_over(rows, tokenising)), file)
        limits = tuple(_starts_with(TRAINING_ROWS if key == "train" else HELD_OUT_ROWS, rows))
        kept = int(rows.kept.sum())
        surveyed.append(SurveyedSet(name=rows.name, rows=kept, longest=rows.longest, limits=limits, trial=file))
    rehearsal = Rehearsal(original=recipe, twins=tuple(twins), sets=tuple(surveyed), warnings=warnings)
    return rehearsal, shrunk(rehearsal, layout)


def _tight_memory(recipe: Recipe, models: list[Path], prompt_tokens: int) -> Iterator[str]:
    """As the real run's check stage would find."""
    if recipe.pool.memory_check != "skip":
        with suppress(UncountableError):
            yield from filter(None, [require_memory(Job.of(recipe, prompt_tokens=prompt_tokens, folders=models))])


def _require_the_question(recipe: Recipe, model: Path) -> None:
    """A real model's answers would show this fault, and a twin's cannot."""
    if all(source.templated for source in (*recipe.data.sources, *recipe.eval.sets)):
        return
    with suppress(jinja2.TemplateError, TypeError, ValueError):  # it may insist on something that the rows have
        prompt = Tokenizer(model, recipe.data.template_options).render([{"role": "user", "content": _QUESTION}])
        if _QUESTION not in prompt:
            raise InputError(f"The chat template of {model} leaves out the user's message. Mend the template.")


def _starts_with(wanted: int, rows: RowSet) -> Iterator[int]:
    """For each source, the `limit` that leaves so many usable rows."""
    for dataset, kept in rows.by_source(rows.kept):
        yield int(dataset.summary["row"].to_numpy()[kept][:wanted][-1]) + 1


def _spread_over(rows: RowSet, tokenising: Tokenising) -> Iterator[Prompt]:
    """Of each source, rows from its first to its last, and the first of each `data_source`."""
    first_row = 0
    for dataset, kept in rows.by_source(rows.kept):
        usable = np.flatnonzero(kept)
        names = sources_in(dataset.summary, dataset).take(usable).to_numpy(zero_copy_only=False)
        firsts = np.unique(names, return_index=True)[1][:_MOST_SOURCES]
        chosen = usable[np.union1d(firsts, np.linspace(0, len(usable) - 1, _SPREAD_ROWS).round().astype(int))]
        for batch, tokens in tokenising.of(dataset):
            for index in map(int, chosen[(chosen >= 0) & (chosen < batch.num_rows)]):
                row, text = batch.slice(index, 1).to_pylist()[0], tokens["text"][index].as_py()
                source = row["source"] or dataset.source.title
                yield Prompt(first_row + row["row"], text, [], row["answer"], source, row["columns"])
            chosen = chosen - batch.num_rows
        first_row += dataset.rows
