"""Holds the tensors in a Hugging Face folder against the weight map. Needs no torch."""

from pathlib import Path

from reprise.artifacts.errors import InputError
from reprise.artifacts.tensor_files import StoredTensor, same_content, stored_tensors
from reprise.engines.models.shape import ModelShape
from reprise.engines.models.weight_map import EMBEDDING, HEAD, weight_map


def require_mapped_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Every stored tensor has a place in the model, and every place has its tensor."""
    stored = stored_tensors(folder)
    if problem := first_mismatch(stored, ModelShape.read(folder)):
        raise InputError(f"{folder}: {problem}. Check that config.json and the weights belong together.")
    return stored


def first_mismatch(stored: dict[str, StoredTensor], model: ModelShape) -> str | None:
    wanted = {name: shape for weight in weight_map(model) for name, shape in weight.parts.items()}
    repeats_embedding = model.tied and HEAD in stored
    if repeats_embedding:
        wanted[HEAD] = wanted[EMBEDDING]
    for name in sorted(wanted.keys() | stored.keys()):
        if name.endswith("rotary_emb.inv_freq"):  # old files store it, and every library computes it anew
            continue
        if name not in stored:
            return f"the tensor {name} is missing"
        if name not in wanted:
            return f"the tensor {name} has no place in the model"
        if stored[name].shape != wanted[name]:
            return f"the tensor {name} has shape {stored[name].shape}, not {wanted[name]}"
        if stored[name].dtype is None:
            return f"the tensor {name} is not in float32, float16 or bfloat16"
    if repeats_embedding and not same_content(stored[HEAD], stored[EMBEDDING]):
        return f"the tensor {HEAD} differs from the embedding, though `tie_word_embeddings` is true"
    return None
