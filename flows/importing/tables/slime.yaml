# The flags of slime, and of Relax and vime, which add to them. Defaults are theirs, or Megatron-LM's.
# Each line of `read` is NAME: FLAG... = DEFAULT. The rules in slime.py ask for a value by its NAME.
# A NAME with a dot is a recipe key, which gets the value as it is.
read:
  algorithm.entropy_bonus: entropy-coef = 0
  data.max_image_tokens: image-max-token-num
  train.keep_checkpoints: max-actor-ckpt-to-keep
  train.optimizer.learning_rate: lr = 1e-6
  train.optimizer.beta1: adam-beta1 = 0.9
  train.optimizer.beta2: adam-beta2 = 0.999
  train.optimizer.epsilon: adam-eps = 1e-8
  train.optimizer.weight_decay: weight-decay = 0.01
  train.optimizer.max_grad_norm: clip-grad = 1.0
  rollout.samples: n-samples-per-prompt = 1
  rollout.temperature: rollout-temperature = 1.0
  rollout.top_p: rollout-top-p = 1.0
  eval.every: eval-interval
  eval.max_new_tokens: eval-max-response-len

  model: hf-checkpoint
  start: ref-load
  other_architecture: >-
    spec multi-latent-attention attention-output-gate use-gated-attention apply-layernorm-1p post-*-layernorm
    moe-shared-expert-intermediate-size moe-router-enable-expert-bias
  trainer: train-backend = megatron
  seed: rollout-seed seed = 42
  data: prompt-data
  prompt_column: input-key = input
  answer_column: label-key
  media_columns: multimodal-keys
  tools_column: tool-key = tools
  chat: apply-chat-template
  chat_options: apply-chat-template-kwargs
  system_prompt: system-prompt
  shuffle: rollout-shuffle
  prompt_tokens: rollout-max-prompt-len
  response_tokens: rollout-max-response-len
  top_k: rollout-top-k = -1
  stop: rollout-stop
  eval_data: eval-prompt-data
  eval_prompt_column: eval-input-key input-key = input
  eval_answer_column: eval-label-key label-key
  eval_samples: n-samples-per-eval-prompt = 1
  eval_temperature: eval-temperature rollout-temperature = 1.0
  eval_top_p: eval-top-p rollout-top-p = 1.0
  eval_top_k: eval-top-k rollout-top-k = -1
  reward: rm-type
  own_reward: custom-rm-path
  own_episode: custom-generate-function-path use-agentic-rollout
  own_rollout: rollout-function-path

  prompts: rollout-batch-size
  responses_per_update: global-batch-size
  updates: num-steps-per-rollout
  steps: num-rollout
  epochs: num-epoch
  save_every: save-interval
  loss_type: loss-type = policy_loss
  loss_mask: loss-mask-type
  no_advantages: disable-compute-advantages-and-returns
  no_generators: debug-train-only
  own_advantage: custom-advantage-function-path
  own_average: custom-pg-loss-reducer-function-path
  estimator: advantage-estimator = grpo
  without_deviation: disable-grpo-std-normalization
  whiten: normalize-advantages
  clip_low: eps-clip = 0.2
  clip_high: eps-clip-high eps-clip = 0.2
  dual_clip: eps-clip-c
  per_token: calculate-per-token-loss
  kl_in_loss: use-kl-loss
  kl_loss_weight: kl-loss-coef = 0
  kl_reward_weight: kl-coef = 0
  kl_estimator: kl-loss-type = k1
  generator_ratio: use-rollout-logprobs
  tis: use-tis
  tis_high: tis-clip = 2.0
  tis_low: tis-clip-low = 0
  own_tis: custom-tis-function-path
  group_filter: dynamic-sampling-filter-path
  distils: use-opd
  teacher_weight: opd-kl-coef = 1.0
  replay: use-rollout-routing-replay
  optimizer: optimizer = adam
  decay: lr-decay-style = linear
  decay_updates: lr-decay-iters
  least_rate: min-lr = 0
  warmup_updates: lr-warmup-iters = 0
  warmup_share: lr-warmup-fraction
  attention_dropout: attention-dropout = 0.1
  hidden_dropout: hidden-dropout = 0.1

  nodes: actor-num-nodes = 1
  ranks_per_node: actor-num-gpus-per-node = 8
  node_size: num-gpus-per-node = 8
  rollout_devices: rollout-num-gpus
  replica_size: rollout-num-gpus-per-engine = 1
  resources: resource
  ref_worker_settings: ref-actor-config
  colocate: colocate
  hybrid: hybrid
  fully_async: fully-async
  staleness: max-staleness = 0
  sync_interval: update-weights-interval = 1
  transport: update-weight-transport = nccl
  tensor: tensor-model-parallel-size = 1
  pipeline: pipeline-model-parallel-size = 1
  context: context-parallel-size = 1
  expert: expert-model-parallel-size = 1
  expert_tensor: expert-tensor-parallel-size
  first_stage: decoder-first-pipeline-num-layers
  last_stage: decoder-last-pipeline-num-layers
  token_budget_is_on: use-dynamic-batch-size
  token_budget: max-tokens-per-gpu
  micro_batch_responses: micro-batch-size = 1
  recompute: recompute-granularity
  recompute_method: recompute-method = uniform
  recompute_layers: recompute-num-layers = 1
  recompute_modules: recompute-modules
  layer_checkpoints: gradient-checkpointing
  offload_optimizer: optimizer-cpu-offload
  overlap_gather: overlap-param-gather
  permute_fusion: moe-permute-fusion
  router_fusion: moe-router-fusion
  concurrency: sglang-max-running-requests vllm-max-num-seqs sglang-server-concurrency vllm-server-concurrency = 512
  timeout_minutes: distributed-timeout-minutes
  device: sglang-device

