"""Activation memory: what a rank keeps for the backward pass of its longest row, in the layers and for the logits."""

import math
from dataclasses import dataclass

from reprise.artifacts.recipe.sections.train import Parallel
from reprise.engines.models.architecture import ModelConfig
from reprise.engines.models.layouts import expert_tensor_ranks
from reprise.engines.models.param_count import Layer
from reprise.engines.trainers.memory.footprint import FLOAT, Usage, Workload

# transformers' delta rule works on so many tokens at a time.
_CHUNK = 64


@dataclass(frozen=True)
class Row:
    """The longest packed row that a rank can get. Counts are of the whole row, which context-parallel ranks share."""

    tokens: int
    scored: float
    response_tokens: float
    """The tokens after the prompts that are shared."""
    prompt: int
    response: int
    count: int
    """How many such rows each data-parallel rank has in an update."""

    @property
    def prompt_copies(self) -> float:
        """In tokens. Each response gets a copy of its prompt's keys and values."""
        return self.response_tokens / self.response * self.prompt


def longest_row(job: Workload, model: ModelConfig, layout: Parallel) -> Row:
    if job.is_supervised:
        return _row_of_examples(job, model, layout)
    train, rollout = job.recipe.train, job.recipe.rollout
    prompt, response = job.prompt_tokens - 1, rollout.max_new_tokens
    budget = _budget(job, model, layout)
    responses = math.ceil(rollout.prompts * rollout.samples / train.updates_per_step / layout.copies)
    sharing = min(rollout.samples, responses, (budget - prompt) // response)
    per_response = response + prompt / (sharing if train.share_prompts and not model.unshareable else 1)
    tokens = min(budget, math.ceil(responses * per_response))
    scored = tokens * response / per_response
    return Row(tokens, scored, scored, prompt, response, math.ceil(responses * per_response / tokens))


def _row_of_examples(job: Workload, model: ModelConfig, layout: Parallel) -> Row:
    """Only the data could tell how long a prefix they share, so each is taken to be a response to none."""
    example, response = job.example_tokens - 1, max(1, job.example_tokens - job.prompt_tokens)
    total = math.ceil(job.recipe.train.batch_size / layout.copies) * example
    tokens = min(_budget(job, model, layout), total)
    return Row(tokens, tokens * response / example, tokens, 0, example, math.ceil(total / tokens))


def _budget(job: Workload, model: ModelConfig, layout: Parallel) -> int:
    """A row is over the recipe's if a single response is."""
    return max(job.example_tokens - 1, 0 if model.unpackable else job.recipe.train.micro_batch_tokens * layout.context)


@dataclass(frozen=True)
class Activations:
    """The bytes that a layer of transformers keeps for one row. A back end with other layers overrides what differs.

    Experts are taken to get equal shares of the tokens.
    """

    job: Workload
    model: ModelConfig
    layout: Parallel
    row: Row

    @property
    def states(self) -> float:
        """The hidden states that go from one layer to the next."""
        return self._tokens * self.model.hidden * self.job.itemsize

    def layer(self, layer: Layer) -> float:
        return (
            layer.norms * self.norm()
            + self._around_core(layer)
            + self.core(layer)
            + self.feed_forward()
            + self._adapted(layer)
        )

    def norm(self) -> float:
        """With its output, which the next product keeps."""
        return self._tokens * self.model.hidden * self._norm_bytes + self.states * self._trains_weights

    def core(self, layer: Layer) -> float:
        """What `selective` computes again."""
        return self._linear_attention() if layer.has_state else self._attention()

    def core_inputs(self, layer: Layer) -> float:
        """What `selective` keeps in its place."""
        if layer.has_state:
            return self.states * (self.layout.context - self._trains_weights)
        return self._tokens * self.job.itemsize * (self._queries + self._keys + self._values)

    def feed_forward(self) -> float:
        model, itemsize = self.model, self.job.itemsize
        inner = self._swiglu_tensors + self._trains_weights
        if not model.experts:
            return self._tokens * itemsize * inner * model.intermediate
        routed = self._around_expert + inner * model.intermediate
        shared = inner * model.shared_intermediate + model.hidden * bool(model.shared_intermediate)
        return self._tokens * (itemsize * (model.experts.per_token * routed + shared) + FLOAT * model.experts.count)

    def working(self) -> float:
        """On top of what is kept, going backward: the states' gradients, and two of the feed-forward's widest."""
        return 2 * self.states + 2 * self._widest()

    def forward_only(self) -> float:
        """The most that a layer holds at once without gradients."""
        return 4 * self.states + self._swiglu_tensors_at_once * self._widest()

    def tower(self) -> float:
        """If it is trained, and as if every prompt token were of an image. No layer of it is computed again."""
        if not (tower := self.model.tower) or self.job.recipe.train.freeze_vision:
            return 0
        patches = (self.row.tokens - self.row.scored) * tower.patches_per_token
        return patches * tower.depth * self.job.itemsize * (11 * tower.hidden + 2 * tower.intermediate)

    def _widest(self) -> float:
        model = self.model
        size: float = model.intermediate
        if model.experts:
            size = model.experts.per_token * max(model.intermediate, model.hidden * self._expert_copies)
        return self._tokens * self.job.itemsize * size

    def _around_core(self, layer: Layer) -> float:
        if layer.has_state:
            return 0
        model, itemsize = self.model, self.job.itemsize
        normed = self.model.qk_norm * (self._queries + self._keys) * self._norm_bytes
        # The input of the last product, which is a kernel's own output. A gate keeps both of its factors.
        outputs = self._trains_weights * (not self._has_kernel or self.layout.context > 1) + 2 * model.gated_attention
        return self._tokens * (normed + itemsize * (outputs * self._queries + self._rotations))

    def _attention(self) -> float:
        model, row, itemsize = self.model, self.row, self.job.itemsize
        if model.unpackable:  # transformers' own: keys and values for every head, and a mask
            return row.tokens * itemsize * (4 * self._queries + row.tokens)
        ranks = self.layout.tensor * self.layout.context
        keys = (
            math.lcm(model.kv_heads // self.layout.tensor, self.layout.context) * model.head_dim / self.layout.context
        )
        queries_and_outputs = 2 * self._queries * row.tokens / ranks
        if self._has_kernel:
            return itemsize * (queries_and_outputs + 2 * keys * (row.tokens + row.prompt_copies))
        # A prompt's own keys and values are views of the row's, and each response has a mask.
        whole = 2 * keys * row.tokens if self.layout.context > 1 else (self._keys + self._values) * self._tokens
        masks = row.response_tokens * (row.prompt + row.response)
        return FLOAT * (queries_and_outputs + whole + 2 * keys * (row.response_tokens + row.prompt_copies) + masks)

    def _linear_attention(self) -> float:
        """transformers' code without compiled kernels. Each context rank computes the whole row."""
        linear = self.model.linear
        assert linear
        heads, itemsize, length = linear.value_heads, self.job.itemsize, self.row.prompt + self.row.response
        keys, values = heads * linear.key_dim, heads * linear.value_dim
        mixed = 2 * linear.key_heads * linear.key_dim + values
        around = itemsize * (2 * mixed + 2 * keys + 3 * values) + FLOAT * 3 * values
        # The triangular solve keeps a square for each of its steps, and each chunk keeps a state.
        squares = sum(size * (size + 1) for size in range(_CHUNK)) / _CHUNK + 6 * _CHUNK
        in_chunks = FLOAT * (6 * keys + 3 * values + heads * squares + values * linear.key_dim / _CHUNK)
        # What pads a row for the context ranks takes a chunk of its own.
        padding = _CHUNK * (self.row.tokens // length * length % self.layout.context > 0)
        return self.row.tokens * (around + in_chunks * (length + -length % _CHUNK) / length) + in_chunks * padding

    def _adapted(self, layer: Layer) -> float:
        """An adapter keeps its input, where a frozen product does not. Those that read the same states share them."""
        lora, hidden = self.job.recipe.train.lora, self.model.hidden
        names = [name for name in layer.linears if lora.rank and name in (lora.targets or [name])]
        inner = [layer.linears[name][1] for name in names if name in ("o_proj", "out_proj", "down_proj")]
        readers = {"gate" in name or "up" in name for name in names if name not in ("o_proj", "out_proj", "down_proj")}
        return self._tokens * self.job.itemsize * (sum(inner) + len(readers) * hidden + len(names) * lora.rank)

    @property
    def _tokens(self) -> float:
        """Tensor-parallel ranks divide either the tokens or the width, so each has this share of a whole layer."""
        return self.row.tokens / (self.layout.tensor * self.layout.context)

    @property
    def _queries(self) -> int:
        return self.model.heads * self.model.head_dim

    @property
    def _keys(self) -> int:
        return self.model.kv_heads * self.model.head_dim

    @property
    def _values(self) -> int:
        return self._keys

    @property
    def _swiglu_tensors(self) -> int:
        """The gate, the other half, and the gate's SiLU."""
        return 3

    @property
    def _swiglu_tensors_at_once(self) -> int:
        """The most that exist together in a pass without gradients."""
        return 3

    @property
    def _around_expert(self) -> int:
        """The numbers that are kept for each token and expert, beside the expert's inner units."""
        return self.model.hidden * (1 + self._trains_weights)

    @property
    def _rotations(self) -> int:
        """The cosines and sines that each layer keeps for a token."""
        return 0

    @property
    def _expert_copies(self) -> int:
        """Where tensor-parallel ranks cut the experts, each gets all tokens."""
        return expert_tensor_ranks(self.layout)

    @property
    def _norm_bytes(self) -> int:
        """A norm keeps its input in float32, and the normalised values for its weight's gradient."""
        return FLOAT + self._trains_weights * (FLOAT if self.model.gated_attention else self.job.itemsize)

    @property
    def _has_kernel(self) -> bool:
        accelerator = self.job.accelerator
        return accelerator.has_transformer_engine and self.job.precision in accelerator.attention_precisions

    @property
    def _trains_weights(self) -> bool:
        return not self.job.recipe.train.lora.rank


def scoring(job: Workload, scored: float, vocabulary: int, gradient: float, backward: bool) -> list[Usage]:
    """As `ops/logprobs.py` does it. `gradient` is the bytes of the output layer's, if that is trained."""
    rows = max(1, job.accelerator.logits_per_chunk // vocabulary)
    chunk, has_several = min(scored, rows) * vocabulary, scored > rows
    # The product, its shifted copy and the exponentials. Earlier chunks are computed again beside the gradient.
    forward: Usage = {"logits": chunk * (job.itemsize + 2 * FLOAT), "buffers": gradient * has_several}
    if not backward:
        return [forward]
    return [
        forward,
        {"logits": chunk * FLOAT * (3 if job.recipe.algorithm.entropy_bonus else 2), "buffers": gradient * has_several},
        {"logits": chunk * job.itemsize, "buffers": gradient * (1 + has_several)},
        # The sum of two chunks' gradients is a third tensor.
        {"buffers": 3 * gradient * has_several},
    ]


def scoring_at_once(job: Workload, tokens: int, scored: float, vocabulary: int) -> list[Usage]:
    """A model whose rows are not packed gives the logits of every token, and the scored ones are copied out."""
    return [{"logits": vocabulary * (tokens * job.itemsize + scored * (job.itemsize + 2 * FLOAT))}]
