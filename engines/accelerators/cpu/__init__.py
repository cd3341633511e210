"""The CPU as an accelerator, with the adaptors that make Megatron-core, SGLang and vLLM run on it."""
