"""SGLang as a `Backend`: what each pinned release takes and cannot do.

benchmarks/sglang_releases.py writes the tables of flags in releases/.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.model_files import locate_model, read_json
from reprise.artifacts.recipe.schema import Precision, Recipe
from reprise.artifacts.recipe.sections.base import RawSettings
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.inference.base import CacheLayout
from reprise.engines.inference.client import ServerClient
from reprise.engines.inference.flags import Dialect, Flag, FlagTable, Setting, find_table, is_on, number_of, read_raw
from reprise.engines.inference.process import ServerProcess
from reprise.engines.inference.sglang.client import SglangGenerator
from reprise.engines.inference.sglang.server import OTHER_SERVERS, SglangServer
from reprise.engines.models.config import read_model_config

# The flags that `rollout.raw` may not set, as patterns over their fields.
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
    "responses and their log-probabilities must come from the trained model alone": (
        "speculative_* decoupled_spec_* *lora* dllm_* is_embedding enable_mis multi_item_scoring_delimiter "
        "prefill_only_* debug_tensor_dump_in*"
    ),
    "a cache outside the devices could serve keys and values of old weights": (
        "enable_hierarchical_cache hicache_* *lmcache* *flexkv* *external_linker*"
    ),
    "it changes the server's collectives, on which both ends of an update must agree": "enable_symm_mem enable_*_nvls",
    "a replica is one server, whose `rollout.tensor` ranks all take each update": (
        "pp_* disaggregation_* enable_pd* pdmux_* encoder_* language_only"
    ),
}
_OWN_VARIABLES = (
    "SGLANG_HOST_IP",
    "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE",
    "SGLANG_RETURN_ORIGINAL_LOGPROB",
    *OTHER_SERVERS,
)
SGLANG = Dialect("SGLang", "sglang serve", _SET_BY_KEY, _REASONS, _OWN_VARIABLES)
TABLES = Path(__file__).parent / "releases"
_KEEPS_TOKENS_BESIDE_IMAGES = "0.5.21"
# By default, it gives the states of linear attention this much for each byte of keys and values.
_STATES_RATIO = 0.9


class Release(FlagTable):
    transposes_experts_on: tuple[str, ...]
    """Accelerators on which it reshapes the experts at the start, so that no later weights fit them."""


class Sglang:
    server: type[ServerProcess] = SglangServer
    client: type[ServerClient] = SglangGenerator
    dialect = SGLANG
    batch_tokens_flag = ("chunked-prefill-size", 8192)  # the default on a device of 80 GiB
    memory_share_flag = "mem-fraction-static"
    copies_weights_on_host = True

    def flags(self, release: str) -> dict[str, Flag]:
        return _table(release).flags

    def default_flags(self, accelerator: Accelerator) -> list[str]:
        return accelerator.sglang_flags(releases_memory=False)

    def cache_layout(self, raw: RawSettings, tokens: int, token_bytes: int, state_bytes: float) -> CacheLayout:
        return CacheLayout(tokens, state_bytes, 0.0 if is_on(raw, "disable-radix-cache") else _STATES_RATIO)

    def require(self, release: str, recipe: Recipe) -> None:
        table, accelerator = _table(release), recipe.pool.accelerator
        self.require_ranks(read_raw(recipe.rollout.raw, table.flags, SGLANG, release), recipe.rollout.tensor)
        SGLANG.require_unset(recipe.pool.environment)
        if accelerator in table.transposes_experts_on and _has_experts(recipe.model.path):
            raise InputError(
                f"On `{accelerator}`, SGLang {release} cannot update the weights of a model with experts. "
                "Use a dense model, or a `pool.device` or an image with SGLang 0.5.15 or later."
            )

    def require_ranks(self, settings: Mapping[str, Setting], sizes: Sequence[int]) -> None:
        """SGLang may divide a replica's ranks among itself, but not add any."""
        data, experts = (int(settings[field].values[0]) if field in settings else 1 for field in ("dp_size", "ep_size"))
        attention, head = (
            field in settings and settings[field].is_on for field in ("enable_dp_attention", "enable_dp_lm_head")
        )
        if data > 1 and not attention:
            raise InputError(
                "`rollout.raw.dp-size` alone adds ranks that no weight update reaches. "
                "Use `rollout.replicas`, or add `enable-dp-attention: true`."
            )
        if (attention and data == 1) or (head and not attention):
            raise InputError(
                "SGLang ignores `rollout.raw.enable-dp-attention` and `enable-dp-lm-head` unless the first is on and "
                "`dp-size` is above 1. Set both of those, or remove them."
            )
        for name, parts in (("dp-size", data), ("ep-size", experts)):
            if uneven := [size for size in sizes if parts < 1 or size % parts]:
                raise InputError(
                    f"`rollout.raw.{name}` is {parts}. It must divide `rollout.tensor`, which is {uneven[0]}."
                )

    def require_model(self, release: str, model: Path) -> None:
        config = model / "config.json"
        text = read_json(config).get("text_config") or {}
        if str(text.get("model_type")).startswith("qwen3_5") and "full_attention_interval" not in text:
            raise InputError(
                f"{config} has no `text_config.full_attention_interval`, which transformers drops when it saves. "
                "SGLang needs it: copy it from the original model's config."
            )

    def require_images(self, release: str) -> None:
        if number_of(release) < number_of(_KEEPS_TOKENS_BESIDE_IMAGES):
            raise InputError(
                f"SGLang {release} may tokenise a prompt with images again, and so change it. "
                f"Use an image with SGLang {_KEEPS_TOKENS_BESIDE_IMAGES} or later."
            )

    def require_kernels(
        self, accelerator: Accelerator, recipe: Recipe, linear_attention: bool, precision: Precision
    ) -> None:
        """It has them all, with the accelerators' adaptors."""


def _table(release: str) -> Release:
    return find_table(Release, TABLES, SGLANG.title, release)


def _has_experts(model: str) -> bool:
    return read_model_config(locate_model(model, config_only=True)).experts is not None
