# verl's keys, in the form of slime.yaml. Defaults are those of its ppo_trainer.yaml.
read:
  algorithm.clip_high: "*.actor.clip_ratio_high = 0.2"
  algorithm.entropy_bonus: "*.actor.entropy_coeff = 0"
  data.max_prompt_tokens: data.max_prompt_length = 512
  train.keep_checkpoints: trainer.max_actor_ckpt_to_keep
  train.optimizer.learning_rate: "*.actor.optim.lr = 1e-6"
  train.optimizer.weight_decay: "*.actor.optim.weight_decay = 0.01"
  train.optimizer.max_grad_norm: "*.actor.optim.clip_grad *.actor.grad_clip = 1.0"
  rollout.samples: actor_rollout_ref.rollout.n = 1
  rollout.max_new_tokens: data.max_response_length = 512
  rollout.temperature: actor_rollout_ref.rollout.temperature = 1.0
  rollout.top_p: actor_rollout_ref.rollout.top_p = 1.0

  model: actor_rollout_ref.model.path
  config: config-name = ppo_trainer
  config_folder: config-path
  trainer: model_engine *.actor.strategy *.actor.*.strategy
  generator: actor_rollout_ref.rollout.name
  seed: data.seed
  data: data.train_files = ~/data/rlhf/gsm8k/train.parquet
  eval_data: data.val_files = ~/data/rlhf/gsm8k/test.parquet
  rows: data.train_max_samples = -1
  eval_rows: data.val_max_samples = -1
  prompt_column: data.prompt_key = prompt
  image_column: data.image_key
  chat_options: data.apply_chat_template_kwargs.*
  drops_long: data.filter_overlong_prompts = false
  truncation: data.truncation = error
  shuffle: data.shuffle = true
  top_k: actor_rollout_ref.rollout.top_k = -1
  stop: actor_rollout_ref.rollout.stop
  eval_samples: "*.val_kwargs.n = 1"
  eval_samples_at_all: "*.val_kwargs.do_sample = false"
  eval_temperature: "*.val_kwargs.temperature = 0"
  eval_top_p: "*.val_kwargs.top_p = 1.0"
  eval_top_k: "*.val_kwargs.top_k = -1"
  eval_every: trainer.test_freq = -1
  save_every: trainer.save_freq = -1
  reward_file: "*custom_reward_function.path"
  reward_function: "*custom_reward_function.name = compute_score"
  reward_model: "*reward_model.enable = false"
  reward_manager: "*reward_manager.name reward_model.reward_manager = naive"
  multi_turn: "*.multi_turn.enable = false"
  agent_loop: "*.agent.default_agent_loop = single_turn_agent"
  own_agent_loops: "*.agent.agent_loop_config_path"

  prompts: data.train_batch_size = 1024
  prompts_per_update: "*.actor.ppo_mini_batch_size = 256"
  steps: trainer.total_training_steps
  epochs: trainer.total_epochs = 30
  streamed_batches: async_training.require_batches = 1
  rounds_per_sync: async_training.trigger_parameter_sync_step = 4
  streamed_prompts: rollout.total_rollout_steps
  staleness: async_training.staleness_threshold = 1
  estimator: algorithm.adv_estimator = gae
  with_deviation: algorithm.norm_adv_by_std_in_grpo = true
  loss: "*.actor.policy_loss.loss_mode = vanilla"
  loss_average: "*.actor.loss_agg_mode = token-mean"
  clip_low: "*.actor.clip_ratio_low = 0.2"
  critic: critic.* trainer.critic_warmup trainer.max_critic_ckpt_to_keep
  dual_clip: "*.actor.clip_ratio_c = 3.0"
  kl_in_loss: "*.actor.use_kl_loss = false"
  kl_loss_weight: "*.actor.kl_loss_coef = 0.001"
  kl_estimator: "*.actor.kl_loss_type = low_var_kl"
  kl_in_reward: algorithm.use_kl_in_reward = false
  kl_reward_weight: algorithm.kl_ctrl.kl_coef = 0.001
  kl_reward_estimator: algorithm.kl_penalty = kl
  generator_ratio: algorithm.rollout_correction.bypass_mode = false
  correction_level: algorithm.rollout_correction.rollout_is
  correction_bounds: algorithm.rollout_correction.rollout_is_threshold = 2.0
  group_filter: algorithm.filter_groups.enable = false
  overlong: "*.overlong_buffer*.enable = false"
  overlong_tokens: "*.overlong_buffer*.len"
  overlong_end: "*.max_resp_len"
  overlong_penalty: "*.overlong_buffer*.penalty_factor = 1.0"
  distils: distillation.enabled = false
  replay: "*.actor.*router_replay.mode = disabled"
  optimizer: "*.actor.optim.optimizer = adamw"
  betas: "*.actor.optim.betas = [0.9,0.999]"
  decay: "*.actor.optim.warmup_style *.actor.optim.lr_scheduler_type *.actor.optim.lr_decay_style = constant"
  decay_steps: "*.actor.optim.lr_decay_steps"
  least_rate: "*.actor.optim.min_lr = 0"
  least_share: "*.actor.optim.min_lr_ratio = 0"
  warmup_steps: "*.actor.optim.lr_warmup_steps = -1"
  warmup_share: "*.actor.optim.lr_warmup_steps_ratio = 0"
  lora_rank: actor_rollout_ref.model.lora_rank actor_rollout_ref.model.lora.rank = 0
  lora_alpha: actor_rollout_ref.model.lora_alpha actor_rollout_ref.model.lora.alpha = 16
  lora_targets: actor_rollout_ref.model.target_modules = all-linear
  freeze_vision: "*.actor.freeze_vision_tower = false"

  nodes: trainer.nnodes = 1
  ranks_per_node: trainer.n_gpus_per_node = 8
  rollout_nodes: rollout.nnodes actor_rollout_ref.rollout.nnodes = 0
  rollout_per_node: rollout.n_gpus_per_node actor_rollout_ref.rollout.n_gpus_per_node trainer.n_gpus_per_node = 8
  replica_size: actor_rollout_ref.rollout.tensor_model_parallel_size = 2
  tensor: "*.actor.megatron.tensor_model_parallel_size = 1"
  pipeline: "*.actor.megatron.pipeline_model_parallel_size = 1"
  context: "*.actor.megatron.context_parallel_size *.actor.*ulysses_sequence_parallel_size *.actor.*.ulysses_parallel_size = 1"
  expert: "*.actor.*.expert_model_parallel_size *.actor.*.expert_parallel_size = 1"
  expert_tensor: "*.actor.megatron.expert_tensor_parallel_size"
  first_stage: "*.actor.*.num_layers_in_first_pipeline_stage"
  last_stage: "*.actor.*.num_layers_in_last_pipeline_stage"
  token_budget_is_on: "*.actor.use_dynamic_bsz = false"
  token_budget: "*.actor.ppo_max_token_len_per_gpu = 16384"
  micro_batch_responses: "*.actor.ppo_micro_batch_size_per_gpu = 1"
  recompute: "*.actor.*.recompute_granularity"
  recompute_method: "*.actor.*.recompute_method = uniform"
  recompute_layers: "*.actor.*.recompute_num_layers = 1"
  recompute_modules: "*.actor.*.recompute_modules"
  layer_checkpoints: actor_rollout_ref.model.enable_gradient_checkpointing = true
  offload_optimizer: "*.actor.*.optimizer_cpu_offload = false"
  offload_weights: "*.actor.*.offload_policy = false"
  permute_fusion: "*.actor.*.moe_permute_fusion = false"
  router_fusion: "*.actor.*.moe_router_fusion = false"
  concurrency: actor_rollout_ref.rollout.max_num_seqs = 256
  timeout_seconds: actor_rollout_ref.nccl_timeout
  device: trainer.device

