"""The alarms of a training run (`alarms` in the recipe).

Those that show lasting harm, such as a collapse of the reward, stop the stage. The others warn once when their limit
is crossed.
"""

import asyncio
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from statistics import fmean, median
from typing import NoReturn

from reprise.artifacts.errors import EngineError
from reprise.artifacts.formats.checkpoints import WINDOW_GROUPS, WINDOW_STEPS, Checkpoint, GroupReward, Health
from reprise.artifacts.formats.events import EventLog
from reprise.artifacts.recipe.schema import Alarms
from reprise.engines.rollout.groups import Summary, rewarded
from reprise.engines.system.concurrency import Background

Steps = Sequence[Sequence[GroupReward]]

FEWEST_STEPS, _FEWEST_GROUPS = 3, 32
# How sure one comparison must be, since a run makes thousands.
_P_VALUE, _STANDARD_ERRORS = 1e-7, 3
# Weights are good while they have lost less than this part of what a collapse takes.
_GOOD_BELOW = 0.4
_LOSS_STEPS, _LOSS_RISE = 20, 2.0


class CollapseError(EngineError):
    def __init__(self, message: str, good_step: int) -> None:
        super().__init__(message)
        self.good_step = good_step

    def with_checkpoint(self, good: Checkpoint | None, is_supervised: bool) -> EngineError:
        kept = "No checkpoint is known to be from before it."
        if good:
            kept = f"The last good checkpoint is {good.folder}, which `reprise convert` exports."
            kept += "" if is_supervised else f" To put it to the gate, retry with `train.steps={good.state.step}`."
        forking = f", and `reprise fork RUN --step {good.state.step}` goes on from there with one" if good else ""
        return EngineError(
            f"{self} {kept} A retry passes over what has been saved since. "
            f"A lower `train.optimizer.learning_rate` is the usual cure{forking}."
        )


