"""vLLM sizes its cache in bytes, and the recipe in tokens."""

import math
from typing import Any

# The largest block that a platform picks by itself.
BLOCK_TOKENS = 128


def cache_bytes(config: Any, tokens: int) -> int:
    """For each rank of an engine with this configuration."""
    model, parallel = config.model_config, config.parallel_config
    per_token = 2 * model.get_num_kv_heads(parallel) * model.get_head_size() * model.dtype.itemsize
    attending = model.get_num_layers_by_block_type(parallel, "attention")
    block, states = max(BLOCK_TOKENS, config.cache_config.block_size or 0), 0
    if model.is_hybrid:
        # All layers take blocks of one size, which grows until one holds a state of linear attention.
        block *= math.ceil(_state_bytes(config) / per_token / block)
        # A request's own, and the one that it leaves in the prefix cache.
        states = (model.get_num_layers(parallel) - attending) * (1 + config.cache_config.enable_prefix_caching)
    blocks = math.ceil(tokens / block) + 1  # one is kept empty
    return int((attending * blocks + states * config.scheduler_config.max_num_seqs) * block * per_token)


def _state_bytes(config: Any) -> int:
    model = config.model_config
    kind, _ = model.registry.resolve_model_cls(model.architecture, model_config=model)
    shapes, dtypes = kind.get_mamba_state_shape_from_config(config), kind.get_mamba_state_dtype_from_config(config)
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True))
