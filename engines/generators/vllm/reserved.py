"""The flags that `rollout.raw` may not set, as patterns over their fields."""

from reprise.engines.generators.raw import Dialect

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
