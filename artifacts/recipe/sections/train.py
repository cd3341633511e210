"""The recipe's `train` section: length, checkpoints, memory, LoRA, optimizer and parallel layout.

Its fields are part of a checkpoint's lineage, so a new name or default stops stored checkpoints from resuming.
"""

import math
from typing import Literal

from pydantic import Field

from reprise.artifacts.recipe.sections.base import Count, RawSettings, Section, Share

NO_STEP_LIMIT = 10**9
"""The steps of a run that only its time budget ends."""


class Parallel(Section):
    """The trainer's parallel layout, which takes `data` x `tensor` x `pipeline` x `context` devices."""

    data: Count | None = None
    """The data-parallel (DP) size: copies of the model, each of which trains on a part of the batch. Null means the
    smallest size that `expert` allows, which is 1 without expert parallelism."""
    tensor: Count = 1
    """The tensor-parallel (TP) size: ranks that share each layer. Sequence parallelism comes with it."""
    pipeline: Count = 1
    """The pipeline-parallel (PP) size: stages that the layers are divided into."""
    context: Count = 1
    """The context-parallel (CP) size: ranks that share the tokens of each sequence."""
    expert: Count = 1
    """The expert-parallel (EP) size of a mixture-of-experts model. The experts are divided among existing ranks, so it
    must divide `data` x `tensor` x `context`."""

    @property
    def copies(self) -> int:
        """Experts are divided among ranks that exist anyway, so they can call for more than one copy."""
        return self.data or self.expert // math.gcd(self.expert, self.tensor * self.context)

    @property
    def ranks(self) -> int:
        return self.copies * self.tensor * self.pipeline * self.context


class Optimizer(Section):
    """The AdamW optimizer and its learning rate schedule."""

    learning_rate: float = Field(default=1e-6, gt=0)
    """The peak learning rate. For `sft` the default is 2e-5, or 2e-4 with LoRA."""
    warmup_steps: int = Field(default=0, ge=0)
    """The number of steps over which the learning rate rises linearly to its peak."""
    decay: Literal["constant", "linear", "cosine"] = "constant"
    """The learning rate schedule after the warm-up. For `sft` the default is `linear`."""
    decay_until: Count | None = None
    """The step at which the learning rate reaches `min_learning_rate`. Null means the last step that was planned when
    training first started. A retry that adds steps keeps that schedule, and is refused if their rate would be 0."""
    min_learning_rate: float = Field(default=0.0, ge=0)
    """The learning rate at the end of the decay."""
    beta1: Share = 0.9
    """AdamW's decay rate for the running mean of the gradient."""
    beta2: Share = 0.999
    """AdamW's decay rate for the running mean of the squared gradient."""
    epsilon: float = Field(default=1e-8, gt=0)
    """The constant that AdamW adds to its denominator."""
    weight_decay: float = Field(default=0.0, ge=0)
    """AdamW's decoupled weight decay, which applies to weight matrices only."""
    max_grad_norm: float = Field(default=1.0, gt=0)
    """Gradient clipping: the gradient is scaled down to at most this global norm."""


class Lora(Section):
    """LoRA: training low-rank adapters while the rest of the model stays frozen."""

    rank: int = Field(default=0, ge=0)
    """The rank of the LoRA adapters, which need `train.backend: fsdp`. With 0, the whole model is trained."""
    alpha: float | None = Field(default=None, gt=0)
    """LoRA's alpha: an adapter's output is scaled by `alpha` / `rank`. Null means the rank, so the scale is 1."""
    targets: tuple[str, ...] = ()
    """The names of the linear layers that get an adapter, such as `q_proj`. An empty list means all linear layers of
    the language model, except for the output layer, routers and stacked experts."""

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank


class Train(Section):
    """The trainer: how long it trains, how it saves checkpoints, and how it uses its devices."""

    backend: Literal["megatron", "fsdp"] = "megatron"
    """The training engine: Megatron-core or PyTorch FSDP."""
    steps: Count | None = None
    """The number of batches to train on. If this, `epochs` and `max_minutes` are all null, RL trains for 100 steps and
    `sft` for 3 epochs."""
    epochs: float | None = Field(default=None, gt=0)
    """The number of passes over the training rows, rounded up to whole steps. Null sets no such limit."""
    max_minutes: float | None = Field(default=None, gt=0)
    """A time budget for training, in minutes. Training ends at whichever of `steps`, `epochs` and this comes first.
    Null sets no time limit."""
    batch_size: Count = 16
    """The number of rows in a step of `sft`. In RL, the batch is `rollout.prompts` x `rollout.samples` responses."""
    updates_per_step: Count = 1
    """The number of mini-batches that each step's batch is cut into, with one optimizer update for each."""
    max_skipped_updates: Count = 3
    """An update whose loss or gradient is not finite is skipped. Training fails after this many skipped updates in a
    row."""
    save_every: Count = 50
    """The number of steps between checkpoints. For `sft` the default is 500. The last step is always saved."""
    keep_checkpoints: Count = 2
    """The number of newest checkpoints to keep. Older ones are deleted, except for the best on the validation sets and
    up to two that the run can go back to after a collapse."""
    micro_batch_tokens: Count = 2048
    """The token budget of a micro-batch on each context-parallel rank. Sequences are packed up to it, and a longer one
    goes alone. Lower it to save activation memory."""
    share_prompts: bool = True
    """Prefix sharing: responses to the same prompt in a micro-batch share one forward and backward pass over that
    prompt. This saves time and does not change the update."""
    replay_experts: bool = False
    """Routing replay (R3) for mixture-of-experts models: the trainer sends each token to the experts that the generator
    chose for it."""
    recompute: Literal["none", "selective", "full"] = "none"
    """Activation recomputation (gradient checkpointing), which trades time for memory. `selective` recomputes attention
    in the backward pass, and `full` recomputes whole layers."""
    offload_optimizer: bool = False
    """Offloads AdamW's moments to host memory, which frees 8 bytes of device memory for each parameter."""
    offload_weights: bool = False
    """FSDP only: offloads weights, gradients and optimizer state to host memory, and runs the optimizer update
    there."""
    prefetch_layers: int = Field(default=1, ge=0)
    """FSDP only: how many layers ahead weights are all-gathered. With 0, FSDP prefetches in the backward pass only."""
    overlap_reduce: bool = True
    """Megatron only: overlaps the reduction of gradients across ranks with the backward pass."""
    overlap_gather: bool = False
    """Megatron only: overlaps the all-gather of updated weights with the next forward pass. It helps only if
    `updates_per_step` is above 1."""
    raw: RawSettings = Field(default={})
    """Megatron only: settings that are passed on under their own names, such as `recompute_num_layers`. A setting that
    would have no effect is refused."""
    freeze_vision: bool = True
    """Keeps the vision tower of a vision-language model frozen. Training it needs FSDP without LoRA."""
    lora: Lora = Lora()
    optimizer: Optimizer = Optimizer()
    parallel: Parallel = Parallel()

    @property
    def last_step(self) -> int:
        """Valid once `Recipe.with_steps` has worked out the number of steps."""
        return self.steps or NO_STEP_LIMIT
