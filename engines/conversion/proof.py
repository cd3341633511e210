"""Scores a text with an export as transformers loads it, to compare with what the trainer recorded."""

from collections.abc import Sequence
from pathlib import Path

import torch

from reprise.engines.models.hugging_face import model_class
from reprise.engines.system.memory import available_memory


def fits_in_memory(model_bytes: int) -> bool:
    """With room for transformers to copy each tensor once as it loads."""
    return 2 * model_bytes < available_memory()


@torch.no_grad()
def transformers_logprobs(folder: Path, token_ids: Sequence[int]) -> list[float]:
    """The log-probability of each token but the first."""
    from transformers import AutoConfig

    ids = torch.tensor(token_ids)
    model = model_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype="auto")
    logits = model(ids[None]).logits[0, :-1]
    return logits.float().log_softmax(dim=1).gather(1, ids[1:, None])[:, 0].tolist()
