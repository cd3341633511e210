"""The trainer on PyTorch's FSDP2, over the models of transformers."""
