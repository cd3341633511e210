"""What each pinned release of vLLM takes. benchmarks/vllm_releases.py writes the tables."""

from pathlib import Path

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.model_files import read_json
from reprise.artifacts.recipe.schema import Recipe
from reprise.engines.inference.flags import Dialect, FlagTable, find_table, number_of, read_raw
from reprise.engines.inference.vllm.server import OWN_VARIABLES

# JOINED: The flags that `rollout.raw` may not set, as patterns over their fields.
_SET_BY_KEY = {
    "model.path": "model *revision download_dir hf_* config_format model_class_* runner convert ignore_patterns",
    "model.precision": "dtype",
    "pool.timeout_seconds": "*distributed_timeout_seconds",
    "placement.colocate": "enable_sleep_mode",
    "train.replay_experts": "enable_return_routed_experts",
    "data.max_image_tokens": "mm_processor_kwargs",
    "rollout.tensor": "tensor_parallel_size",
    "rollout.replicas": "data_parallel_*",
    "rollout.cache_tokens": "gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks_override",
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
    "answers and their log-probabilities must come from the trained model alone": (
        "spec_* speculative_* *lora* logits_processors *logprobs* enable_batch_sharded_sampling"
    ),
    "a cache outside the devices could serve keys and values of old weights": "kv_offloading_* *_transfer_config ec_*",
    "a replica is one engine, whose `rollout.tensor` ranks all take each update": (
        "pipeline_parallel_size prefill_context_parallel_size"
    ),
}
VLLM = Dialect("vLLM", "vllm serve", _SET_BY_KEY, _REASONS)


# JOINED: What each pinned release of vLLM takes. benchmarks/vllm_releases.py writes the tables.
TABLES = Path(__file__).parent / "releases"
_HOTTEST = 2
_WITHOUT_A_TOWER = ("qwen3_5_text", "qwen3_5_moe_text")


def require_vllm(release: str, recipe: Recipe) -> None:
    """Raises InputError for what the recipe asks and this release cannot do."""
    read_raw(recipe.rollout.raw, find_table(FlagTable, TABLES, VLLM.title, release).flags, VLLM, release)
    temperatures = {"rollout.temperature": recipe.rollout.temperature}
    temperatures |= {
        f"eval.sets.{index}.temperature": each.temperature or 0 for index, each in enumerate(recipe.eval.sets)
    }
    for key in (key for key, value in temperatures.items() if value > _HOTTEST):
        raise InputError(f"`{key}` is above {_HOTTEST}, the most for vLLM. Lower it, or set rollout.backend=sglang.")
    if name := next((name for name in OWN_VARIABLES if name in recipe.pool.environment), None):
        raise InputError(f"`pool.environment` sets {name}, which Reprise needs to set itself. Remove it.")


def require_architecture(release: str, model: Path) -> None:
    if read_json(model / "config.json").get("model_type") in _WITHOUT_A_TOWER and number_of(release) < (0, 29):
        raise InputError(
            f"vLLM {release} has Qwen3.5 only with its vision tower, and {model} has none. "
            "Use the model as it is published, or set rollout.backend=sglang."
        )
