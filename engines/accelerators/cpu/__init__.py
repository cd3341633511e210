"""The CPU as an accelerator, with the adaptors that make Megatron-core and SGLang run on it."""
