"""Between Hugging Face folders and Megatron checkpoints, in one process with no accelerator."""
