"""Which Hugging Face tensors make each Megatron tensor. Loading, sync and export all use this one map."""

from dataclasses import dataclass
from pathlib import Path

from reprise.artifacts.errors import InputError
from reprise.artifacts.model_files import stored_shapes
from reprise.engines.models.shape import ModelShape

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Weight:
    name: str
    """Its key in a Megatron checkpoint, which is the same with and without Transformer Engine."""
    parts: dict[str, Shape]
    """The Hugging Face tensors in it, in order along the first axis."""
    groups: int = 1
    """Each part is cut into this many pieces, and the pieces are laid out group by group."""

    @property
    def shape(self) -> Shape:
        shapes = list(self.parts.values())
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])


def weight_map(model: ModelShape) -> list[Weight]:
    table = (model.vocabulary, model.hidden)
    weights = [Weight("embedding.word_embeddings.weight", {"model.embed_tokens.weight": table})]
    for layer in range(model.layers):
        for weight in _layer(model):
            parts = {f"model.layers.{layer}.{name}": shape for name, shape in weight.parts.items()}
            weights.append(Weight(f"decoder.layers.{layer}.{weight.name}", parts, weight.groups))
    weights.append(Weight("decoder.final_layernorm.weight", {"model.norm.weight": (model.hidden,)}))
    if not model.tied:
        weights.append(Weight("output_layer.weight", {"lm_head.weight": table}))
    return weights


def _layer(model: ModelShape) -> list[Weight]:
    hidden, inner = model.hidden, model.intermediate
    rows = {"q": model.heads * model.head_dim} | dict.fromkeys("kv", model.kv_heads * model.head_dim)
    qkv = {f"self_attn.{x}_proj.weight": (rows[x], hidden) for x in "qkv"}
    weights = [
        Weight("self_attention.linear_qkv.layer_norm_weight", {"input_layernorm.weight": (hidden,)}),
        Weight("self_attention.linear_qkv.weight", dict(qkv), groups=model.kv_heads),
        Weight("self_attention.linear_proj.weight", {"self_attn.o_proj.weight": (hidden, rows["q"])}),
        Weight("mlp.linear_fc1.layer_norm_weight", {"post_attention_layernorm.weight": (hidden,)}),
        Weight("mlp.linear_fc1.weight", {f"mlp.{x}_proj.weight": (inner, hidden) for x in ("gate", "up")}),
        Weight("mlp.linear_fc2.weight", {"mlp.down_proj.weight": (hidden, inner)}),
    ]
    if model.architecture.qkv_bias:
        biases: dict[str, Shape] = {f"self_attn.{x}_proj.bias": (rows[x],) for x in "qkv"}
        weights.append(Weight("self_attention.linear_qkv.bias", biases, groups=model.kv_heads))
    if model.architecture.qk_norm:
        weights += [
            Weight(f"self_attention.{x}_layernorm.weight", {f"self_attn.{x}_norm.weight": (model.head_dim,)})
            for x in "qk"
        ]
    return weights


def require_mapped_tensors(folder: Path) -> None:
    """Every stored tensor has a place in the model, and every place has its tensor."""
    model = ModelShape.read(folder)
    wanted = {name: shape for weight in weight_map(model) for name, shape in weight.parts.items()}
    stored = {name: shape for name, shape in stored_shapes(folder).items() if not _is_derived(name, model)}
    for name in sorted(wanted.keys() | stored.keys()):
        if name not in stored:
            problem = "is missing"
        elif name not in wanted:
            problem = "has no place in the model"
        elif stored[name] != wanted[name]:
            problem = f"has shape {stored[name]}, not {wanted[name]}"
        else:
            continue
        raise InputError(
            f"{folder}: the tensor {name} {problem}. Check that config.json and the weights belong together."
        )


def _is_derived(name: str, model: ModelShape) -> bool:
    return name.endswith("rotary_emb.inv_freq") or (model.tied and name == "lm_head.weight")
