"""What a layer keeps for the backward pass, tensor by tensor, on one rank."""

import math
from dataclasses import dataclass

from reprise.artifacts.recipe.schema import Parallel
from reprise.engines.models.layouts import expert_tensor_ranks
from reprise.engines.planning.census import Census, Layer
from reprise.engines.planning.footprint import FLOAT
from reprise.engines.planning.job import Job
from reprise.engines.planning.rows import Row

# transformers' delta rule works on so many tokens at a time.
_CHUNK = 64


@dataclass(frozen=True)
class Activations:
    """Each method gives bytes for the whole row. Experts are taken to get equal shares of the tokens."""

    job: Job
    census: Census
    layout: Parallel
    row: Row
    fused_activation: bool = False

    @property
    def states(self) -> float:
        """Those that go from one layer to the next."""
        return self._tokens * self.census.outline.hidden * self.job.width

    def layer(self, layer: Layer) -> float:
        return (
            2 * self.norm() + self._around_core(layer) + self.core(layer) + self.feed_forward() + self._adapted(layer)
        )

    def norm(self) -> float:
        """With its output, which the next product keeps."""
        return self._tokens * self.census.outline.hidden * self._norm_bytes + self.states * self._trains_weights

    def core(self, layer: Layer) -> float:
        """What `selective` computes again."""
        return self._linear_attention() if layer.has_state else self._attention()

    def core_inputs(self, layer: Layer) -> float:
        """What `selective` keeps in its place."""
        if layer.has_state:
            return self.states * (self.layout.context - self._trains_weights)
        return self._tokens * self.job.width * (self._queries + self._keys + self._values)

    def feed_forward(self) -> float:
        model, width = self.census.outline, self.job.width
        # The gate, the other half, and the gate's SiLU. Megatron adds an offset to the other half.
        inner = (2 if self.fused_activation else 3 + self.job.is_megatron) + self._trains_weights
        if not model.experts:
            return self._tokens * width * inner * model.intermediate
        # Megatron weights each expert's inner units by the router's choice, and transformers its output.
        if self.job.is_megatron:
            routed = model.hidden * self._expert_copies + (inner + (not self.fused_activation)) * model.intermediate
        else:
            routed = model.hidden * (1 + self._trains_weights) + inner * model.intermediate
        shared = inner * model.shared_intermediate + model.hidden * bool(model.shared_intermediate)
        return self._tokens * (width * (model.experts.per_token * routed + shared) + FLOAT * model.experts.count)

    def working(self) -> float:
        """On top of what is kept, going backward: the states' gradients, and two of the feed-forward's widest."""
        return 2 * self.states + 2 * self._widest()

    def forward_only(self) -> float:
        """The most that a layer holds at once without gradients."""
        return 4 * self.states + (5 if self.job.is_megatron and not self.fused_activation else 3) * self._widest()

    def tower(self) -> float:
        """If it is trained, and as if every prompt token were of an image. No layer of it is computed again."""
        if not (tower := self.census.tower) or self.job.recipe.train.freeze_vision:
            return 0
        patches = (self.row.tokens - self.row.scored) * tower.patches_per_token
        return patches * tower.depth * self.job.width * (11 * tower.hidden + 2 * tower.intermediate)

    def _widest(self) -> float:
        model = self.census.outline
        size: float = model.intermediate
        if model.experts:
            size = model.experts.per_token * max(model.intermediate, model.hidden * self._expert_copies)
        return self._tokens * self.job.width * size

    def _around_core(self, layer: Layer) -> float:
        if layer.has_state:
            return 0
        model, width = self.census.outline, self.job.width
        normed = self.census.qk_norm * (self._queries + self._keys) * self._norm_bytes
        # The input of the last product, which is a kernel's own output. A gate keeps both of its factors.
        outputs = self._trains_weights * (not self._has_kernel or self.layout.context > 1) + 2 * model.gated_attention
        rotations = 4 * model.head_dim * self.layout.tensor * self.job.is_megatron
        return self._tokens * (normed + width * (outputs * self._queries + rotations))

    def _attention(self) -> float:
        model, row, width = self.census.outline, self.row, self.job.width
        if model.unpackable:  # transformers' own: keys and values for every head, and a mask
            return row.tokens * width * (4 * self._queries + row.tokens)
        ranks = self.layout.tensor * self.layout.context
        keys = (
            math.lcm(model.kv_heads // self.layout.tensor, self.layout.context) * model.head_dim / self.layout.context
        )
        queries_and_outputs = 2 * self._queries * row.tokens / ranks
        if self._has_kernel:
            return width * (queries_and_outputs + 2 * keys * (row.tokens + row.prompt_copies))
        # A prompt's own keys and values are views of the row's, and each answer has a mask.
        whole = 2 * keys * row.tokens if self.layout.context > 1 else (self._keys + self._values) * self._tokens
        masks = row.answered * (row.prompt + row.answer)
        return FLOAT * (queries_and_outputs + whole + 2 * keys * (row.answered + row.prompt_copies) + masks)

    def _linear_attention(self) -> float:
        """transformers' code without compiled kernels. Each context rank computes the whole row."""
        linear = self.census.outline.linear
        assert linear
        heads, width, length = linear.value_heads, self.job.width, self.row.prompt + self.row.answer
        keys, values = heads * linear.key_dim, heads * linear.value_dim
        mixed = 2 * linear.key_heads * linear.key_dim + values
        around = width * (2 * mixed + 2 * keys + 3 * values) + FLOAT * 3 * values
        # The triangular solve keeps a square for each of its steps, and each chunk keeps a state.
        squares = sum(size * (size + 1) for size in range(_CHUNK)) / _CHUNK + 6 * _CHUNK
        in_chunks = FLOAT * (6 * keys + 3 * values + heads * squares + values * linear.key_dim / _CHUNK)
        # What pads a row for the context ranks takes a chunk of its own.
        padding = _CHUNK * (self.row.tokens // length * length % self.layout.context > 0)
        return self.row.tokens * (around + in_chunks * (length + -length % _CHUNK) / length) + in_chunks * padding

    def _adapted(self, layer: Layer) -> float:
        """An adapter keeps its input, where a frozen product does not. Those that read the same states share them."""
        lora, hidden = self.job.recipe.train.lora, self.census.outline.hidden
        names = [name for name in layer.linears if lora.rank and name in (lora.targets or [name])]
        inner = [layer.linears[name][1] for name in names if name in ("o_proj", "out_proj", "down_proj")]
        readers = {"gate" in name or "up" in name for name in names if name not in ("o_proj", "out_proj", "down_proj")}
        return self._tokens * self.job.width * (sum(inner) + len(readers) * hidden + len(names) * lora.rank)

    @property
    def _tokens(self) -> float:
        """Tensor-parallel ranks divide either the tokens or the width, so each has this share of a whole layer."""
        return self.row.tokens / (self.layout.tensor * self.layout.context)

    @property
    def _queries(self) -> int:
        return self.census.outline.heads * self.census.outline.head_dim

    @property
    def _keys(self) -> int:
        return self.census.outline.kv_heads * self.census.outline.head_dim

    @property
    def _values(self) -> int:
        """Megatron's are a view of one tensor with the queries and keys."""
        return self._queries + 2 * self._keys if self.job.is_megatron else self._keys

    @property
    def _expert_copies(self) -> int:
        """Where tensor-parallel ranks cut the experts, each gets all tokens."""
        return expert_tensor_ranks(self.layout)

    @property
    def _norm_bytes(self) -> int:
        """A vendor's keeps its input. The others keep it in float32, and the normalised values for the weight."""
        if self.job.is_megatron and self.job.accelerator.has_transformer_engine:
            return self.job.width
        return FLOAT + self._trains_weights * (FLOAT if self.census.outline.gated_attention else self.job.width)

    @property
    def _has_kernel(self) -> bool:
        return self.job.accelerator.has_transformer_engine

    @property
    def _trains_weights(self) -> bool:
        return not self.job.recipe.train.lora.rank
