"""From a sweep's arguments to its plan. Whatever would make a trial a waste is refused here."""

import csv
import math
import re
from collections.abc import Sequence
from pathlib import Path

from reprise.artifacts.errors import InputError
from reprise.artifacts.formats.sweeps import Axis, SweepPlan
from reprise.artifacts.recipe.load import override_recipe
from reprise.artifacts.recipe.schema import Recipe
from reprise.tasks.checks.preflight import preflight

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE = re.compile(f"({_NUMBER}):({_NUMBER})(:log)?")
_TRIALS_OF_A_RANGE, _MOST_TRIALS = 10, 1000
_NOT_SWEPT = re.compile(r"(phases\.\d+\.)?(validation\.sets|eval|promote)\b")


def plan_sweep(
    recipe: Recipe, over: Sequence[str], seeds: Sequence[int], trials: int | None, stop_early: bool, start: Path
) -> SweepPlan:
    axes, seeds = tuple(map(_axis, over)), tuple(seeds or [recipe.seed])
    if not axes:
        raise InputError("There is nothing to sweep. Give --over KEY=A,B or --over KEY=LOW:HIGH.")
    for values, name in (([axis.key for axis in axes], "key"), (seeds, "seed")):
        if len(set(values)) < len(values):
            raise InputError(f"A {name} is given twice. Give each once.")
    if not recipe.resolved().validation.sets:
        raise InputError(
            "A sweep chooses its winner on validation, so that the gate's sets stay unseen. Set `validation.sets`."
        )
    size = math.prod(len(axis.values) for axis in axes)
    trials = (size or _TRIALS_OF_A_RANGE) if trials is None else min(trials, size or trials)
    if not 0 < trials <= _MOST_TRIALS:
        raise InputError(f"The sweep would have {trials} trials. Give --trials from 1 to {_MOST_TRIALS}.")
    for override in [
        *(f"{axis.key}={value}" for axis in axes for value in axis.extremes),
        *(f"seed={n}" for n in seeds),
    ]:
        changed = override_recipe(recipe, [override], start)
        if changed.resolved().algorithm.is_supervised != recipe.resolved().algorithm.is_supervised:
            raise InputError(f"With {override}, validation would be a loss for some trials and a score for others.")
        if changed.resolved().validation.sets != recipe.resolved().validation.sets:
            raise InputError(f"With {override}, a trial would be judged on other validation sets. Keep them alike.")
        preflight(changed)
    for axis in axes:
        phases = [override_recipe(recipe, [f"{axis.key}={value}"], start).resolved() for value in axis.extremes]
        if any(phases[index] == other for index in range(len(phases)) for other in phases[:index]):
            raise InputError(
                f"Two values of `{axis.key}` give the same run. Give each once. If a phase sets the key itself, "
                f"sweep phases.N.{axis.key}."
            )
    return SweepPlan(axes=axes, seeds=seeds, trials=trials, stops_early=stop_early, directory=str(start))


def _axis(text: str) -> Axis:
    key, _, values = (part.strip() for part in text.partition("="))
    if key == "seed":
        raise InputError("A seed is no setting to choose. Give --seeds, over which each trial is averaged.")
    if _NOT_SWEPT.match(key):
        raise InputError(f"`{key}` decides how trials are judged, so it cannot be swept. Give it as an override.")
    if found := _RANGE.fullmatch(values):
        low, high, is_log = float(found[1]), float(found[2]), bool(found[3])
        if not (0 if is_log else -math.inf) < low < high < math.inf:
            raise InputError(f"`{values}` is no range. Put the lower end first, and above 0 for `log`.")
        is_whole = all(re.fullmatch(r"[-+]?\d+", end) for end in found.groups()[:2])
        return Axis(key=key, low=low, high=high, is_log=is_log, is_whole=is_whole)
    listed = tuple(next(csv.reader([values], skipinitialspace=True), ()))
    if len(listed) < 2:
        raise InputError(f"`{text}` has no list and no range. Write KEY=A,B or KEY=LOW:HIGH, with :log if you like.")
    return Axis(key=key, values=listed)
