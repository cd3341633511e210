"""Tensor operations that both back ends use."""
