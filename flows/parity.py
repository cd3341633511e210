"""The parity flows: they tell whether one recipe learns alike on two set-ups, such as two back ends or accelerators."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from prefect import flow, runtime
from prefect.states import Cancelled, Completed, Failed

from reprise.artifacts.errors import InputError, RepriseError
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.formats.parity import SIDES, Margins, ParityVerdict, Terms
from reprise.artifacts.recipe.load import override_recipe
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.report.parity import describe_verdict
from reprise.artifacts.store.comparisons import Comparison
from reprise.artifacts.store.runs import RunRecord
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.parity.sides import require_comparable_training, require_distinct, require_one_task
from reprise.engines.parity.verdict import FEWEST_SEEDS
from reprise.flows.comparison.comparing import compare
from reprise.flows.comparison.inputs import ComparisonInputs
from reprise.flows.graph import run_stages
from reprise.flows.recipe_files import read_recipe
from reprise.flows.runtime.attempts import FLOW, Ending, attempt, open_or_create, require_no_work_elsewhere
from reprise.flows.runtime.cancellation import Cancel
from reprise.tasks.base.finished_run import task_of
from reprise.tasks.base.prefect_ui import log_info, log_warning
from reprise.tasks.checks.preflight import preflight


@flow(name=FLOW, persist_result=False)
def parity(
    recipe: str = "demo",
    first: list[str] | None = None,
    second: list[str] | None = None,
    seeds: list[int] = [0, 1, 2],  # noqa: B006 (the form shows it)
    margins: Margins = Margins(),  # noqa: B008
    overrides: list[str] | None = None,
    directory: str | None = None,
) -> Ending:
    """Train one recipe on two set-ups, once for each seed, and tell whether they learn alike. Nothing is registered.

    Args:
        recipe: A recipe file, or the name of a shipped recipe.
        first: The overrides that make the first side, such as train.backend=megatron, or a `pool.accelerator`.
        second: Those that make the second.
        seeds: Each side has a run with each. With fewer than three, the verdict is inconclusive.
        margins: The largest differences that still count as alike. They are stored before the first run.
        overrides: Changes to the recipe on both sides, such as train.steps=20.
        directory: The folder that relative paths start from.
    """
    workspace, start = Workspace.from_environment(), Path(directory or ".").absolute()
    # Retry in the UI starts this function again with the same id, and so finds the same runs and terms.
    runs = [[digest_of([runtime.flow_run.id, side, seed])[:12] for seed in seeds] for side in SIDES]
    comparison = Comparison(workspace, runs)
    try:
        sides = [[*(overrides or []), *(own or [])] for own in (first, second)]
        if not comparison.stored_terms():
            require_no_work_elsewhere()
        terms = comparison.stored_terms() or comparison.agree_on(margins, side_recipes(recipe, sides, seeds, start))
        if len(seeds) < FEWEST_SEEDS:
            log_warning("parity", f"with fewer than {FEWEST_SEEDS} seeds, the verdict will be inconclusive")
        if ending := _make_runs(runs, seeds, terms):
            return ending
        verdict = compare(ComparisonInputs(workspace, runs, terms.margins))
    except RepriseError as error:
        return Failed(message=f"{error}\nLog: {error.log}" if error.log else str(error))
    except Cancel:
        return Cancelled(message="The comparison is cancelled.")
    log_info("parity", describe_verdict(verdict))
    message = " ".join([f"{comparison.id}: {verdict.word}.", *verdict.notes])
    return Completed(name=verdict.word.capitalize(), message=message, data=verdict.model_dump(mode="json"))


@flow(name=FLOW, persist_result=False)
def parity_of_runs(first: list[str], second: list[str]) -> ParityVerdict:
    """For `reprise parity`, which has stored the margins."""
    try:
        return compare(ComparisonInputs(Workspace.from_environment(), [first, second], Margins()))
    except Cancel:
        raise KeyboardInterrupt from None


@flow(name=FLOW, persist_result=False)
def parity_run(run: str, recipe: str) -> Ending:
    """One seed of one side, with its recipe as JSON."""
    opened = partial(open_or_create, lambda: RunRecord(recipe=Recipe.model_validate_json(recipe)))
    return attempt(run, opened, partial(run_stages, kind="trial"))


def side_recipes(recipe: str, sides: Sequence[Sequence[str]], seeds: Sequence[int], start: Path) -> list[Recipe]:
    """Raises InputError for whatever would make the runs a waste."""
    if not seeds:
        raise InputError("`seeds` is empty. Give three or more, such as [0, 1, 2].")
    require_distinct(seeds, "The `seeds`")
    if any(each.partition("=")[0].strip() == "seed" for side in sides for each in side):
        raise InputError("An override of `seed` would have no effect. Give `seeds`.")
    recipes = [_without_patience(read_recipe(recipe, side, start)) for side in sides]
    for each in recipes:
        require_comparable_training(list(each.each_phase().values()), "The recipe")
    if recipes[0] == recipes[1]:
        raise InputError("The two sides are the same. Give `first` or `second` an override, such as of the pool.")
    require_one_task(task_of(recipes[0]), task_of(recipes[1]), "The two sides")
    if recipes[0].model.start_from == "champion":
        raise InputError("The champion could change between the runs. Set model.start_from=base, and `model.path`.")
    for seed in seeds:
        _seeded(recipes[0], seed)
    for each in recipes:
        preflight(each)
    return recipes


def _without_patience(recipe: Recipe) -> Recipe:
    """Reward curves are compared over the same steps, so the last phase makes them all."""
    if not recipe.resolved().validation.patience:
        return recipe
    phase = f"phases.{len(recipe.phases) - 1}." if recipe.phases else ""
    return override_recipe(recipe, [f"{phase}validation.patience=null"], Path())


def _seeded(recipe: Recipe, seed: int) -> Recipe:
    """`reprise retry` goes on to the promote stage, where such a run must not meet the real champion."""
    return override_recipe(recipe, [f"seed={seed}", f"promote.name={recipe.registered_name}-parity"], Path())


def _make_runs(runs: Sequence[Sequence[str]], seeds: Sequence[int], terms: Terms) -> Ending | None:
    """Gives the ending if one does not complete. The sides take turns, so that a pool that cannot work fails early."""
    for place, seed in enumerate(seeds):
        for name, side, recipe in zip(SIDES, runs, terms.recipes, strict=True):
            log_info("parity", f"seed {seed} of the {name} side is run {side[place]}")
            named = parity_run.with_options(flow_run_name=f"{name}-seed-{seed}")
            state = named(side[place], _seeded(recipe, seed).model_dump_json(), return_state=True)
            if not state.is_completed():
                message = f"Run {side[place]}, of the {name} side: {state.message}"
                return Cancelled(message=message) if state.is_cancelled() else Failed(message=message)
    return None
