"""Scores a text with an export as transformers loads it, to compare with what the trainer recorded."""

from collections.abc import Sequence
from pathlib import Path

import psutil
import torch

from reprise.engines.models.hugging_face import model_class

_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def fits_in_memory(model_bytes: int) -> bool:
    """With room for transformers to copy each tensor once as it loads."""
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.is_file()]
    return 2 * model_bytes < min([psutil.virtual_memory().available, *(int(each) for each in limits if each.isdigit())])


@torch.no_grad()
def transformers_logprobs(folder: Path, token_ids: Sequence[int]) -> list[float]:
    """The log-probability of each token but the first."""
    from transformers import AutoConfig

    ids = torch.tensor(token_ids)
    model = model_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype="auto")
    logits = model(ids[None]).logits[0, :-1]
    return logits.float().log_softmax(dim=1).gather(1, ids[1:, None])[:, 0].tolist()