engines:
  sglang: sglang-*
  vllm: vllm-*

# The first pattern that fits a flag which no rule has read gives its reason. `unmapped` is searched first.
unmapped:
  it names code or settings that are written for that project: >-
    custom-* *-function-path *-filter-path *-hook-path *-postprocess-path *-process-path data-source-path
    megatron-config-path sglang-config vllm-config group-rm rm-url genrm-* agent-* agentic-*
  that file is not read. List its sets under `eval.sets`: eval-config
  Reprise has no critic: critic-* num-critic-only-steps value-clip gamma lambd
  Reprise trains in bfloat16 or float32: fp16 fp8-* *-fp8-*
  Reprise does not train multi-token prediction: "*mtp-*"
  "`rollout.stop` takes strings, not token ids": rollout-stop-token-ids
  "`data.max_prompt_tokens` and `max_new_tokens` bound the lengths instead": "*-max-context-len eval-max-prompt-len"
  with `rollout.max_staleness` above 0, Reprise always uses partial rollouts: "*partial-rollout"
  Reprise finds the teacher by `algorithm.teacher.path`: opd-*
  Reprise has no such kernel or schedule: >-
    moe-enable-deepep moe-deepep-* *virtual-pipeline* pipeline-model-parallel-layout deterministic-mode
dropped:
  Reprise reads it from the model's config: >-
    swiglu num-layers hidden-size ffn-hidden-size num-attention-heads group-query-attention num-query-groups
    kv-channels vocab-size padded-vocab-size make-vocab-size-divisible-by normalization norm-epsilon
    disable-bias-linear add-qkv-bias qk-layernorm apply-layernorm-1p post-*-layernorm
    untie-embeddings-and-output-weights use-rotary-position-embeddings position-embedding-type no-position-embedding
    rotary-* use-rope-scaling mscale* max-position-embeddings seq-length spec model-name attention-output-gate
    use-gated-attention multi-latent-attention *-lora-rank qk-head-dim qk-pos-emb-head-dim v-head-dim num-experts
    moe-ffn-hidden-size moe-layer-freq moe-shared-expert-gate moe-shared-expert-intermediate-size moe-router-topk*
    moe-router-score-function moe-router-pre-softmax moe-router-num-groups moe-router-group-topk
    moe-router-enable-expert-bias
  Reprise keeps, resumes and exports checkpoints in the run's folder: >-
    load save save-hf async-save rotate-ckpt ckpt-format megatron-to-hf-mode no-load-optim no-load-rng
  Reprise logs to MLflow and the run's folder: >-
    use-wandb wandb-* disable-wandb-* use-tensorboard tensorboard-* tb-* use-clearml use-metrics-service
    timeline-dump-dir log-passrate log-multi-turn log-reward-category log-correct-samples get-mismatch-metrics
    dump-details save-debug-rollout-data
  Reprise does this anyway: >-
    rollout-shuffle balance-data sequence-parallel bf16 accumulate-allreduce-grads-in-fp32 attention-softmax-in-fp32
    use-distributed-optimizer overlap-grad-reduce moe-grouped-gemm use-fault-tolerance use-health-check
    offload offload-train offload-rollout
  Reprise chooses the kernels for each accelerator: >-
    attention-backend use-flash-attn transformer-impl no-*-fusion moe-token-dispatcher-type qkv-format
    distributed-backend
  Reprise's reward gives the score itself: reward-key eval-reward-key
  Reprise always scores the starting model, as the baseline: skip-eval-before-train
  it tunes that project's internals: >-
    over-sampling-batch-size update-weight-buffer-size update-weight-disk-dir num-data-storage-units
    num-iters-per-train-update log-probs-* overlap-cpu-optimizer-d2h-h2d use-precision-aware-optimizer
    rollout-health-check-* train-memory-margin-bytes use-slime-router slime-router-* router-* *-router-ip *-router-port
    sglang-router-* vllm-router-* vllm-weight-sync-* vllm-gpu-memory-utilization metadata-key
# As `dropped`, if the flag has this value.
usual:
  moe-router-dtype: fp32
  moe-aux-loss-coeff: "0"
  moe-router-bias-update-rate: "0"
  moe-router-load-balancing-type: none
