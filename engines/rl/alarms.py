"""Named alarms. Those that show lasting harm stop the stage. The others warn once when their limit is crossed."""

import asyncio
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NoReturn

import pyarrow as pa

from reprise.artifacts.checkpoints import Checkpoint
from reprise.artifacts.errors import EngineError
from reprise.artifacts.events import EventLog
from reprise.artifacts.health import Health
from reprise.artifacts.recipe.schema import Alarms
from reprise.engines.concurrency import Background
from reprise.engines.rl.collapse import FEWEST_STEPS, Trend, group_rewards


class CollapseError(EngineError):
    def __init__(self, message: str, good_step: int) -> None:
        super().__init__(message)
        self.good_step = good_step

    def naming(self, good: Checkpoint | None, is_supervised: bool) -> EngineError:
        kept = "No checkpoint is known to be from before it."
        if good:
            kept = f"The last good checkpoint is {good.folder}, which `reprise convert` exports."
            kept += "" if is_supervised else f" To put it to the gate, retry with `train.steps={good.state.step}`."
        return EngineError(
            f"{self} {kept} A retry passes over what has been saved since. "
            "A lower `train.optimizer.learning_rate` is the usual cure."
        )


class Watch:
    def __init__(self, limits: Alarms, events: EventLog, background: Background, health: Health | None = None) -> None:
        self._limits = limits
        self._events = events
        self._background = background
        self._raised: set[str] = set()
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
            raise EngineError(self._raise("gap", step, f"{problem}, under the same weights. Check the raw settings"))
        self._warn_once("gap", step, gap > limit, f"{problem}: the weights move fast for tokens so old")

    def check_rewards(self, step: int, samples: pa.Table, open_draws: Sequence[int]) -> None:
        """With the filtered groups: of the trained ones alone, dynamic sampling would keep the reward in the middle."""
        if problem := self._trend.note_rewards(group_rewards(samples), min(open_draws, default=math.inf)):
            self._collapse("reward_collapse", step, problem)

    def check_filtered(self, step: int, samples: pa.Table) -> None:
        """Of a step that could not be filled, and that has drawn the prompts of many."""
        groups = group_rewards(samples)
        size = max(1, len(groups) // FEWEST_STEPS)
        for start in range(0, len(groups), size):
            if problem := self._trend.note_rewards(groups[start : start + size]):
                self._collapse("reward_collapse", step, problem)

    def check_entropy(self, step: int, metrics: Mapping[str, float], learns_from_rewards: bool) -> None:
        """A task that is solved has a low entropy too."""
        entropy, limit = metrics.get("entropy", math.inf), self._limits.min_entropy
        problem = f"the entropy is {entropy:.3g}, below {limit:g} (`alarms.min_entropy`)"
        if entropy < limit and learns_from_rewards and self._trend.is_stuck:
            stuck = "no group's rewards differ any more, and most responses are wrong, as they were at the start"
            self._collapse("entropy_collapse", step, f"{problem}, {stuck}")
        self._warn_once("low_entropy", step, entropy < limit, problem)

    def check_loss(self, step: int, metrics: Mapping[str, float]) -> None:
        """Of SFT. An update that was skipped has none."""
        if "loss" in metrics and (problem := self._trend.note_loss(step, metrics["loss"])):
            self._collapse("loss_collapse", step, problem)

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

    def _warn_once(self, name: str, step: int, is_crossed: bool, problem: str) -> None:
        if is_crossed and name not in self._raised:
            self._raise(name, step, problem)
        self._raised = self._raised | {name} if is_crossed else self._raised - {name}

    def _collapse(self, name: str, step: int, problem: str) -> NoReturn:
        raise CollapseError(self._raise(name, step, problem), self._trend.health.good_step)

    def _raise(self, name: str, step: int, problem: str) -> str:
        self._events.alarm(name, step, message := f"Alarm `{name}` at step {step}: {problem}.")
        return message
