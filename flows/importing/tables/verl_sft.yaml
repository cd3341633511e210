# The keys of verl's SFT trainers, in the form of slime.yaml. Defaults are those of its sft_trainer_engine.yaml.
# Names that start with dashes are torchrun's.
read:
  train.keep_checkpoints: trainer.max_ckpt_to_keep
  train.optimizer.learning_rate: optim.lr = 1e-3
  train.optimizer.weight_decay: optim.weight_decay = 0.01
  train.optimizer.max_grad_norm: optim.clip_grad = 1.0

  model: model.path model.partial_pretrain
  config: config-name
  config_folder: config-path
  trainer: engine engine.strategy model.strategy = fsdp
  seed: trainer.seed = 1
  data: data.train_files = ~/data/gsm8k/train.parquet
  validation_data: data.val_files
  rows: data.train_max_samples = -1
  validation_rows: data.val_max_samples = -1
  conversations: data.multiturn.enable = true
  messages_column: data.messages_key data.multiturn.messages_key = messages
  tools_column: data.tools_key data.multiturn.tools_key = tools
  prompt_column: data.prompt_key = question
  prompt_keys: data.prompt_dict_keys
  response_column: data.response_key = answer
  response_keys: data.response_dict_keys
  own_dataset: data.custom_cls.path
  chat_options: data.apply_chat_template_kwargs.*
  tokens: data.max_length = 1024
  truncation: data.truncation = error
  shuffle: data.shuffle = true
  validate_every: trainer.test_freq = -1
  save_every: trainer.save_freq = -1

  batch: data.train_batch_size = 256
  steps: trainer.total_training_steps
  epochs: trainer.total_epochs = 4
  optimizer: optim.optimizer = adamw
  betas: optim.betas = [0.9,0.999]
  decay: optim.warmup_style optim.lr_scheduler_type optim.lr_decay_style optim.lr_scheduler optim.decay_type = constant
  decay_steps: optim.lr_decay_steps
  least_rate: optim.min_lr optim.lr_min = 0
  least_share: optim.min_lr_ratio optim.min_lr_factor = 0
  warmup_steps: optim.lr_warmup_steps = -1
  warmup_share: optim.lr_warmup_steps_ratio optim.warmup_steps_ratio = 0
  lora_rank: model.lora_rank model.lora.rank = 0
  lora_alpha: model.lora_alpha model.lora.alpha = 16
  lora_targets: model.target_modules = all-linear

  nodes: --nnodes trainer.nnodes = 1
  ranks_per_node: --nproc-per-node trainer.n_gpus_per_node = 1
  tensor: engine.tensor_model_parallel_size engine.tensor_parallel_size engine.tp_size engine.tp = 1
  pipeline: engine.pipeline_model_parallel_size engine.pipeline_parallel_size engine.pp_size engine.pp = 1
  context: engine.context_parallel_size *ulysses_sequence_parallel_size engine.ulysses_parallel_size engine.cp_size engine.cp = 1
  expert: engine.expert_model_parallel_size engine.expert_parallel_size engine.ep_size engine.ep = 1
  expert_tensor: engine.expert_tensor_parallel_size engine.etp
  first_stage: engine.*num_layers_in_first_pipeline_stage
  last_stage: engine.*num_layers_in_last_pipeline_stage
  token_budget_is_on: data.use_dynamic_bsz = true
  token_budget: data.max_token_len_per_gpu = 8192
  micro_batch_responses: data.micro_batch_size_per_gpu = 4
  recompute: engine.*recompute_granularity
  recompute_method: engine.*recompute_method = uniform
  recompute_layers: engine.*recompute_num_layers = 1
  recompute_modules: engine.*recompute_modules
  layer_checkpoints: model.enable_gradient_checkpointing engine.activation_checkpointing = true
  offload_optimizer: optim.*optimizer_cpu_offload = false
  offload_weights: engine.offload_policy model.fsdp_config.cpu_offload = false
  permute_fusion: engine.*moe_permute_fusion = false
  router_fusion: engine.*moe_router_fusion = false
  device: trainer.device

programs:
  fsdp_sft_trainer:
    train.optimizer.learning_rate: 1e-5
    betas: "[0.9,0.95]"
    decay: cosine
    warmup_share: "0.1"
    validation_data: ~/data/gsm8k/test.parquet
    conversations: "false"
    token_budget_is_on: "false"

engines: {}

unmapped:
  it names code or settings that are written for that project: data.custom_cls.* model.external_lib
  Reprise uses the model's own chat template: data.chat_template model.custom_chat_template
  "`data.template_options` holds for all rows": data.enable_thinking_* data.multiturn.enable_thinking_key
  Reprise does not train multi-token prediction: model.mtp.*
  Reprise trains in bfloat16 or float32: engine.dtype *.fp8* optim.exp_avg*_dtype
  Reprise has no such kernel or schedule: "*deepep* engine.virtual_pipeline_model_parallel_size engine.vpp"
  Reprise has no settings for a profiler: "*profile*"
dropped:
  Reprise logs to MLflow and the run's folder: trainer.logger trainer.project_name trainer.experiment_name
  Reprise keeps, resumes and exports checkpoints in the run's folder: >-
    trainer.default_local_dir trainer.default_hdfs_dir trainer.resume_mode checkpoint.* trainer.checkpoint.* *mbridge
    *.use_dist_checkpointing *.dist_checkpointing_path
  Reprise does this anyway: >-
    *use_remove_padding data.pad_mode trainer.balance_batch data.balance_dp_token *.sequence_parallel
    *.use_distributed_optimizer *.moe_grouped_gemm optim.master_weights
  Reprise finds the assistant's tokens from the model's chat template: data.ignore_input_ids_mismatch
  Reprise chooses the kernels for each accelerator: >-
    *.use_torch_compile *.use_fused_kernels *.use_liger *.attention_backend* *.use_flash_attn *_fusion
    *.moe_token_dispatcher_type *.attn_implementation engine.backend_config.* optim.optimizer_impl
  it tunes that project's internals: >-
    optim model data.num_workers data.micro_batch_size *.use_shm *.param_offload *.grad_offload *.optimizer_offload
    *.overlap_cpu_optimizer_d2h_h2d *.use_precision_aware_optimizer *.reshard_after_forward *.forward_prefetch
    engine.distributed_strategy
usual:
  "*.moe_router_dtype": fp32
  "*.moe_aux_loss_coeff": "0"
  engine.virtual_pipeline_model_parallel_size: "null"
  engine.vpp: "1"
  engine.dtype: bfloat16
  engine.fsdp_size: "-1"
  optim.lr_warmup_init: "0"
  "*.optimizer_offload_fraction": "1"
  "*.trust_remote_code": "false"
