"""A weight map says which Hugging Face tensors make each tensor of the trainer's model. Needs no torch.

Loading, weight sync and conversion all follow it. Each family in `families/` gives its own.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from reprise.artifacts.files.tensor_files import StoredTensor, same_content

Shape = tuple[int, ...]
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Weight:
    """One entry of a weight map."""

    name: str
    """Its key in the trainer's checkpoint. Megatron's is the same with and without Transformer Engine."""
    parts: dict[str, Shape]
    """The Hugging Face tensors in it, in order along the first axis."""
    axis: int | None = None
    """The axis that tensor parallelism cuts."""
    groups: int = 1
    """Each part is cut into this many pieces, and the pieces are laid out group by group."""
    expert: int | None = None
    """Megatron stacks the experts of a layer under one key. This is the index in that stack."""

    @property
    def shape(self) -> Shape:
        shapes = list(self.parts.values())
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.parts.values()))

    @property
    def label(self) -> str:
        return label(self.name, self.expert)

    @property
    def is_padded(self) -> bool:
        """Whether Megatron adds rows, so that the vocabulary divides evenly."""
        return EMBEDDING in self.parts or HEAD in self.parts

    def prefixed(self, megatron: str, hugging_face: str) -> "Weight":
        parts = {hugging_face + name: shape for name, shape in self.parts.items()}
        return replace(self, name=megatron + self.name, parts=parts)


def label(name: str, expert: int | None) -> str:
    return name if expert is None else f"{name}[{expert}]"


def first_mismatch(stored: Mapping[str, StoredTensor], weights: Sequence[Weight]) -> str | None:
    """Describes the first stored tensor that the weight map lacks, or the first that it wants and does not find."""
    wanted = {name: shape for weight in weights for name, shape in weight.parts.items()}
    repeats_embedding = HEAD in stored and HEAD not in wanted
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
