"""What a rank keeps for the backward pass of its longest row: layer by layer, and for the logits."""

import math
from dataclasses import dataclass

from reprise.artifacts.recipe.schema import Parallel
from reprise.engines.models.config import ModelConfig
from reprise.engines.models.layouts import expert_tensor_ranks
from reprise.engines.models.param_count import Layer, ParamCount
from reprise.engines.planning.footprint import FLOAT, Moment
from reprise.engines.planning.job import Job
from reprise.engines.trainers.base import LOGITS_PER_CHUNK


# JOINED: The longest row that a rank can be dealt, when every prompt and answer is as long as the recipe allows.
@dataclass(frozen=True)
class Row:
    """Counts are of the whole row, which the context-parallel ranks share."""

    tokens: int
    scored: float
    answered: float
    """The tokens after the prompts that are shared."""
    prompt: int
    answer: int
    count: int
    """Of such rows in an update, for each copy of the model."""

    @property
    def prompt_copies(self) -> float:
        """In tokens. Each answer gets a copy of its prompt's keys and values."""
        return self.answered / self.answer * self.prompt


def longest_row(job: Job, model: ModelConfig, layout: Parallel) -> Row:
    if job.is_supervised:
        return _row_of_examples(job, model, layout)
    train, rollout = job.recipe.train, job.recipe.rollout
    prompt, answer = job.prompt_tokens - 1, rollout.max_new_tokens
    budget = _budget(job, model, layout)
    answers = math.ceil(rollout.prompts * rollout.samples / train.updates_per_step / layout.copies)
    sharing = min(rollout.samples, answers, (budget - prompt) // answer)
    of_an_answer = answer + prompt / (sharing if train.share_prompts and not model.unshareable else 1)
    tokens = min(budget, math.ceil(answers * of_an_answer))
    scored = tokens * answer / of_an_answer
    return Row(tokens, scored, scored, prompt, answer, math.ceil(answers * of_an_answer / tokens))


def _row_of_examples(job: Job, model: ModelConfig, layout: Parallel) -> Row:
    """Only the data could tell how long a prefix they share, so each is taken to be an answer to none."""
    example, response = job.example_tokens - 1, max(1, job.example_tokens - job.prompt_tokens)
    total = math.ceil(job.recipe.train.batch_size / layout.copies) * example
    tokens = min(_budget(job, model, layout), total)
    return Row(tokens, tokens * response / example, tokens, 0, example, math.ceil(total / tokens))


def _budget(job: Job, model: ModelConfig, layout: Parallel) -> int:
    """A row is over the recipe's if a single answer is."""
    return max(job.example_tokens - 1, 0 if model.unpackable else job.recipe.train.micro_batch_tokens * layout.context)


# JOINED: What a layer keeps for the backward pass, tensor by tensor, on one rank.
# transformers' delta rule works on so many tokens at a time.
_CHUNK = 64


@dataclass(frozen=True)
class Activations:
    """Each method gives bytes for the whole row. Experts are taken to get equal shares of the tokens."""

    job: Job
    param_count: ParamCount
    layout: Parallel
    row: Row
    fused_activation: bool = False

    @property
    def states(self) -> float:
        """Those that go from one layer to the next."""
        return self._tokens * self.param_count.model_config.hidden * self.job.width

    def layer(self, layer: Layer) -> float:
        return (
            2 * self.norm() + self._around_core(layer) + self.core(layer) + self.feed_forward() + self._adapted(layer)
        )

    def norm(self) -> float:
        """With its output, which the next product keeps."""
        return (
            self._tokens * self.param_count.model_config.hidden * self._norm_bytes + self.states * self._trains_weights
        )

    def core(self, layer: Layer) -> float:
        """What `selective` computes again."""
        return self._linear_attention() if layer.has_state else self._attention()

    def core_inputs(self, layer: Layer) -> float:
        """What `selective` keeps in its place."""
        if layer.has_state:
            return self.states * (self.layout.context - self._trains_weights)
        return self._tokens * self.job.width * (self._queries + self._keys + self._values)

    def feed_forward(self) -> float:
        model, width = self.param_count.model_config, self.job.width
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
        if not (tower := self.param_count.tower) or self.job.recipe.train.freeze_vision:
            return 0
        patches = (self.row.tokens - self.row.scored) * tower.patches_per_token
        return patches * tower.depth * self.job.width * (11 * tower.hidden + 2 * tower.intermediate)

    def _widest(self) -> float:
        model = self.param_count.model_config
        size: float = model.intermediate
        if model.experts:
            size = model.experts.per_token * max(model.intermediate, model.hidden * self._expert_copies)
        return self._tokens * self.job.width * size

    def _around_core(self, layer: Layer) -> float:
        if layer.has_state:
            return 0
        model, width = self.param_count.model_config, self.job.width
        normed = self.param_count.qk_norm * (self._queries + self._keys) * self._norm_bytes
        # The input of the last product, which is a kernel's own output. A gate keeps both of its factors.
        outputs = self._trains_weights * (not self._has_kernel or self.layout.context > 1) + 2 * model.gated_attention
        rotations = 4 * model.head_dim * self.layout.tensor * self.job.is_megatron
        return self._tokens * (normed + width * (outputs * self._queries + rotations))

    def _attention(self) -> float:
        model, row, width = self.param_count.model_config, self.row, self.job.width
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
        linear = self.param_count.model_config.linear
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
        lora, hidden = self.job.recipe.train.lora, self.param_count.model_config.hidden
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
        return self.param_count.model_config.heads * self.param_count.model_config.head_dim

    @property
    def _keys(self) -> int:
        return self.param_count.model_config.kv_heads * self.param_count.model_config.head_dim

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
        return FLOAT + self._trains_weights * (
            FLOAT if self.param_count.model_config.gated_attention else self.job.width
        )

    @property
    def _has_kernel(self) -> bool:
        return self.job.accelerator.has_transformer_engine

    @property
    def _trains_weights(self) -> bool:
        return not self.job.recipe.train.lora.rank


# JOINED: What a rank holds while it turns a row's last states into log-probabilities, and back into a gradient.
def scoring(job: Job, scored: float, vocabulary: int, gradient: float, backward: bool) -> list[Moment]:
    """As `trainers/logprobs.py` does it. `gradient` is the bytes of the output layer's, if that is trained."""
    rows = max(1, LOGITS_PER_CHUNK // vocabulary)
    chunk, has_several = min(scored, rows) * vocabulary, scored > rows
    # The product, its shifted copy and the exponentials. Earlier chunks are computed again beside the gradient.
    forward: Moment = {"logits": chunk * (job.width + 2 * FLOAT), "buffers": gradient * has_several}
    if not backward:
        return [forward]
    return [
        forward,
        {"logits": chunk * FLOAT * (3 if job.recipe.algorithm.entropy_bonus else 2), "buffers": gradient * has_several},
        {"logits": chunk * job.width, "buffers": gradient * (1 + has_several)},
        # The sum of two chunks' gradients is a third tensor.
        {"buffers": 3 * gradient * has_several},
    ]


def scoring_at_once(job: Job, tokens: int, scored: float, vocabulary: int) -> list[Moment]:
    """A model whose rows are not packed gives the logits of every token, and the scored ones are copied out."""
    return [{"logits": vocabulary * (tokens * job.width + scored * (job.width + 2 * FLOAT))}]
