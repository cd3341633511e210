"""vLLM as the generator."""
