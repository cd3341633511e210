"""The recipe keys that are not part of a checkpoint's lineage."""

# Prefixes of the keys that do not change what is learnt. A retry may change them and resume from its checkpoint.
OUTSIDE_THE_LINEAGE = (
    "train.steps",
    "train.epochs",
    "train.max_minutes",
    "train.save_every",
    "train.keep_checkpoints",
    "train.micro_batch_tokens",
    "train.parallel.",
    "train.share_prompts",
    "train.recompute",
    "train.offload_",
    "train.prefetch_layers",
    "train.overlap_",
    "train.max_skipped_updates",
    "train.raw",
    "rollout.backend",
    "rollout.raw",
    "rollout.cache_tokens",
    "rollout.replicas",
    "rollout.tensor",
    "rollout.concurrency",
    "rollout.sync",
    "reward.code",  # an upgrade of Reprise goes on from the checkpoints
    "placement.",
    "checkup",
    "validation.",
    "may_keep_the_start",
    "image",
    "accelerator",
)
