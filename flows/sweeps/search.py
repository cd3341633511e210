"""Optuna's part in a sweep: which values to try next, and when a trial is too poor to finish.

The study is rebuilt from the sweep's own record for each question, so a sweep that was killed decides as it would have.
"""

import math
from collections.abc import Mapping

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from reprise.artifacts.formats.sweeps import Axis, Sweep

_RANDOM_TRIALS = 5
_TRIALS_BEFORE_STOPPING = 2
_VALIDATIONS_BEFORE_STOPPING = 2
_STATES = {"completed": TrialState.COMPLETE, "stopped": TrialState.PRUNED, "failed": TrialState.FAIL}
_MOST_DRAWS = 50


def next_values(sweep: Sweep) -> dict[str, str] | None:
    """A whole grid is tried in order, and anything else as the TPE sampler proposes. None if all has been tried."""
    plan, tried = sweep.plan, [trial.values for trial in sweep.trials]
    if len(tried) >= plan.trials:
        return None
    if plan.is_whole_grid:
        return dict(zip((axis.key for axis in plan.axes), plan.grid[len(tried)], strict=True))
    for draw in range(_MOST_DRAWS):
        # It may propose a point again, which would only repeat a run.
        study = _study(sweep, is_random=draw > 0, seed=len(tried) * _MOST_DRAWS + draw)
        proposed = study.ask({axis.key: _distribution(axis) for axis in plan.axes}).params
        values = {axis.key: _text(axis, proposed[axis.key]) for axis in plan.axes}
        if values not in tried:
            return values
    return None


def is_poor(sweep: Sweep, curve: Mapping[int, float]) -> bool:
    """Whether its best score so far is below the median of the completed trials at this step."""
    if not sweep.plan.stops_early or len(curve) < _VALIDATIONS_BEFORE_STOPPING:
        return False
    trial = _study(sweep).ask()
    for step, score in sorted(curve.items()):
        trial.report(score, step)
    return trial.should_prune()


def _study(sweep: Sweep, is_random: bool = False, seed: int = 0) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(
        n_startup_trials=len(sweep.trials) + 1 if is_random else _RANDOM_TRIALS, seed=seed
    )
    pruner = optuna.pruners.MedianPruner(n_startup_trials=_TRIALS_BEFORE_STOPPING)
    study, axes = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner), sweep.plan.axes
    for trial in sweep.trials:
        if trial.state in _STATES:
            study.add_trial(
                optuna.trial.create_trial(
                    state=_STATES[trial.state],
                    value=trial.score,
                    params={axis.key: _value(axis, trial.values[axis.key]) for axis in axes},
                    distributions={axis.key: _distribution(axis) for axis in axes},
                    intermediate_values=trial.curve,
                )
            )
    return study


def _distribution(axis: Axis) -> BaseDistribution:
    if axis.values:
        return CategoricalDistribution(axis.values)
    if axis.is_whole:
        return IntDistribution(int(axis.low), int(axis.high), log=axis.is_log)
    return FloatDistribution(axis.low, axis.high, log=axis.is_log)


def _text(axis: Axis, value: float | str) -> str:
    """With three digits beyond those that the range's ends share, which is enough, and easier to read."""
    if not isinstance(value, float):
        return str(value)
    digits = 3 + max(0, round(math.log10(max(abs(axis.low), abs(axis.high)) / (axis.high - axis.low))))
    return str(min(axis.high, max(axis.low, float(f"{value:.{digits}g}"))))


def _value(axis: Axis, text: str) -> float | str:
    return text if axis.values else int(text) if axis.is_whole else float(text)
