"""Qwen3-MoE: Qwen3's attention, with a mixture of experts in every layer."""

from dataclasses import replace
from typing import Any, ClassVar

from reprise.engines.models.architecture import Experts
from reprise.engines.models.families.base import Json, positive
from reprise.engines.models.families.qwen3 import Qwen3
from reprise.engines.models.weight_map import Weight


class Qwen3Moe(Qwen3):
    experts: Experts
    defaults: ClassVar[Json] = {}

    @classmethod
    def unsupported(cls, config: Json) -> dict[str, object]:
        has_dense_layers = config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1
        return super().unsupported(config) | {
            "a mix of dense layers and layers of experts": has_dense_layers,
            "tying the embedding of a model with experts": config.get("tie_word_embeddings"),
            "`norm_topk_prob` with one expert": config.get("norm_topk_prob") and config.get("num_experts_per_tok") == 1,
        }

    @classmethod
    def read(cls, config: Json) -> dict[str, Any]:
        # transformers 5 saves the count under a new name. Its default for `norm_topk_prob` differs from SGLang's.
        count, per_token = positive(config, "num_experts", "num_local_experts"), positive(config, "num_experts_per_tok")
        experts = Experts(count, per_token, renormalised=config["norm_topk_prob"])
        of_an_expert = {**config, "intermediate_size": positive(config, "moe_intermediate_size")}
        return super().read(of_an_expert) | {"experts": experts}

    def megatron_settings(self) -> dict[str, Any]:
        return {
            "num_moe_experts": self.experts.count,
            "moe_ffn_hidden_size": self.intermediate,
            "moe_router_topk": self.experts.per_token,
            # A softmax over the chosen experts alone is the renormalised one.
            "moe_router_pre_softmax": not self.experts.renormalised,
        }

    def layer_weights(self) -> list[Weight]:
        return [
            *self.attention_weights(),
            Weight("pre_mlp_layernorm.weight", {"post_attention_layernorm.weight": (self.hidden,)}),
            Weight("mlp.router.weight", {"mlp.gate.weight": (self.experts.count, self.hidden)}),
            *(
                replace(weight.prefixed("mlp.experts.experts.", f"mlp.experts.{expert}."), expert=expert)
                for expert in range(self.experts.count)
                for weight in self.mlp_weights()
            ),
        ]