programs:
  fully_async_main: {generator_ratio: "true", rollout_nodes: "1", staleness: "0.1", streamed_prompts: "100"}
  one_step_off_policy: {generator_ratio: "true", rollout_nodes: "1"}

engines:
  sglang: actor_rollout_ref.rollout.engine_kwargs.sglang.*
  vllm: >-
    actor_rollout_ref.rollout.engine_kwargs.vllm.*
    actor_rollout_ref.rollout.enforce_eager actor_rollout_ref.rollout.max_num_batched_tokens
    actor_rollout_ref.rollout.enable_chunked_prefill actor_rollout_ref.rollout.enable_prefix_caching

unmapped:
  Reprise has no critic: critic.* trainer.critic_warmup algorithm.gamma algorithm.lam
  Reprise has no reward model. Serve it, and use the reward `http`: reward_model.* reward.reward_model.*
  it names code or settings that are written for that project: >-
    data.custom_cls.* *.multi_turn.* *.rollout.agent.* *.external_lib *.mindspeed.*_kwargs.*
  the reference is the starting model: actor_rollout_ref.ref.model.*
  Reprise trains on each response once: "*.actor.ppo_epochs"
  a replica is divided by `rollout.tensor` alone: "*.rollout.*_parallel_size"
  Reprise does not train multi-token prediction: "*.mtp.*"
  Reprise trains in bfloat16 or float32: "*.dtype *.qat.* *.quantization* *.fp8*"
  Reprise has no such kernel or schedule: "*deepep* *.virtual_pipeline_model_parallel_size"
  Reprise has no settings for a profiler: "*profiler*"
  "only `rollout.max_staleness` controls how training and generation overlap": async_training.* trainer.v1.*
  Reprise distils by `algorithm.teacher`, with a loss of its own: distillation.*
