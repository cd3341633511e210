"""Trainers: they turn batches of rollouts, or of SFT examples, into new weights.

`base.py` is what the training loop calls, and `backends.py` lists the back ends: `megatron/` and `fsdp/`.
Both build on `worker/` (a rank's training step), `ops/` (tensor operations) and `memory/` (estimates for planning).
"""
