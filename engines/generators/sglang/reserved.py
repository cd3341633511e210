"""The flags that `rollout.raw` may not set, as patterns over their fields."""

from reprise.engines.generators.raw import Dialect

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
