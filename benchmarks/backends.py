"""Megatron-core and FSDP side by side, on the demo's model: the time of a step, and the memory that each rank holds.

Run it with the engines' Python, and PYTHONPATH=$PWD/src. Prints a line of JSON for each back end and number of ranks.
"""

import argparse
import asyncio
import gc
import json
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from resource import RUSAGE_SELF, getrusage
from typing import Any

from bare_trainer import GRPO, random_batch

from reprise.artifacts.files.model_files import locate_model
from reprise.artifacts.formats.rollouts import Sample
from reprise.artifacts.recipe.sections.train import Parallel, Train
from reprise.engines.accelerators import find_accelerator
from reprise.engines.orchestrator.batches import train_step
from reprise.engines.trainers.backends import prepare_backend, start_rank
from reprise.engines.trainers.base import TrainerSettings

CPU = find_accelerator("cpu")


def held_mib() -> int:
    """Of all tensors that outlast a step."""
    import torch

    gc.collect()
    tensors = [getattr(each, "_local_tensor", each) for each in gc.get_objects() if isinstance(each, torch.Tensor)]
    storages = [each.untyped_storage() for each in tensors if not each.is_meta]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values()) >> 20


def one_rank(settings: TrainerSettings, rank: int, store: str, repeats: int) -> dict[str, Any]:
    prepare_backend(settings)
    import torch.distributed as dist

    from reprise.engines.orchestrator.own_rank import OwnRank, held_groups

    dist.init_process_group("gloo", f"file://{store}", world_size=settings.train.parallel.ranks, rank=rank)
    trainer: Any = start_rank(settings, trains=True)
    rest = dict.fromkeys(("prompt", "response", "answer"), "") | {"row": 0, "cut_off": False, "versions": []}
    ranks: Any = OwnRank(trainer)
    batch, seconds = held_groups([Sample(**vars(each), **rest) for each in random_batch(49152, 2, 8, 128, 48)]), []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        metrics = asyncio.run(train_step(ranks, batch))
        seconds.append(round(time.perf_counter() - start, 1))
    memory = {"held_mib": held_mib(), "peak_mib": getrusage(RUSAGE_SELF).ru_maxrss >> 10}
    return {"seconds": seconds[1:], **memory, "grad_norm": metrics["grad_norm"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2)
    repeats, model = parser.parse_args().repeats, locate_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    for ranks, backend in ((ranks, backend) for ranks in (1, 2) for backend in ("megatron", "fsdp")):
        os.environ.update(CPU.environment(ranks), GLOO_SOCKET_IFNAME="lo")
        train = Train.model_validate({"backend": backend, "parallel": Parallel(data=ranks)})
        settings = TrainerSettings(model, "cpu", CPU.fastest_precision(), train, GRPO, 1.0, 0, 600)
        with (
            tempfile.TemporaryDirectory() as scratch,
            ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn")) as pool,
        ):
            first, *_ = [pool.submit(one_rank, settings, rank, f"{scratch}/store", repeats) for rank in range(ranks)]
            print(json.dumps({"backend": backend, "ranks": ranks, **first.result()}), flush=True)
