"""The most tensor memory that real ranks hold, by torch's own record of each allocation and release."""

import asyncio
import random
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from multiprocessing.context import BaseContext
from pathlib import Path
from typing import Any

from reprise.artifacts.data.tokens.prompts import Prompt
from reprise.artifacts.recipe.load import build_recipe
from reprise.artifacts.recipe.schema import Recipe
from reprise.engines.accelerators import host_accelerator
from reprise.engines.device_check.cases import longest_batch
from reprise.engines.models.config import read_model_config
from reprise.engines.orchestrator.batches import fine_tune, score_all, train_step
from reprise.engines.planning.job import Job
from reprise.engines.planning.plan import Plan
from reprise.engines.rl.methods import Method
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
        arguments = settings, _batch(recipe), role == "trainer", f"{scratch}/store"
        return [each.result() for each in [pool.submit(_rank, rank, *arguments) for rank in range(layout.ranks)]]


def _batch(recipe: Recipe) -> list[Any]:
    if not recipe.algorithm.is_supervised:
        return longest_batch(recipe)
    source, vocabulary = random.Random(0), range(read_model_config(Path(recipe.model.path)).vocabulary)
    prompt, response = recipe.data.max_prompt_tokens, recipe.data.max_response_tokens
    rows = [source.choices(vocabulary, k=prompt + response) for _ in range(recipe.train.batch_size)]
    return [
        Prompt(row, "", ids[:prompt], "", response_ids=ids[prompt:], loss_mask=[True] * response)
        for row, ids in enumerate(rows)
    ]


def _rank(rank: int, settings: TrainerSettings, batch: list[Any], trains: bool, store: str) -> int:
    """From before the model is built, through two steps, to the gathering of the weights for RL's sync."""
    import torch

    from reprise.engines.orchestrator.own_rank import OwnRank, held_groups

    warnings.simplefilter("ignore")
    _release_on_this_thread(torch.distributed.Work)
    torch.distributed.init_process_group("gloo", f"file://{store}", world_size=settings.train.parallel.ranks, rank=rank)
    with host_accelerator().peak_memory() as peak:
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
    return peak()


def _release_on_this_thread(work: Any) -> None:
    """The record misses what gloo's threads release, which would count for ever. A pause lets them let go first."""
    wait = work.wait

    def wait_longer(*arguments: Any, **options: Any) -> bool:
        result = wait(*arguments, **options)
        time.sleep(0.003)
        return result

    work.wait = wait_longer
