"""Holds an export against what the trainer recorded when it saved."""

from collections.abc import Sequence
from pathlib import Path

import psutil
import torch

from reprise.artifacts.errors import EngineError
from reprise.artifacts.files.tensor_files import stored_tensors
from reprise.artifacts.formats.checkpoints import CheckpointState
from reprise.engines.models.checksums import OPTIMIZER_PREFIX, checksum, require_checksums
from reprise.engines.models.config import ModelShape
from reprise.engines.models.hugging_face import model_class, read_tensor
from reprise.engines.models.weight_map import first_mismatch, weight_map

_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def require_saved_weights(export: Path, state: CheckpointState) -> None:
    """Every tensor is there, in its shape, with the values that the trainer had. Their order is the probe's to show."""
    stored, model = stored_tensors(export), ModelShape.read(export)
    if problem := first_mismatch(stored, model):
        raise EngineError(f"The export is wrong: {problem}.")
    found = {
        weight.label: sum(checksum(read_tensor(stored[name])) for name in weight.parts) for weight in weight_map(model)
    }
    saved = {label: value for label, value in state.checksums.items() if not label.startswith(OPTIMIZER_PREFIX)}
    require_checksums(saved, found, "The export")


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
