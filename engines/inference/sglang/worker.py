"""Weight sync and checksums in each of SGLang's ranks.

SGLang's own collective gives every rank the whole model from one sender. So the weights come in through its extension
point, `--custom-weight-loader`.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from reprise.engines.accelerators import find_accelerator
from reprise.engines.inference.process import Start
from reprise.engines.models.checksums import part_checksums
from reprise.engines.sync.plan import decode_links
from reprise.engines.sync.receiver import WeightReceiver


class Rank:
    def __init__(self) -> None:
        from sglang.srt.distributed import get_tp_group

        start, self._ranks = Start.of_this_process(), get_tp_group()
        accelerator = find_accelerator(start.accelerator)
        self._receiver = WeightReceiver(self._ranks.device_group, accelerator, start.timeout_seconds)
        self._folder: Path | None = None

    def join_trainer(self, links: str) -> None:
        self._receiver.join(decode_links(links))

    def read_next_from(self, folder: str) -> None:
        self._folder = Path(folder)

    def load(self, model: Any) -> None:
        folder, self._folder = self._folder, None
        model.load_weights(self._receiver.tensors(folder))

    def part_checksums(self, model: Any, parts: list[str]) -> list[float]:
        """The reply's type allows only floats, which hold these sums exactly.

        SGLang's own `/weights_checker` gives at most hashes, which a trainer with another layout cannot reproduce.
        """
        sums = torch.tensor(part_checksums(model.named_parameters(), parts), device="cpu")
        if self._ranks.world_size > 1:
            dist.all_reduce(sums, group=self._ranks.cpu_group)
        return sums.double().tolist()


_this_rank = cache(Rank)


def load_weights(model: Any, _tensors: Any) -> None:
    _this_rank().load(model)


def serve_rank_methods() -> None:
    """SGLang has no route for a call to its ranks, so `/get_weights_by_name` becomes one."""
    # Through the scheduler, so that SGLang's modules load in their usual order.
    from sglang.srt.managers import scheduler, tp_worker  # noqa: F401

    tp_worker.TpModelWorker.get_weights_by_name = _call


def _call(worker: Any, request: Any) -> list[float]:
    rank, (method, argument) = _this_rank(), json.loads(request.name)
    if method == "part_checksums":
        return rank.part_checksums(worker.model_runner.model, argument)
    {"join_trainer": rank.join_trainer, "read_next_from": rank.read_next_from}[method](argument)
    return [0.0]  # an empty reply counts as a failure
