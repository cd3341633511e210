"""The most tensor memory that real ranks hold, by torch's own record of each allocation and release."""

import asyncio
import random
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import accumulate, islice
from multiprocessing.context import BaseContext
from pathlib import Path
from typing import Any

from reprise.artifacts.data.tokens.prompts import Prompt
from reprise.artifacts.formats.rollouts import Sample
from reprise.artifacts.recipe.load import build_recipe
from reprise.artifacts.recipe.schema import Recipe
from reprise.engines.models.config import read_model_config
from reprise.engines.orchestrator.batches import fine_tune, score_all, train_step
from reprise.engines.planning.job import Job
from reprise.engines.planning.plan import Plan
from reprise.engines.rl.methods import Method
from reprise.engines.rollout.groups import Group, in_groups
from reprise.engines.trainers.backends import start_rank
from reprise.engines.trainers.base import RefWorker, TrainerSettings


def recipe_for(model: Path, overrides: str) -> Recipe:
    unread = {"data": {"train": {"path": "unused"}}, "eval": {"sets": [{"path": "unused"}]}}
    return build_recipe({"model": {"path": str(model), "precision": "float32"}, **unread}, overrides.split(), model)


def estimated_and_measured(recipe: Recipe, processes: BaseContext) -> list[tuple[int, int]]:
    """For the fullest rank of each stage: the reference's if that has devices, and else the trainer's.

    The processes must have been prepared for the back end. On a CPU, what is offloaded is in the same memory.
    """
    role = "reference" if recipe.placement.reference.devices else "trainer"
    peaks = iter(measured_peaks(recipe, role, processes))
    groups = [group for group in Plan(Job.of(recipe)).device_groups if group.role == role]
    return [(group.footprint.peak + group.footprint.host, max(islice(peaks, len(group.devices)))) for group in groups]


def measured_peaks(recipe: Recipe, role: str, processes: BaseContext) -> list[int]:
    method = Method.of(recipe.algorithm, recipe.rollout)
    layout = recipe.train.parallel if role == "trainer" else recipe.placement.reference.layout
    train = recipe.train.model_copy(update={"parallel": layout})
    settings = TrainerSettings(Path(recipe.model.path), "cpu", recipe.model.precision, train, method, 1.0, 0, 120)
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(layout.ranks, processes) as pool:
        arguments = settings, longest_batch(recipe), role == "trainer", f"{scratch}/store"
        return [each.result() for each in [pool.submit(_rank, rank, *arguments) for rank in range(layout.ranks)]]


def longest_batch(recipe: Recipe) -> list[Any]:
    """Every prompt and response is as long as the recipe allows, and every group has differing rewards."""
    source, rollout = random.Random(0), recipe.rollout
    vocabulary = read_model_config(Path(recipe.model.path)).vocabulary

    def tokens(count: int) -> list[int]:
        return [source.randrange(vocabulary) for _ in range(count)]

    if recipe.algorithm.is_supervised:
        prompt, response = recipe.data.max_prompt_tokens, recipe.data.max_response_tokens
        return [
            Prompt(row, "", tokens(prompt), "", response_ids=tokens(response), loss_mask=[True] * response)
            for row in range(recipe.train.batch_size)
        ]
    rest = dict.fromkeys(("prompt", "response", "answer"), "") | {"row": 0, "cut_off": False, "versions": []}
    rest |= {"logprobs": [-8.0] * rollout.max_new_tokens}
    return [
        Sample(group=group, reward=number % 2, prompt_ids=prompt, response_ids=tokens(rollout.max_new_tokens), **rest)
        for group, prompt in enumerate([tokens(recipe.data.max_prompt_tokens) for _ in range(rollout.prompts)])
        for number in range(rollout.samples)
    ]


def held_groups(samples: Sequence[Sample]) -> list[Group]:
    return in_groups(samples, lambda table: lambda: table)


class OwnRank:
    """Lets each rank play the driver for itself, without Ray: as much of `Ranks` as a step needs."""

    def __init__(self, worker: Any) -> None:
        from reprise.engines.trainers.ops.collectives import from_all_ranks

        self._worker = worker
        self._from_all_ranks = from_all_ranks
        self.data_ranks = from_all_ranks(worker.data_rank())

    async def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return self._from_all_ranks(getattr(self._worker, method.__name__)(*arguments))[0]

    async def call_each(self, method: Callable[..., Any], shares: Sequence[Any], *arguments: Any) -> list[Any]:
        result = getattr(self._worker, method.__name__)(shares[self._worker.data_rank().copy], *arguments)
        results = zip(self.data_ranks, self._from_all_ranks(result), strict=True)
        return [result for _, result in sorted((rank.copy, result) for rank, result in results if rank.reports)]


def _rank(rank: int, settings: TrainerSettings, batch: list[Any], trains: bool, store: str) -> int:
    """From before the model is built, through two steps, to the gathering of the weights for RL's sync."""
    import torch

    warnings.simplefilter("ignore")
    _release_on_this_thread(torch.distributed.Work)
    torch.distributed.init_process_group("gloo", f"file://{store}", world_size=settings.train.parallel.ranks, rank=rank)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        worker: Any = start_rank(settings, trains)
        ranks: Any = OwnRank(worker)
        is_supervised = isinstance(batch[0], Prompt)
        for _ in range(2):
            if is_supervised:
                asyncio.run(fine_tune(ranks, batch))
            elif trains:
                asyncio.run(train_step(ranks, held_groups(batch)))
            else:
                asyncio.run(score_all(ranks, RefWorker.score, held_groups(batch), False))
        if trains and not is_supervised:
            worker.plan_sync(settings.train.parallel.ranks)
            worker.send_weights([], [])
    torch.distributed.barrier()
    return _peak(profile.kineto_results.events())


def _release_on_this_thread(work: Any) -> None:
    """The record misses what gloo's threads release, which would count for ever. A pause lets them let go first."""
    wait = work.wait

    def wait_longer(*arguments: Any, **options: Any) -> bool:
        result = wait(*arguments, **options)
        time.sleep(0.003)
        return result

    work.wait = wait_longer


def _peak(events: list[Any]) -> int:
    changes = sorted((each.start_ns(), each.nbytes()) for each in events if each.name() == "[memory]")
    return max(accumulate(size for _, size in changes))
