"""The checks of a trainer, as the only rank on its device."""

import asyncio
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

from reprise.artifacts.formats.doctor import Check, CheckState
from reprise.artifacts.recipe.schema import Precision, Recipe
from reprise.engines.device_check.cases import Expected, examples_for, longest_batch
from reprise.engines.orchestrator.batches import fine_tune, summed_loss, train_step
from reprise.engines.orchestrator.own_rank import OwnRank, held_groups
from reprise.engines.planning.job import Job
from reprise.engines.planning.plan import MARGIN, TRAINER, Plan
from reprise.engines.system.process_groups import host_store, join_world
from reprise.engines.system.processes import LOOPBACK
from reprise.engines.trainers.backends import start_rank
from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.memory.footprint import GIB
from reprise.engines.trainers.micro_batches import loss_tokens

# For the mean difference in log-probability, and for the relative one of a gradient's norm or of an update's effect.
TOLERANCES: dict[Precision, float] = {"float32": 1e-3, "bfloat16": 0.05}


def verdict(name: str, holds: bool, detail: str) -> Check:
    return Check(name=name, state="passed" if holds else "failed", detail=detail)


def trainer_settings(job: Job) -> TrainerSettings:
    recipe = job.recipe
    model, seconds = Path(recipe.model.path), recipe.pool.timeout_seconds
    train = recipe.train.model_copy(update={"steps": 100})
    return TrainerSettings(
        model, recipe.pool.accelerator, job.precision, train, job.method, 1.0, recipe.seed, seconds, colocated=True
    )


class TrainerChecks:
    def __init__(self, job: Job, expected: Expected) -> None:
        """The process must have taken its device, and prepared the back end."""
        self._job, self._expected = job, expected
        self._recipe: Recipe = job.recipe
        self._examples = examples_for(Path(job.recipe.model.path))
        self._tolerance = TOLERANCES[job.precision]

    def run(self) -> Iterator[Check]:
        accelerator, timeout = self._job.accelerator, timedelta(seconds=self._recipe.pool.timeout_seconds)
        join_world(*host_store(LOOPBACK, 1, accelerator.collective_backend, timeout), 0, timeout)
        with accelerator.peak_memory() as peak:
            self.trainer: Any = start_rank(trainer_settings(self._job), trains=True)
            self._ranks: Any = OwnRank(self.trainer)
            yield self._logprobs()
            yield self._sft_step()
            for _ in range(2):
                self._timed_step()
        yield self._memory(peak())
        yield self._mfu()
        yield self._offload()
        yield self._save_and_resume()

    def _logprobs(self) -> Check:
        example = self._examples[0]
        found = self.trainer.logprobs([*example.token_ids, *example.response_ids])
        error = fmean(abs(own - right) for own, right in zip(found, self._expected.logprobs, strict=True))
        return verdict("log-probabilities", error <= self._tolerance, f"{error:.2g} from transformers' on average")

    def _sft_step(self) -> Check:
        right, metrics = self._expected, asyncio.run(fine_tune(self._ranks, self._examples))
        after = asyncio.run(summed_loss(self._ranks, self._examples)) / loss_tokens(self._examples)
        ratios = metrics["grad_norm"] / right.grad_norm, (metrics["loss"] - after) / (right.loss - right.loss_after)
        detail = (
            f"the loss went from {metrics['loss']:.3f} to {after:.3f} with a gradient of {metrics['grad_norm']:.3f}, "
            f"and in transformers from {right.loss:.3f} to {right.loss_after:.3f} with {right.grad_norm:.3f}"
        )
        return verdict("SFT step", all(abs(each - 1) <= self._tolerance for each in ratios), detail)

    def _timed_step(self) -> float:
        """Gives its operations a second."""
        groups, start = held_groups(longest_batch(self._recipe)), time.perf_counter()
        metrics = asyncio.run(train_step(self._ranks, groups))
        self._job.accelerator.synchronize()
        return metrics["operations/trainer"] / (time.perf_counter() - start)

    def _memory(self, measured: int) -> Check:
        (footprint,) = (group.footprint for group in Plan(self._job).device_groups if group.role == TRAINER)
        planned = footprint.peak + footprint.host * self._job.on_host
        excess = measured / planned - 1
        state: CheckState = "failed" if excess > MARGIN else "warning" if excess < -MARGIN else "passed"
        detail = f"tensors took up to {measured / GIB:.3g} GiB, and the plan says {planned / GIB:.3g} ({excess:+.0%})"
        return Check(name="memory", state=state, detail=detail)

    def _mfu(self) -> Check:
        rate, peak = self._timed_step(), self.trainer.peak_rate()
        detail = f"{rate / peak:.0%} of the {peak / 1e12:.3g} TFLOP/s that a matrix product reaches"
        # A step that outruns a bare product has not waited for the device.
        return verdict("MFU", rate < peak, detail)

    def _offload(self) -> Check:
        before, free = self.trainer.checksums(), self._free_gib()
        start = time.perf_counter()
        self.trainer.release_memory(keep_weights=False)
        seconds, freed = time.perf_counter() - start, self._free_gib() - free
        start = time.perf_counter()
        self.trainer.restore_memory()
        seconds += time.perf_counter() - start
        if self.trainer.checksums() != before:
            return verdict("offload", False, "the weights or the optimizer's state came back changed")
        detail = f"all came back to the bit, in {seconds:.2g} s both ways"
        if not free:
            return verdict("offload", True, detail)
        weights = self._job.itemsize * self._job.model.parameters / GIB
        return verdict("offload", freed > weights, f"{freed:.1f} GiB were freed, and {detail}")

    def _free_gib(self) -> float:
        """As the driver sees it. 0 where it cannot tell, or where offloading stays within one memory."""
        self._job.accelerator.release_memory()
        return 0 if self._job.on_host else self._job.accelerator.detect()[0].free_gib or 0

    def _save_and_resume(self) -> Check:
        (folder := Path(self._recipe.model.path, "checkpoint")).mkdir()
        saved, start = self.trainer.checksums(), time.perf_counter()
        self.trainer.begin_save(folder)
        self._timed_step()  # while that is written
        self.trainer.finish_save(wait=True)
        seconds, trained = time.perf_counter() - start, self.trainer.checksums()
        self.trainer.load(folder)
        if trained == saved:
            return verdict("save and resume", False, "a step has left the weights as they were")
        holds = self.trainer.checksums() == saved
        outcome = "came back to the bit" if holds else "came back changed"
        return verdict("save and resume", holds, f"the state {outcome}, after {seconds:.2g} s for a save and a step")
