"""Tells a collapse from noise and from a solved task, and notes the last step whose weights did well."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from statistics import fmean, median

import pyarrow as pa

from reprise.artifacts.health import WINDOW_GROUPS, WINDOW_STEPS, GroupReward, Health
from reprise.artifacts.rollouts import scored_rows

Steps = Sequence[Sequence[GroupReward]]

FEWEST_STEPS, _FEWEST_GROUPS = 3, 32
# For one comparison. A run makes thousands.
_CHANCE, _ERRORS = 1e-7, 3
# Weights are good while they have lost less than this part of what a collapse takes.
_GOOD_BELOW = 0.4
_LOSS_STEPS, _LOSS_RISE = 20, 2.0


def group_rewards(samples: pa.Table) -> list[GroupReward]:
    rows = scored_rows(samples.select(["group", "reward", "right", "versions"]))
    groups: dict[int, list[tuple[float, bool, int]]] = {}
    columns = (rows[name].to_pylist() for name in ("group", "reward", "right"))
    for draw, reward, right, versions in zip(*columns, rows["versions"], strict=True):
        groups.setdefault(draw, []).append((reward, right, versions[0].as_py() if len(versions) else 0))
    found = []
    for draw, own in sorted(groups.items()):
        rewards, rights, oldest = zip(*own, strict=True)
        found.append(
            GroupReward(draw, fmean(rewards), min(rewards), fmean(rights), len(set(rewards)) == 1, min(oldest))
        )
    return found


class Trend:
    def __init__(self, health: Health, collapse_share: float) -> None:
        self.health = health.model_copy()
        self._share = collapse_share

    def note_rewards(self, groups: Iterable[GroupReward], first_open_draw: float = math.inf) -> str | None:
        """Describes the collapse, if there is one.

        Groups count in the order of their draws, since easy prompts finish first and would set a mark too high.
        """
        health = self.health
        arrived = sorted([*health.waiting, *groups])
        health.waiting = [each for each in arrived if each.draw >= first_open_draw]
        if not (counted := [each for each in arrived if each.draw < first_open_draw]):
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
        """Of SFT. Describes the collapse, if there is one."""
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
            if best and best[-1].draw < since[0].draw:
                yield best, since

    def _has_collapsed(self, before: Sequence[GroupReward], since: Sequence[GroupReward]) -> bool:
        """The fall must be real, and deep even if the latest prompts were unusually hard."""
        mean = _mean(since)
        if self._loss(before, mean) <= self._share:
            return False
        if _mean(before) <= 0 and _right(since) >= max(0.5, _right(before)):  # a penalty has grown, and no more
            return False
        error = math.sqrt(fmean([(each.mean - mean) ** 2 for each in since]) / (len(since) - 1))
        return self._loss(before, mean + _ERRORS * error) > self._share and _chance(before, since) < _CHANCE

    def _note_good_step(self) -> None:
        health = self.health
        if not _has(steps := _last(health.latest, FEWEST_STEPS, _FEWEST_GROUPS), FEWEST_STEPS, _FEWEST_GROUPS):
            return
        # Before a window is full, the mark is the run's start.
        mark, recent = health.best or _joined(health.latest[:FEWEST_STEPS]), _joined(steps)
        health.is_falling = _is_idle(recent) or self._loss(mark, _mean(recent)) > _GOOD_BELOW * self._share
        if not health.is_falling:
            health.good_step = max(health.good_step, min(each.version for each in steps[0]))

    def _loss(self, before: Sequence[GroupReward], mean: float) -> float:
        """As a share of what was earned above the floor."""
        earned = _mean(before) - self.health.floor
        return (_mean(before) - mean) / earned if earned > 0 else 0.0


def _is_idle(groups: Sequence[GroupReward]) -> bool:
    return all(each.is_flat for each in groups) and _right(groups) < 0.5


def _right(groups: Sequence[GroupReward]) -> float:
    return fmean(each.right for each in groups)


def _chance(before: Sequence[GroupReward], since: Sequence[GroupReward]) -> float:
    """That so many of the good groups come first by luck: Fisher's exact test, which rare successes do not fool."""
    middle = (_mean(before) + _mean(since)) / 2
    first, later = (sum(each.mean > middle for each in groups) for groups in (before, since))
    good, total = first + later, len(before) + len(since)
    counts = range(first, min(good, len(before)) + 1)
    logs = (_log_choose(good, n) + _log_choose(total - good, len(before) - n) for n in counts)
    return sum(math.exp(each - _log_choose(total, len(before))) for each in logs)


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


def _last(steps: list[list[GroupReward]], count: int, groups: int) -> list[list[GroupReward]]:
    """The fewest that have both, or else all."""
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
