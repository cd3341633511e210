"""Model architectures: their shapes and weight maps."""
