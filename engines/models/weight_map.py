"""Which Hugging Face tensors make each Megatron tensor. Loading, sync and conversion share it. Needs no torch."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.tensor_files import StoredTensor, same_content, stored_tensors
from reprise.engines.models.config import ModelShape

# JOINED: Which Hugging Face tensors make each Megatron tensor. Loading, sync and conversion all use this one map.
Shape = tuple[int, ...]
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Weight:
    name: str
    """Its key in a Megatron checkpoint, which is the same with and without Transformer Engine."""
    parts: dict[str, Shape]
    """The Hugging Face tensors in it, in order along the first axis."""
    axis: int | None = None
    """The axis that tensor parallelism cuts."""
    groups: int = 1
    """Each part is cut into this many pieces, and the pieces are laid out group by group."""
    expert: int | None = None
    """Megatron stacks the experts of a layer under one key. This is the place in that stack."""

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


def label(name: str, expert: int | None) -> str:
    return name if expert is None else f"{name}[{expert}]"


def weight_map(model: ModelShape) -> list[Weight]:
    table = (model.vocabulary, model.hidden)
    weights = [Weight("embedding.word_embeddings.weight", {EMBEDDING: table}, axis=0)]
    in_a_layer = _attention(model) + (_experts(model, model.experts.count) if model.experts else _dense(model))
    for layer in range(model.layers):
        weights += [_under(f"decoder.layers.{layer}.", f"model.layers.{layer}.", weight) for weight in in_a_layer]
    weights.append(Weight("decoder.final_layernorm.weight", {"model.norm.weight": (model.hidden,)}))
    if not model.tied:
        weights.append(Weight("output_layer.weight", {HEAD: table}, axis=0))
    return weights


def parameter_count(model: ModelShape) -> int:
    return sum(weight.size for weight in weight_map(model))


def _attention(model: ModelShape) -> list[Weight]:
    hidden = model.hidden
    rows = {"q": model.heads * model.head_dim} | dict.fromkeys("kv", model.kv_heads * model.head_dim)
    qkv: dict[str, Shape] = {f"self_attn.{x}_proj.weight": (rows[x], hidden) for x in "qkv"}
    weights = [
        Weight("linear_qkv.layer_norm_weight", {"input_layernorm.weight": (hidden,)}),
        Weight("linear_qkv.weight", qkv, axis=0, groups=model.kv_heads),
        Weight("linear_proj.weight", {"self_attn.o_proj.weight": (hidden, rows["q"])}, axis=1),
    ]
    if model.qkv_bias:
        biases: dict[str, Shape] = {f"self_attn.{x}_proj.bias": (rows[x],) for x in "qkv"}
        weights.append(Weight("linear_qkv.bias", biases, axis=0, groups=model.kv_heads))
    if model.output_bias:
        weights.append(Weight("linear_proj.bias", {"self_attn.o_proj.bias": (hidden,)}))
    if model.qk_norm:
        weights += [Weight(f"{x}_layernorm.weight", {f"self_attn.{x}_norm.weight": (model.head_dim,)}) for x in "qk"]
    return [_under("self_attention.", "", weight) for weight in weights]


def _feed_forward(model: ModelShape) -> list[Weight]:
    hidden, inner = model.hidden, model.intermediate
    return [
        Weight("linear_fc1.weight", {f"{x}_proj.weight": (inner, hidden) for x in ("gate", "up")}, axis=0),
        Weight("linear_fc2.weight", {"down_proj.weight": (hidden, inner)}, axis=1),
    ]


def _dense(model: ModelShape) -> list[Weight]:
    return [
        Weight("mlp.linear_fc1.layer_norm_weight", {"post_attention_layernorm.weight": (model.hidden,)}),
        *(_under("mlp.", "mlp.", weight) for weight in _feed_forward(model)),
    ]


def _experts(model: ModelShape, count: int) -> list[Weight]:
    return [
        Weight("pre_mlp_layernorm.weight", {"post_attention_layernorm.weight": (model.hidden,)}),
        Weight("mlp.router.weight", {"mlp.gate.weight": (count, model.hidden)}),
        *(
            replace(_under("mlp.experts.experts.", f"mlp.experts.{expert}.", weight), expert=expert)
            for expert in range(count)
            for weight in _feed_forward(model)
        ),
    ]


def _under(ours: str, theirs: str, weight: Weight) -> Weight:
    parts = {theirs + name: shape for name, shape in weight.parts.items()}
    return replace(weight, name=ours + weight.name, parts=parts)


# JOINED: Holds the tensors in a Hugging Face folder against the weight map. Needs no torch.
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
