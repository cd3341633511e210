"""NVIDIA GPUs: their devices, NCCL's variables, and how the engines start on them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from reprise.engines.accelerators.base import Accelerator, AttentionKernel
from reprise.engines.accelerators.cuda import detection
from reprise.engines.accelerators.devices import SPECS, Device, DeviceModel, with_vllm
from reprise.engines.accelerators.megatron_settings import RawSetting

if TYPE_CHECKING:
    from reprise.artifacts.recipe.schema import Precision


# JOINED: How SGLang starts on an NVIDIA GPU. It picks its kernels and its share of the memory by the GPU's model.
def flags(releases_memory: bool) -> list[str]:
    return ["--device=cuda", *(["--enable-memory-saver"] if releases_memory else [])]


def environment() -> dict[str, str]:
    # Sites turn this on for training, and the memory saver does not work with it.
    return {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}


def _model(memory_gib: float) -> DeviceModel:
    return DeviceModel(SPECS / "cuda.yaml", memory_gib, with_vllm(SPECS / "cuda-vllm.yaml"))


class Cuda(Accelerator):
    name = "cuda"
    models = {
        "a100-80g": _model(80),
        "a100-40g": _model(40),
        "h100": _model(80),
        "h200": _model(140),
        "l40s": _model(45),
    }
    torch_device = "cuda"
    ray_resource = "GPU"
    collective_backend = "nccl"
    shared_device_backend = "gloo"
    visible_devices_variable = "CUDA_VISIBLE_DEVICES"
    interface_variables = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    kubernetes_resource = "nvidia.com/gpu"
    has_transformer_engine = True
    megatron_settings = {
        "moe_grouped_gemm": RawSetting(bool, "experts", default=True),
        "moe_permute_fusion": RawSetting(bool, "experts"),
        "moe_router_fusion": RawSetting(bool, "experts"),
        "pad_buckets_for_high_nccl_busbw": RawSetting(bool, target="buffers"),
    }

    def detect(self) -> list[Device]:
        return detection.detect()

    def fastest_precision(self) -> Precision:
        return "bfloat16"

    def environment(self, busy_processes: int) -> dict[str, str]:
        return {
            # SGLang sets this for itself, and both ends of a weight sync must agree.
            "NCCL_CUMEM_ENABLE": "0",
            # Sequence parallelism overlaps a collective with a product only if kernels start in order.
            "CUDA_DEVICE_MAX_CONNECTIONS": "1",
        }

    def take_device(self, device: str) -> None:
        import torch

        torch.cuda.set_device(self.ordinal_of(device))

    def synchronize(self) -> None:
        import torch

        torch.cuda.synchronize()

    def release_memory(self) -> None:
        import torch

        torch.cuda.empty_cache()

    def sglang_flags(self, releases_memory: bool) -> list[str]:
        return flags(releases_memory)

    def sglang_environment(self, ranks: int) -> dict[str, str]:
        return environment()

    def vllm_environment(self, ranks: int) -> dict[str, str]:
        return environment()  # its sleep mode has the memory saver's limit

    def prepare_megatron(self, settings: Mapping[str, Any]) -> None:
        # Megatron would fall back to its own layers with a warning, and fail much later.
        import transformer_engine.pytorch  # noqa: F401

    def attention_kernel(self, scale: float) -> AttentionKernel:
        from reprise.engines.accelerators.cuda.attention import PackedAttention

        return PackedAttention(scale)
