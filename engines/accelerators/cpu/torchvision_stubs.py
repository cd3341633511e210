"""Lets the package index's torchvision, which is built for CUDA, import beside a CPU-only torch."""

import functools

import torch


@functools.cache
def declare_missing_operators() -> None:
    """SGLang and transformers import torchvision, which fails on two operators that nothing here calls."""
    if torch.version.cuda is None:
        for operator in ("nms", "qnms"):
            torch.library.define(
                f"torchvision::{operator}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
            )
