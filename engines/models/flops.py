"""Counts the floating-point operations (FLOPs) of a model, from which MFU is reported. Needs no torch."""

from dataclasses import dataclass

from reprise.engines.models.architecture import ModelConfig


@dataclass(frozen=True)
class Work:
    """The work of forward passes. Only matrix products count, without padding and without recomputation."""

    tokens: int = 0
    pairs: int = 0
    """Pairs of a query and a key that it attends to."""
    logits: int = 0
    """Tokens for which logits are computed."""

    @classmethod
    def of(cls, tokens: int, after: int = 0, logits: int = 0) -> "Work":
        """The work for `tokens` that follow `after` others, whose keys and values are already known."""
        return cls(tokens, tokens * after + tokens * (tokens + 1) // 2, logits)

    def __add__(self, other: "Work") -> "Work":
        return Work(self.tokens + other.tokens, self.pairs + other.pairs, self.logits + other.logits)

    def operations(self, model: ModelConfig) -> int:
        """An architecture that is not known is counted as if its layers were Llama's."""
        hidden, linear = model.hidden, model.linear
        feed_forward = 3 * hidden * model.intermediate
        if model.experts:
            feed_forward = feed_forward * model.experts.per_token + hidden * model.experts.count
        feed_forward += 3 * hidden * model.shared_intermediate
        projections = hidden * model.head_dim * ((2 + model.gated_attention) * model.heads + 2 * model.kv_heads)
        attention = self.tokens * projections + self.pairs * 2 * model.heads * model.head_dim
        total = model.layers * (self.tokens * feed_forward + attention) + self.logits * hidden * model.vocabulary
        if linear:
            keys, values = linear.key_heads * linear.key_dim, linear.value_heads * linear.value_dim
            # The state is read with the key, written, and read with the query.
            of_a_token = hidden * (2 * keys + 3 * values + 2 * linear.value_heads) + 3 * values * linear.key_dim
            total += linear.layers * (self.tokens * of_a_token - attention)
        return 2 * total
