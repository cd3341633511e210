"""Prepares a rehearsal: checks the recipe at its full size, since shrinking would hide faults, and then shrinks it."""

import secrets
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import jinja2
import numpy as np

from reprise.artifacts.data.sets.row_sets import RowSet, sources_in
from reprise.artifacts.data.tokens.prompts import Prompt, write_prompts
from reprise.artifacts.data.tokens.tokenising import DatasetTokenizer
from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.errors import InputError
from reprise.artifacts.files.chat_template import with_chat_template
from reprise.artifacts.files.model_files import locate_description
from reprise.artifacts.formats.rehearsals import Rehearsal, RehearsalSet, TinyModel
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.models.param_count import UncountableError
from reprise.engines.planning.job import Job, in_phase
from reprise.engines.planning.verdict import require_memory
from reprise.engines.rehearsal.layout import Layout, Room
from reprise.engines.rehearsal.shrinking import HELD_OUT_ROWS, TRAINING_ROWS, shrunk
from reprise.engines.rehearsal.tiny_model import prepare_tiny_model
from reprise.engines.rl.schedules import require_schedule
from reprise.tasks.checks.data import RecipeData, fitting_sets, require_same_ids
from reprise.tasks.checks.preflight import preflight

_USER_MESSAGE = "REPRISE-USER"
_SPREAD_ROWS, _MOST_SOURCES = 8, 32


def plan_rehearsal(recipe: Recipe, workspace: Workspace, room: Room) -> tuple[Rehearsal, Recipe]:
    """Gives the rehearsal and its small recipe, or raises InputError. It reads no weights, and asks no pool."""
    preflight(recipe, rehearsing=True)
    phases, layouts = recipe.each_phase(), dict[str, Layout]()
    model, *teachers = map(locate_description, (recipe.model.path, *recipe.teachers))
    model = with_chat_template(model, recipe.model.chat_template, workspace.templates)
    for teacher in teachers:
        require_same_ids(teacher, model)
    for name, phase in phases.items():
        with in_phase(name):
            layouts[name] = Layout.within(room, phase)
    tiny_models = [
        prepare_tiny_model(original, list(layouts.values()), seed, workspace.root / "twins", workspace.digests)
        for seed, original in enumerate([model, *teachers])
    ]

    summaries, warnings = list[RehearsalSet](), list[str]()
    for number, (name, phase) in enumerate(phases.items()):
        path = phase.algorithm.teacher.path
        places = [0, 1 + recipe.teachers.index(path)] if path else [0]
        originals = [[model, *teachers][place] for place in places]
        with in_phase(name):
            # A tiny model has its original's context, and its image tokens are sure to be in its tokenizer.
            tokenising = DatasetTokenizer(tiny_models[0].folder, phase.data, workspace)
            sets, found = _fitting(
                phase, list(phases.values()), tokenising, [tiny_models[place] for place in places], model
            )
            _require_user_message(phase, model)
            require_schedule(phase.with_steps(int(sets["train"].kept.sum())).train)
            warnings += [*found, *_memory_warnings(phase, number if name else None, originals, sets)]
        # Every phase's export is evaluated as the last one's is.
        own = [key for key in sets if number == len(phases) - 1 or not key.startswith("eval/")]
        summaries += [_summarise(name, key, sets[key], tokenising, workspace) for key in own]
    unique = tuple(dict.fromkeys(warnings))
    rehearsal = Rehearsal(original=recipe, twins=tuple(tiny_models), sets=tuple(summaries), warnings=unique)
    return rehearsal, shrunk(rehearsal, layouts)


def _fitting(
    phase: Recipe, phases: list[Recipe], tokenising: DatasetTokenizer, tiny_models: list[TinyModel], original: Path
) -> tuple[dict[str, RowSet], tuple[str, ...]]:
    """The tiny models are the model's and the teacher's. An error names the original."""
    model, teacher = tiny_models[0].folder, tiny_models[1].folder if tiny_models[1:] else None
    try:
        return fitting_sets(phase, RecipeData.of(phase, phases=phases), tokenising, model, teacher)
    except InputError as error:
        raise InputError(str(error).replace(str(model), str(original))) from None


def _summarise(phase: str, key: str, rows: RowSet, tokenising: DatasetTokenizer, workspace: Workspace) -> RehearsalSet:
    trial = None if rows.is_supervised else workspace.tokens / f"trial-{secrets.token_hex(8)}.parquet"
    if trial:
        write_prompts(list(_spread_over(rows, tokenising)), trial)
    return RehearsalSet(
        phase=phase,
        name=rows.name,
        rows=int(rows.kept.sum()),
        longest=rows.longest,
        longest_example=rows.longest_example,
        limits=tuple(_limits_for(TRAINING_ROWS if key == "train" else HELD_OUT_ROWS, rows)),
        trial=trial,
    )


def _memory_warnings(recipe: Recipe, phase: int | None, models: list[Path], sets: dict[str, RowSet]) -> Iterator[str]:
    """The warnings that the check stage of the real run would give."""
    train = sets["train"]
    if recipe.pool.memory_check != "skip":
        with suppress(UncountableError):
            job = Job.of(
                recipe,
                prompt_tokens=train.longest,
                example_tokens=max(each.longest_example for each in sets.values()),
                held_out_tokens=max(each.longest for each in sets.values() if each is not train),
                rows=int(train.kept.sum()),
                folders=models,
                phase=phase,
            )
            yield from filter(None, [require_memory(job)])


def _require_user_message(recipe: Recipe, model: Path) -> None:
    """A real model's responses would show this fault, and a tiny model's cannot."""
    if all(source.templated for source in (*recipe.data.sources, *recipe.eval.sets)):
        return
    with suppress(jinja2.TemplateError, TypeError, ValueError):  # it may insist on something that the rows have
        prompt = Tokenizer(model, recipe.data.template_options).render([{"role": "user", "content": _USER_MESSAGE}])
        if _USER_MESSAGE not in prompt:
            raise InputError(f"The chat template of {model} leaves out the user's message. Fix the template.")


def _limits_for(wanted: int, rows: RowSet) -> Iterator[int]:
    """For each source, the `limit` that leaves so many usable prompts."""
    for dataset, kept in rows.by_source(rows.kept):
        yield int(np.unique(dataset.ranks[kept])[:wanted][-1]) + 1


def _spread_over(rows: RowSet, tokenising: DatasetTokenizer) -> Iterator[Prompt]:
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
        first_row += dataset.rows_read
