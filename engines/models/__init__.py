"""Models: their architectures as read from config.json, the families that Megatron trains, and their weights."""
