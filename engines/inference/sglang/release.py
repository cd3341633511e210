"""What each pinned release of SGLang takes and cannot do. benchmarks/sglang_releases.py writes the tables."""

from pathlib import Path

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.model_files import locate_model, read_json
from reprise.artifacts.recipe.schema import Recipe
from reprise.engines.inference.flags import Dialect, FlagTable, find_table, number_of, read_raw
from reprise.engines.inference.sglang.server import OTHER_SERVERS, require_ranks
from reprise.engines.models.config import read_model_config

# JOINED: The flags that `rollout.raw` may not set, as patterns over their fields.
_SET_BY_KEY = {
    "model.path": "model_path revision download_dir json_model_override_args decrypted_* model_config_parser",
    "model.precision": "dtype",
    "pool.accelerator": "device",
    "pool.timeout_seconds": "dist_timeout watchdog_timeout",
    "placement.colocate": "enable_memory_saver",
    "rollout.tensor": "tp_size",
    "rollout.cache_tokens": "max_total_tokens",
    "rollout.concurrency": "max_running_requests max_queued_requests",
    "rollout.max_new_tokens": "context_length allow_auto_truncate",
    "rollout.temperature": "preferred_sampling_params sampling_defaults",
}
_REASONS = {
    "Reprise places and starts the server, and talks to it": (
        "host port *_port dist_init_addr nnodes node_rank base_gpu_id gpu_id_step use_ray config fastapi_root_path "
        "*api_key *ssl_* *grpc_* *http2* sidecar* skip_server_warmup warmups gated_* custom_sigquit_handler"
    ),
    "the server gets token ids and nothing else, so it would have no effect": (
        "*tokenizer* *chat_template* completion_template reasoning_parser tool_* grammar_backend constrained_json_* "
        "*outlines* *thinking* *stream_* *streaming* served_model_name file_storage_path enable_response_store "
        "mm_* *_mm_* *image_processor* *media_* asr_* enable_multimodal enable_custom_logit_processor *priority*"
    ),
    "it serves an architecture or a request that Reprise does not have, so it would have no effect": (
        "*mamba* *linear_attn* *replayssm* *swa_* *dsa_* *nsa_* dsv4_* *deepseek* *_mla_* *hisparse* "
        "enable_return_* return_* enable_session_* enable_cache_report"
    ),
    "the weights and their version come from the trainer": (
        "load_format weight_version model_loader_* custom_weight_loader remote_instance_* modelexpress_* "
        "checkpoint_engine_* weight_cache_* startup_weight_load_mode delete_ckpt_after_loading model_checksum"
    ),
    "the trainer's weights cannot be loaded into a quantised, offloaded or rearranged model": (
        "quantization* quantize_and_serve modelopt_* torchao_config rl_quant_profile kt_* cpu_offload_gb offload_* "
        "*eplb* ep_num_redundant_experts init_expert_location *elastic_* ep_join_* max_ep_size"
    ),
    "answers and their log-probabilities must come from the trained model alone": (
        "speculative_* decoupled_spec_* *lora* dllm_* is_embedding enable_mis multi_item_scoring_delimiter "
        "prefill_only_* debug_tensor_dump_in*"
    ),
    "a cache outside the devices could serve keys and values of old weights": (
        "enable_hierarchical_cache hicache_* *lmcache* *flexkv* *external_linker*"
    ),
    "it changes how the server's collectives allocate, on which both ends of an update must agree": "enable_symm_mem",
    "a replica is one server, whose `rollout.tensor` ranks all take each update": (
        "pp_* disaggregation_* enable_pd* pdmux_* encoder_* language_only"
    ),
}
SGLANG = Dialect("SGLang", "sglang serve", _SET_BY_KEY, _REASONS)


# JOINED: What each pinned release of SGLang takes and cannot do. benchmarks/sglang_releases.py writes the tables.
TABLES = Path(__file__).parent / "releases"
_KEEPS_TOKENS_BESIDE_IMAGES = "0.5.21"
_OWN_VARIABLES = (
    "SGLANG_HOST_IP",
    "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE",
    "SGLANG_RETURN_ORIGINAL_LOGPROB",
    *OTHER_SERVERS,
)


class Release(FlagTable):
    transposes_experts_on: tuple[str, ...]
    """Accelerators on which it reshapes the experts at the start, so that no later weights fit them."""


def find_release(release: str) -> Release:
    return find_table(Release, TABLES, SGLANG.title, release)


def require_sglang(release: str, recipe: Recipe) -> None:
    """Raises InputError for what the recipe asks and this release cannot do."""
    found, accelerator = find_release(release), recipe.pool.accelerator
    require_ranks(read_raw(recipe.rollout.raw, found.flags, SGLANG, release), recipe.rollout.tensor)
    if name := next((name for name in _OWN_VARIABLES if name in recipe.pool.environment), None):
        raise InputError(f"`pool.environment` sets {name}, which Reprise needs to set itself. Remove it.")
    if accelerator in found.transposes_experts_on and _has_experts(recipe.model.path):
        raise InputError(
            f"On `{accelerator}`, SGLang {release} cannot update the weights of a model with experts. "
            "Use a dense model, or a `pool.device` or an image with SGLang 0.5.15 or later."
        )


def require_config(model: Path) -> None:
    config = model / "config.json"
    text = read_json(config).get("text_config") or {}
    if str(text.get("model_type")).startswith("qwen3_5") and "full_attention_interval" not in text:
        raise InputError(
            f"{config} has no `text_config.full_attention_interval`, which transformers drops when it saves. "
            "SGLang needs it: copy it from the original model's config."
        )


def require_images(release: str) -> None:
    if number_of(release) < number_of(_KEEPS_TOKENS_BESIDE_IMAGES):
        raise InputError(
            f"SGLang {release} may tokenise a prompt with images again, and so change it. "
            f"Use an image with SGLang {_KEEPS_TOKENS_BESIDE_IMAGES} or later."
        )


def _has_experts(model: str) -> bool:
    return read_model_config(locate_model(model, config_only=True)).experts is not None
