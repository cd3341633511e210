"""Has SGLang answer `/get_weights_by_name` with checksums.

Its own `/weights_checker` has at most hashes, which no trainer of another layout can reproduce.
"""

from typing import Any

import torch
import torch.distributed as dist

from reprise.engines.models.parts import part_checksums


def answer_with_checksums() -> None:
    # Through the scheduler, so that SGLang's modules load in their usual order.
    from sglang.srt.managers import scheduler, tp_worker  # noqa: F401

    tp_worker.TpModelWorker.get_weights_by_name = _checksums


def _checksums(worker: Any, request: Any) -> list[float]:
    """Every rank gets the request. The reply's type allows only floats, which hold these sums exactly."""
    from sglang.srt.distributed import get_tp_group

    sums = torch.tensor(
        part_checksums(worker.model_runner.model.named_parameters(), request.name.split()), device="cpu"
    )
    if (group := get_tp_group()).world_size > 1:
        dist.all_reduce(sums, group=group.cpu_group)
    return sums.double().tolist()