dropped:
  Reprise logs to MLflow and the run's folder: >-
    trainer.logger trainer.project_name trainer.experiment_name trainer.log_val_generations trainer.*_data_dir
    *.disable_log_stats *.overlong_buffer*.log
  Reprise keeps, resumes and exports checkpoints in the run's folder: >-
    trainer.default_local_dir trainer.default_hdfs_dir trainer.resume_mode *.actor.checkpoint.* *mbridge
    *.use_dist_checkpointing *.dist_checkpointing_path *.load_format
  Reprise always scores the starting model, as the baseline: trainer.val_before_train
  Reprise does this anyway: >-
    *.use_remove_padding data.return_raw_chat trainer.balance_batch *.calculate_log_probs *.sequence_parallel
    *.use_distributed_optimizer *.moe_grouped_gemm *.rollout.mode data.shuffle actor_rollout_ref.hybrid_engine
  with `placement.colocate`, the trainer and the generators offload by themselves: >-
    *.param_offload *.grad_offload *.optimizer_offload *.free_cache_engine
  the reference runs on the trainer's ranks, with its settings: actor_rollout_ref.ref.*
  Reprise chooses the kernels for each accelerator: >-
    *.use_torch_compile *.use_fused_kernels *.use_liger *.use_flash_attn *_fusion *.moe_token_dispatcher_type
    *.actor.*attention_backend *.model.*attention_backend
  "the KV cache takes free memory": "*.gpu_memory_utilization *.max_model_len"
  it tunes that project's internals: >-
    *.log_prob_* *.checkpoint_engine.* *.entropy_from_logits_* *.entropy_checkpointing *.layered_summon *.use_shm
    data.dataloader_num_workers data.filter_overlong_prompts_workers data.val_batch_size data.gen_batch_size
    algorithm.filter_groups.max_* ray_kwargs.ray_init.num_cpus *.py_executable transfer_queue.* trainer.use_v1
    trainer.use_legacy_worker_impl *.overlap_cpu_optimizer_d2h_h2d *.use_precision_aware_optimizer
    *.reshard_after_forward *.forward_prefetch
usual:
  "*.moe_router_dtype": fp32
  "*.ignore_eos": "false"
  "*.moe_aux_loss_coeff": "0"
  "*.moe_z_loss_coeff": "0"
  algorithm.rollout_correction.rollout_rs*: "null"
  algorithm.gamma: "1"
  algorithm.lam: "1"
  "*.actor.ppo_epochs": "1"
  "*.actor.shuffle": "false"
  "*.rollout.*_parallel_size": "1"
  "*.virtual_pipeline_model_parallel_size": "null"
  "*.dtype": bfloat16
  "*.fsdp_size": "-1"
  "*.optimizer_offload_fraction": "1"
  "*.trust_remote_code": "false"
  data.reward_fn_key: data_source
  trainer.val_only: "false"
