"""The Megatron-core trainer. Call the accelerator's `prepare_megatron` before importing the modules of a rank."""