class AlertMonitor:
    def __init__(self, limits: Alarms, events: EventLog, background: Background, health: Health | None = None) -> None:
        self._limits = limits
        self._events = events
        self._background = background
        self._reported: set[str] = set()
        self._trend = Trend(health or Health(), limits.collapse_share)

    @property
    def health(self) -> Health:
        """As it is now, for a checkpoint."""
        return self._trend.health.model_copy()

    def check_gap(self, step: int, metrics: Mapping[str, float], updates_per_step: int) -> None:
        """Old tokens and a step's later updates widen the gap. Without them, the two engines disagree."""
        gap, limit = metrics.get("logprob_gap", 0), self._limits.max_gap
        difference = f"the generators' log-probabilities differ from the trainer's by {gap:.3g}"
        problem = f"{difference}, above {limit:g} (`alarms.max_gap`)"
        if gap > limit and not metrics["max_staleness"] and updates_per_step == 1:
            raise EngineError(self._report("gap", step, f"{problem}, under the same weights. Check the raw settings"))
        self._warn_once("gap", step, gap > limit, f"{problem}: the weights move fast for tokens so old")

    def check_rewards(self, step: int, samples: Sequence[Summary], pending: Sequence[int]) -> None:
        """`samples` must include the filtered groups, or dynamic sampling would hide a fall of the reward."""
        if problem := self._trend.note_rewards(group_rewards(samples), min(pending, default=math.inf)):
            self._collapse("reward_collapse", step, problem)

    def check_filtered(self, step: int, samples: Sequence[Summary]) -> None:
        """For a step that dynamic sampling could not fill, and that has used up the prompts of many steps."""
        groups = group_rewards(samples)
        size = max(1, len(groups) // FEWEST_STEPS)
        for start in range(0, len(groups), size):
            if problem := self._trend.note_rewards(groups[start : start + size]):
                self._collapse("reward_collapse", step, problem)

    def check_entropy(self, step: int, metrics: Mapping[str, float], learns_from_rewards: bool) -> None:
        """A low entropy alone only warns, since a task that is solved has one too."""
        entropy, limit = metrics.get("entropy", math.inf), self._limits.min_entropy
        problem = f"the entropy is {entropy:.3g}, below {limit:g} (`alarms.min_entropy`)"
        if entropy < limit and learns_from_rewards and self._trend.is_stuck:
            stuck = "no group's rewards differ any more, and most responses are wrong, as they were at the start"
            self._collapse("entropy_collapse", step, f"{problem}, {stuck}")
        self._warn_once("low_entropy", step, entropy < limit, problem)

    def check_loss(self, step: int, metrics: Mapping[str, float]) -> None:
        """For SFT. An update that was skipped has no loss."""
        if "loss" in metrics and (problem := self._trend.note_loss(step, metrics["loss"])):
            self._collapse("loss_collapse", step, problem)

    @contextmanager
    def timing(self, step: int) -> Iterator[None]:
        """Warns if the block takes longer than `alarms.stall_seconds`."""
        self._timer = self._background.start(self._stall(step))
        try:
            yield
        finally:
            self._timer.cancel()

    @contextmanager
    def not_timing(self, step: int) -> Iterator[None]:
        """For a wait within `timing` that is no stall. The time starts anew afterwards."""
        self._timer.cancel()
        yield
        self._timer = self._background.start(self._stall(step))

    async def _stall(self, step: int) -> None:
        seconds = self._limits.stall_seconds
        await asyncio.sleep(seconds)
        self._report("stall", step, f"the step has not ended after {seconds:g} s (`alarms.stall_seconds`)")

    def _warn_once(self, name: str, step: int, is_crossed: bool, problem: str) -> None:
        if is_crossed and name not in self._reported:
            self._report(name, step, problem)
        self._reported = self._reported | {name} if is_crossed else self._reported - {name}

    def _collapse(self, name: str, step: int, problem: str) -> NoReturn:
        raise CollapseError(self._report(name, step, problem), self._trend.health.good_step)

    def _report(self, name: str, step: int, problem: str) -> str:
        self._events.alarm(name, step, message := f"Alarm `{name}` at step {step}: {problem}.")
        return message


class Trend:
    """Tells a collapse from noise and from a solved task, and notes the last step whose weights did well."""

    def __init__(self, health: Health, collapse_share: float) -> None:
        self.health = health.model_copy()
        self._share = collapse_share

    def note_rewards(self, groups: Iterable[GroupReward], first_pending: float = math.inf) -> str | None:
        """Describes the collapse, if there is one.

        Groups count in the order of their prompts, since easy prompts finish first and would set the mark too high.
        So those after `first_pending`, the first prompt that is still being sampled, wait for a later step.
        """
        health = self.health
        arrived = sorted([*health.waiting, *groups])
        health.waiting = [each for each in arrived if each.prompt_index >= first_pending]
        if not (counted := [each for each in arrived if each.prompt_index < first_pending]):
            return None
        health.latest = _last([*health.latest, counted], 2 * WINDOW_STEPS, 2 * WINDOW_GROUPS)
        window = _last(health.latest, WINDOW_STEPS, WINDOW_GROUPS)
        health.floor = min(health.floor, median(min(each.lowest for each in step) for step in window))
        for before, since in self._comparisons():
            if self._has_collapsed(before, since):
                return f"the reward has fallen from {_mean(before):.3g} to {_mean(since):.3g} (`alarms.collapse_share`)"
        if self._window and (not health.best or _mean(self._window) > _mean(health.best)):
            health.best = self._window
            health.opening = _mean(health.best) if health.opening is None else health.opening
        self._note_good_step()
        return None

    @property
    def is_stuck(self) -> bool:
        """No group of a whole window has had a gradient, most responses are wrong, and nothing has been gained."""
        window, opening = self._window, self.health.opening
        return bool(window) and opening is not None and _is_idle(window) and _mean(window) <= opening

    def note_loss(self, step: int, loss: float) -> str | None:
        """For SFT. Describes the collapse, if there is one."""
        health = self.health
        health.losses = [*health.losses, loss][-_LOSS_STEPS:]
        mean = fmean(health.losses)
        best = health.best_loss = mean if health.best_loss is None else min(health.best_loss, mean)
        if len(health.losses) == _LOSS_STEPS and min(health.losses) > best + _LOSS_RISE:
            return f"the loss has risen from {best:.3g} to {mean:.3g}, and has stayed up for {_LOSS_STEPS} steps"
        health.is_falling = fmean(health.losses[-FEWEST_STEPS:]) > best + _GOOD_BELOW * _LOSS_RISE
        if not health.is_falling:
            health.good_step = max(health.good_step, step - FEWEST_STEPS)
        return None

    @property
    def _window(self) -> list[GroupReward]:
        """Empty until it is full."""
        steps = _last(self.health.latest, WINDOW_STEPS, WINDOW_GROUPS)
        return _joined(steps) if _has(steps, WINDOW_STEPS, WINDOW_GROUPS) else []

    def _comparisons(self) -> Iterator[tuple[list[GroupReward], list[GroupReward]]]:
        """The fall may have begun at any of the latest steps."""
        latest, best = self.health.latest, self.health.best
        for start in range(len(latest) - FEWEST_STEPS, 0, -1):
            since = _joined(latest[start:])
            yield _joined(_last(latest[:start], WINDOW_STEPS, WINDOW_GROUPS)), since
            if best and best[-1].prompt_index < since[0].prompt_index:
                yield best, since

    def _has_collapsed(self, before: Sequence[GroupReward], since: Sequence[GroupReward]) -> bool:
        """The fall must be real, and deep even if the latest prompts were unusually hard."""
        mean = _mean(since)
        if self._fall(before, mean) <= self._share:
            return False
        if _mean(before) <= 0 and _right(since) >= max(0.5, _right(before)):  # a penalty has grown, and no more
            return False
        error = math.sqrt(fmean([(each.mean - mean) ** 2 for each in since]) / (len(since) - 1))
        return self._fall(before, mean + _STANDARD_ERRORS * error) > self._share and _p_value(before, since) < _P_VALUE

    def _note_good_step(self) -> None:
        health = self.health
        if not _has(steps := _last(health.latest, FEWEST_STEPS, _FEWEST_GROUPS), FEWEST_STEPS, _FEWEST_GROUPS):
            return
        # Before a window is full, the mark is the run's start.
        mark, recent = health.best or _joined(health.latest[:FEWEST_STEPS]), _joined(steps)
        health.is_falling = _is_idle(recent) or self._fall(mark, _mean(recent)) > _GOOD_BELOW * self._share
        if not health.is_falling:
            health.good_step = max(health.good_step, min(each.version for each in steps[0]))

    def _fall(self, before: Sequence[GroupReward], mean: float) -> float:
        """The fall from `before` to `mean`, as a share of what was earned above the floor."""
        earned = _mean(before) - self.health.floor
        return (_mean(before) - mean) / earned if earned > 0 else 0.0


def group_rewards(samples: Sequence[Summary]) -> list[GroupReward]:
    groups: dict[int, list[tuple[float, bool, int]]] = {}
    for each in rewarded(samples):
        groups.setdefault(each.group, []).append((each.reward or 0.0, each.right, each.first_version))
    found = []
    for prompt_index, own in sorted(groups.items()):
        rewards, rights, oldest = zip(*own, strict=True)
        found.append(
            GroupReward(prompt_index, fmean(rewards), min(rewards), fmean(rights), len(set(rewards)) == 1, min(oldest))
        )
    return found


def _is_idle(groups: Sequence[GroupReward]) -> bool:
    return all(each.is_flat for each in groups) and _right(groups) < 0.5


def _right(groups: Sequence[GroupReward]) -> float:
    return fmean(each.right for each in groups)


def _p_value(before: Sequence[GroupReward], since: Sequence[GroupReward]) -> float:
    """The chance that so many good groups come first by luck. Rare successes do not fool Fisher's exact test."""
    middle = (_mean(before) + _mean(since)) / 2
    first, later = (sum(each.mean > middle for each in groups) for groups in (before, since))
    good, total = first + later, len(before) + len(since)
    counts = range(first, min(good, len(before)) + 1)
    logs = (_log_choose(good, n) + _log_choose(total - good, len(before) - n) for n in counts)
    return sum(math.exp(each - _log_choose(total, len(before))) for each in logs)


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


def _last(steps: list[list[GroupReward]], count: int, groups: int) -> list[list[GroupReward]]:
    """The fewest latest steps that number `count` and hold `groups` groups, or else all."""
    for taken, step in enumerate(reversed(steps), 1):
        if (groups := groups - len(step)) <= 0 and taken >= count:
            return steps[-taken:]
    return steps


def _has(steps: Steps, count: int, groups: int) -> bool:
    return len(steps) >= count and sum(map(len, steps)) >= groups


def _joined(steps: Steps) -> list[GroupReward]:
    return list(chain.from_iterable(steps))


def _mean(groups: Sequence[GroupReward]) -> float:
    return fmean([each.mean for each in groups])
