"""Settings that change how far or on what a run trains, but not what it learns, by the start of their key."""

OUTSIDE_THE_LINEAGE = (
    "train.steps",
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
    "image",
    "accelerator",
)
