"""Huawei Ascend NPUs: their devices, HCCL's variables, and how the engines start on them."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reprise.artifacts.errors import InputError
from reprise.engines.accelerators.base import Accelerator, AttentionKernel
from reprise.engines.accelerators.devices import SPECS, Device, DeviceModel
from reprise.engines.accelerators.megatron_settings import RawSetting
from reprise.engines.accelerators.npu import detection

if TYPE_CHECKING:
    from reprise.artifacts.recipe.schema import Precision, Recipe

# HCCL's ports lie above the kernel's ephemeral ports, from which Reprise's own come.
_FIRST_HOST_PORT, _FIRST_DEVICE_PORT = 61000, 63100
_PORTS_OF_A_PROCESS = 64
_CHIPS_OF_A_HOST = 16
_CONNECT_SECONDS = (120, 7200)
# HCCL is to give up a little before torch's watchdog, since its own error names the peer.
_SECONDS_BEFORE_TORCH = 30
# The unfused norm would sum its squares in bfloat16.
_MINDSPEED_SETTINGS = {"transformer_impl": "transformer_engine", "use_flash_attn": True, "use_fused_rmsnorm": True}


class Npu(Accelerator):
    name = "npu"
    models = {
        "910c": DeviceModel(
            SPECS / "ascend-a3.yaml",
            64,
            {
                ("fsdp", "sglang"): SPECS / "ascend-a3-fsdp.yaml",
                ("megatron", "vllm"): SPECS / "ascend-a3-vllm.yaml",
                ("fsdp", "vllm"): SPECS / "ascend-a3-fsdp-vllm.yaml",
            },
            per_host=16,
        ),
        # Its SGLang pins a transformers that is too old for FSDP.
        "910b": DeviceModel(
            SPECS / "ascend-a2.yaml",
            64,
            {("megatron", "vllm"): SPECS / "ascend-a2-vllm.yaml", ("fsdp", "vllm"): SPECS / "ascend-a2-fsdp-vllm.yaml"},
        ),
    }
    torch_device = "npu"
    ray_resource = "NPU"
    collective_backend = "hccl"
    has_ipc = True  # since driver 25.3.RC1
    visible_devices_variable = detection.VARIABLE
    interface_variables = ("GLOO_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME")
    kubernetes_resource = "huawei.com/Ascend910"
    driver_mounts = {
        "/usr/local/Ascend/driver": "Directory",
        "/usr/local/dcmi": "Directory",
        "/usr/local/bin/npu-smi": "File",
        "/etc/ascend_install.info": "File",
        "/etc/hccn.conf": "File",
    }
    toolkit = "/usr/local/Ascend"
    has_transformer_engine = True  # MindSpeed's modules of that name
    megatron_settings = {
        "bias_activation_fusion": RawSetting(bool, default=True),  # the fused SwiGLU
        "moe_grouped_gemm": RawSetting(bool, "experts", default=True),
        "moe_permute_fusion": RawSetting(bool, "experts"),
    }

    def detect(self) -> list[Device]:
        return detection.detect()

    def fastest_precision(self) -> Precision:
        return "bfloat16"

    def pool_environment(self, timeout_seconds: int) -> dict[str, str]:
        # `import torch` would load torch_npu, which fails on a node without the driver, such as Ray's head.
        return {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", **_timeouts(timeout_seconds)}

    def environment(self, busy_processes: int) -> dict[str, str]:
        return {
            # A rank sees its neighbours, as in the vendor's recipes, and picks its own chip.
            "RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES": "1",
            "CUDA_DEVICE_MAX_CONNECTIONS": "1",
        }

    def prepare_driver(self) -> None:
        # transformers imports it wherever it is installed. None makes it look absent.
        sys.modules["torch_npu"] = None  # type: ignore[assignment]

    def take_device(self, device: str) -> None:
        from reprise.engines.system.processes import unless_fixed  # late, so that this module loads without psutil

        os.environ.update(unless_fixed(port_ranges(device, generates=False)))
        import torch_npu

        # Megatron's buffers are views, and HCCL refuses a view of a tensor in a private format.
        torch_npu.npu.config.allow_internal_format = False
        torch_npu.npu.set_device(self.ordinal_of(device))

    def release_memory(self) -> None:
        import torch

        if attention := sys.modules.get(f"{__package__}.attention"):  # only a trainer has loaded it
            attention.causal_mask.cache_clear()
        torch.npu.empty_cache()

    def check_collectives(self) -> Sequence[str]:
        from reprise.engines.accelerators.npu.storage_formats import check_storage_formats

        return check_storage_formats()

    def sglang_flags(self, releases_memory: bool) -> list[str]:
        return [
            *super().sglang_flags(releases_memory),
            "--attention-backend=ascend",
            "--page-size=128",
            # HCCL's buffers, the graphs and a bucket of an update come on top of this share.
            "--mem-fraction-static=0.75",
        ]

    def sglang_environment(self, ranks: int) -> dict[str, str]:
        # An update copies into slices of the experts' weights, which the tiled NZ format does not have.
        return self._generator_environment() | {"SGLANG_NPU_DISABLE_ACL_FORMAT_WEIGHT": "1"}

    def vllm_environment(self, ranks: int) -> dict[str, str]:
        # vllm-ascend refuses to update weights that are in the NZ format.
        return self._generator_environment() | {"VLLM_ASCEND_ENABLE_NZ": "0"}

    def require_for_vllm(self, recipe: Recipe, linear_attention: bool, precision: Precision) -> None:
        for key in recipe.rollout.raw:
            if key.replace("_", "-") == "enable-expert-parallel" and recipe.placement.colocate:
                raise InputError(
                    f"With `rollout.raw.{key}`, vllm-ascend loses the table of its experts when it sleeps. "
                    "Remove that, or `placement.colocate`."
                )

    def _generator_environment(self) -> dict[str, str]:
        first = os.environ.get(self.visible_devices_variable, "0").partition(",")[0]
        return {
            "TORCH_DEVICE_BACKEND_AUTOLOAD": "1",
            **port_ranges(first, generates=True),
            # Sites turn this on for training, and neither engine can release memory with it.
            "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:False",
        }

    def trainer_environment(self, shares_tensors: bool) -> dict[str, str]:
        # Micro-batches differ in length, which fragments fixed segments. But not every host can share others.
        return {"PYTORCH_NPU_ALLOC_CONF": f"expandable_segments:{not shares_tensors}"}

    def vendors_skeleton(self, folder: Path, precision: Precision) -> Any | None:
        from reprise.engines.accelerators.npu.mindspeed_mm import build_with_mindspeed_mm

        return build_with_mindspeed_mm(folder, precision)

    def prepare_megatron(self, settings: Mapping[str, Any]) -> None:
        """Loads MindSpeed, which adapts Megatron-core to Ascend. It changes torch for the whole process."""
        if "megatron.core" in sys.modules:
            raise RuntimeError("Megatron-core was imported before MindSpeed's adaptor.")
        import torch_npu  # noqa: F401

        # The import patches Megatron as the command line says, and takes any flag of Ray's for a setting.
        arguments, sys.argv = sys.argv, sys.argv[:1]
        try:
            from mindspeed.megatron_adaptor import repatch
        finally:
            sys.argv = arguments
        # Not `context_parallel_size`: that would put MindSpeed's ring attention in place of the trainer's own.
        repatch({**_MINDSPEED_SETTINGS, **settings})

    def attention_kernel(self, scale: float) -> AttentionKernel:
        from reprise.engines.accelerators.npu.attention import packed_attention

        return partial(packed_attention, scale)


def port_ranges(device: str, generates: bool) -> dict[str, str]:
    """HCCL's ports for the process whose first chip this is. A trainer and a generator that share it get their own."""
    offset = (2 * (int(device) % _CHIPS_OF_A_HOST) + generates) * _PORTS_OF_A_PROCESS
    starts = {"HCCL_HOST_SOCKET_PORT_RANGE": _FIRST_HOST_PORT, "HCCL_NPU_SOCKET_PORT_RANGE": _FIRST_DEVICE_PORT}
    return {name: f"{start + offset}-{start + offset + _PORTS_OF_A_PROCESS - 1}" for name, start in starts.items()}


def _timeouts(seconds: int) -> dict[str, str]:
    least, most = _CONNECT_SECONDS
    return {
        "HCCL_CONNECT_TIMEOUT": str(min(max(seconds, least), most)),
        "HCCL_EXEC_TIMEOUT": str(max(seconds - _SECONDS_BEFORE_TORCH, seconds // 2, 1)),
    }
