"""vLLM as a `Backend`: what each pinned release takes and cannot do.

benchmarks/vllm_releases.py writes the tables of flags in releases/.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.model_files import read_json
from reprise.artifacts.recipe.schema import Precision, Recipe
from reprise.artifacts.recipe.sections.base import RawSettings
from reprise.engines.accelerators import find_accelerator
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.inference.base import CacheLayout
from reprise.engines.inference.client import ServerClient
from reprise.engines.inference.flags import (
    Dialect,
    Flag,
    FlagTable,
    Setting,
    find_table,
    number_of,
    raw_value,
    read_raw,
)
from reprise.engines.inference.process import ServerProcess
from reprise.engines.inference.vllm.cache import BLOCK_TOKENS
from reprise.engines.inference.vllm.client import VllmGenerator
from reprise.engines.inference.vllm.server import OWN_VARIABLES, VllmServer

# The flags that `rollout.raw` may not set, as patterns over their fields.
_SET_BY_KEY = {
    "model.path": "model *revision download_dir hf_* config_format model_class_* runner convert ignore_patterns",
    "model.precision": "dtype",
    "pool.timeout_seconds": "*distributed_timeout_seconds",
    "placement.colocate": "enable_sleep_mode",
    "train.replay_experts": "enable_return_routed_experts",
    "data.max_image_tokens": "mm_processor_kwargs",
    "rollout.tensor": "tensor_parallel_size",
    "rollout.replicas": "data_parallel_*",
    "rollout.cache_tokens": "kv_cache_memory_bytes num_gpu_blocks_override",
    "rollout.concurrency": "max_num_seqs max_num_queued_*",
    "rollout.max_new_tokens": "max_model_len",
    "rollout.temperature": "*generation_config",
    "seed": "seed",
}
_REASONS = {
    "Reprise places and starts the engine, and talks to it": (
        "master_* nnodes node_rank device_ids distributed_executor_backend ray_* worker_* *fault_tolerance* *log_stats"
    ),
    "the engine gets token ids and files of images, so it would have no effect": (
        "*tokenizer* reasoning_* structured_* served_model_name allowed_* *_embeds io_processor_plugin media_* video_* "
        "interleave_mm_strings pooler_config diffusion_config stream_interval"
    ),
    "the weights come from the trainer": "load_format model_loader_* weight_transfer_config enable_ep_weight_filter",
    "the trainer's weights cannot be loaded into a quantised, offloaded or rearranged model": (
        "*quantization* cpu_offload_* offload_* *eplb* *elastic_* mm_encoder_only"
    ),
    "responses and their log-probabilities must come from the trained model alone": (
        "spec_* speculative_* *lora* logits_processors *logprobs* enable_batch_sharded_sampling"
    ),
    "a cache outside the devices could serve keys and values of old weights": "kv_offloading_* *_transfer_config ec_*",
    "a replica is one engine, whose `rollout.tensor` ranks all take each update": (
        "pipeline_parallel_size prefill_context_parallel_size"
    ),
}
VLLM = Dialect("vLLM", "vllm serve", _SET_BY_KEY, _REASONS, tuple(OWN_VARIABLES))
TABLES = Path(__file__).parent / "releases"
_MAX_TEMPERATURE = 2
_WITHOUT_A_TOWER = ("qwen3_5_text", "qwen3_5_moe_text")


class Vllm:
    server: type[ServerProcess] = VllmServer
    client: type[ServerClient] = VllmGenerator
    dialect = VLLM
    batch_tokens_flag = ("max-num-batched-tokens", 2048)
    memory_share_flag = "gpu-memory-utilization"
    copies_weights_on_host = False

    def flags(self, release: str) -> dict[str, Flag]:
        return find_table(FlagTable, TABLES, VLLM.title, release).flags

    def default_flags(self, accelerator: Accelerator) -> list[str]:
        return []

    def cache_layout(self, raw: RawSettings, tokens: int, token_bytes: int, state_bytes: float) -> CacheLayout:
        # All layers take blocks of one size, which grows until one holds a state. One block is kept empty.
        block = BLOCK_TOKENS * max(1, math.ceil(state_bytes / token_bytes / BLOCK_TOKENS))
        # A request's own state, and the one that it leaves in the prefix cache.
        copies = 2 - (str(raw_value(raw, "enable-prefix-caching")).lower() == "false")
        return CacheLayout((math.ceil(tokens / block) + 1) * block, copies * block * token_bytes)

    def require(self, release: str, recipe: Recipe) -> None:
        settings = read_raw(recipe.rollout.raw, self.flags(release), VLLM, release)
        is_fixed = recipe.rollout.cache_tokens or find_accelerator(recipe.pool.accelerator).cache_tokens
        if is_fixed and "gpu_memory_utilization" in settings:
            raise InputError(
                f"`rollout.raw.{self.memory_share_flag}` cannot be set here: "
                "the cache's size follows from `rollout.cache_tokens`. Remove it."
            )
        temperatures = {"rollout.temperature": recipe.rollout.temperature} | {
            f"eval.sets.{index}.temperature": each.temperature or 0 for index, each in enumerate(recipe.eval.sets)
        }
        for key, temperature in temperatures.items():
            if temperature > _MAX_TEMPERATURE:
                raise InputError(
                    f"`{key}` is above {_MAX_TEMPERATURE}, the most for vLLM. Lower it, or set rollout.backend=sglang."
                )
        VLLM.require_unset(recipe.pool.environment)

    def require_ranks(self, settings: Mapping[str, Setting], sizes: Sequence[int]) -> None:
        """Its dialect refuses every flag that would divide them."""

    def require_model(self, release: str, model: Path) -> None:
        if read_json(model / "config.json").get("model_type") in _WITHOUT_A_TOWER and number_of(release) < (0, 29):
            raise InputError(
                f"vLLM {release} has Qwen3.5 only with its vision tower, and {model} has none. "
                "Use the model as it is published, or set rollout.backend=sglang."
            )

    def require_images(self, release: str) -> None:
        """Every pinned release can."""

    def require_kernels(
        self, accelerator: Accelerator, recipe: Recipe, linear_attention: bool, precision: Precision
    ) -> None:
        accelerator.require_for_vllm(recipe, linear_attention, precision)
