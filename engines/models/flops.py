"""Counts what a model computes, in tokens, and turns that into floating-point operations. Needs no torch."""

from dataclasses import dataclass

from reprise.engines.models.config import ModelConfig


@dataclass(frozen=True)
class Work:
    """Of forward passes. Only products count, and none that was spared, padded or repeated to save memory."""

    tokens: int = 0
    pairs: int = 0
    """Of a query and a key that it sees."""
    logits: int = 0
    """Tokens that get them."""

    @classmethod
    def of(cls, tokens: int, after: int = 0, logits: int = 0) -> "Work":
        """Of tokens that follow others, whose keys and values are known."""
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
