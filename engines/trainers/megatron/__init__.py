"""The Megatron-core trainer. Call the accelerator's `prepare_megatron` before importing its modules."""
