"""Named alarms. Each warns once when its limit is crossed, or stops the stage if the recipe says so."""

import asyncio
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from statistics import fmean

from reprise.artifacts.errors import EngineError
from reprise.artifacts.events import EventLog
from reprise.artifacts.recipe.schema import Alarm, Alarms
from reprise.engines.concurrency import Background


class Watch:
    def __init__(self, limits: Alarms, events: EventLog, background: Background) -> None:
        self._limits = limits
        self._events = events
        self._background = background
        self._raised: set[Alarm] = set()
        self._rewards: deque[float] = deque(maxlen=limits.reward_window)
        self._best_reward: float | None = None

    def check(self, step: int, metrics: Mapping[str, float]) -> None:
        found = dict(self._problems(metrics))
        new, self._raised = [name for name in found if name not in self._raised], set(found)
        for name in sorted(new, key=lambda name: name in self._limits.stop):
            self._raise(name, step, found[name])

    @contextmanager
    def timing(self, step: int) -> Iterator[None]:
        self._timer = self._background.start(self._stall(step))
        try:
            yield
        finally:
            self._timer.cancel()

    @contextmanager
    def not_timing(self, step: int) -> Iterator[None]:
        """Within `timing`, whose time starts anew afterwards."""
        self._timer.cancel()
        yield
        self._timer = self._background.start(self._stall(step))

    async def _stall(self, step: int) -> None:
        seconds = self._limits.stall_seconds
        await asyncio.sleep(seconds)
        self._raise("stall", step, f"the step has not ended after {seconds:g} s (`alarms.stall_seconds`)")

    def _problems(self, metrics: Mapping[str, float]) -> Iterator[tuple[Alarm, str]]:
        limits = self._limits
        if (gap := metrics.get("logprob_gap", 0)) > limits.max_gap:
            difference = f"the generators' log-probabilities differ from the trainer's by {gap:.3g}"
            yield (
                "gap",
                f"{difference}, above {limits.max_gap:g} (`alarms.max_gap`): their weights are wrong or too old",
            )
        if (entropy := metrics.get("entropy", limits.min_entropy)) < limits.min_entropy:
            yield (
                "entropy_collapse",
                f"the entropy is {entropy:.3g}, below {limits.min_entropy:g} (`alarms.min_entropy`)",
            )
        # Of the trained groups alone, dynamic sampling would keep the reward in the middle.
        self._rewards.append(metrics["reward_with_filtered"])
        if len(self._rewards) == limits.reward_window:
            reward = fmean(self._rewards)
            best = self._best_reward = reward if self._best_reward is None else max(reward, self._best_reward)
            if best - reward > limits.max_reward_drop:
                yield (
                    "reward_collapse",
                    f"the reward has fallen from {best:.2f} to {reward:.2f} (`alarms.max_reward_drop`)",
                )

    def _raise(self, name: Alarm, step: int, problem: str) -> None:
        message = f"Alarm `{name}` at step {step}: {problem}."
        self._events.alarm(name, step, message)
        if name in self._limits.stop:
            raise EngineError(f"{message} To go on regardless, take it out of `alarms.stop`.")
