"""NVIDIA GPUs: how the engines start on them, their attention kernel, and their detection with `nvidia-smi`."""

from __future__ import annotations

import csv
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from reprise.artifacts.errors import InputError
from reprise.engines.accelerators.base import Accelerator, AttentionKernel, Sequences
from reprise.engines.accelerators.devices import SPECS, Device, DeviceModel, with_vllm
from reprise.engines.accelerators.megatron_settings import RawSetting
from reprise.engines.accelerators.vendor_tools import ToolOutput, find_tool, run_tool, visible_devices

if TYPE_CHECKING:
    import torch

    from reprise.artifacts.recipe.schema import Precision

_VARIABLE = "CUDA_VISIBLE_DEVICES"
# Sites turn this on for training, but neither SGLang's memory saver nor vLLM's sleep mode works with it.
_RELEASABLE_MEMORY = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}
# Each `pool.device`, with its GiB of memory and a pattern for its name in nvidia-smi.
_MODELS = {
    "a100-80g": (80, r"A100\b.*80 ?GB"),
    "a100-40g": (40, r"A100\b.*40 ?GB"),
    "h100": (80, "H100"),
    "h200": (140, "H200"),
    "l40s": (45, "L40S"),
}

_ID_ADVICE = "Give indices, or UUIDs as `nvidia-smi -L` lists them."
_IDENTITY = ("index", "uuid", "name", "memory.total", "memory.used", "memory.free", "mig.mode.current")
# Fields of nvidia-smi, each with the values that mean a fault.
_FAULTS = {
    "ecc.errors.uncorrected.volatile.total": r"[1-9]\d*",
    "retired_pages.pending": r"Yes|1",
    "remapped_rows.pending": r"Yes|1",
    "remapped_rows.failure": r"Yes|1",
    "gpu_recovery_action": r".*(Reset|Reboot|Drain).*",
    "compute_mode": r"Prohibited",
}
_UNREACHABLE = re.compile(r"requires reset|is lost|Unknown Error|ERR!", re.IGNORECASE)
_REFUSED_FIELD = re.compile(r'Field "([^"]+)" is not a valid field')
_INSTANCE = re.compile(r"MIG +(?P<profile>\S*?(?P<size>\d+)gb\S*) +Device +\d+: \(UUID: (?P<uuid>[^)]+)\)")


class Cuda(Accelerator):
    name = "cuda"
    models = {
        name: DeviceModel(SPECS / "cuda.yaml", memory_gib, with_vllm(SPECS / "cuda-vllm.yaml"))
        for name, (memory_gib, _) in _MODELS.items()
    }
    torch_device = "cuda"
    ray_resource = "GPU"
    collective_backend = "nccl"
    has_ipc = True
    visible_devices_variable = _VARIABLE
    interface_variables = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    kubernetes_resource = "nvidia.com/gpu"
    has_transformer_engine = True
    attention_precisions = ("bfloat16",)
    megatron_settings = {
        "apply_rope_fusion": RawSetting(bool, default=True),
        "bias_activation_fusion": RawSetting(bool, default=True),  # the fused SwiGLU
        "gradient_accumulation_fusion": RawSetting(bool, default=True),
        "moe_grouped_gemm": RawSetting(bool, "experts", default=True),
        "moe_permute_fusion": RawSetting(bool, "experts", default=True),
        "moe_router_fusion": RawSetting(bool, "experts"),
        "pad_buckets_for_high_nccl_busbw": RawSetting(bool, target="buffers"),
    }

    def detect(self) -> list[Device]:
        return _detect()

    def fastest_precision(self) -> Precision:
        return "bfloat16"

    def environment(self, busy_processes: int) -> dict[str, str]:
        return {
            # SGLang sets these for itself, and both ends of a weight sync must agree.
            "NCCL_CUMEM_ENABLE": "0",
            "NCCL_NVLS_ENABLE": "0",
            # Sequence parallelism overlaps a collective with a product only if kernels start in order.
            "CUDA_DEVICE_MAX_CONNECTIONS": "1",
        }

    def take_device(self, device: str) -> None:
        import torch

        torch.cuda.set_device(self.ordinal_of(device))

    def sglang_environment(self, ranks: int) -> dict[str, str]:
        return dict(_RELEASABLE_MEMORY)

    def vllm_environment(self, ranks: int) -> dict[str, str]:
        return dict(_RELEASABLE_MEMORY)

    def trainer_environment(self, shares_tensors: bool) -> dict[str, str]:
        # Micro-batches differ in length, which fragments fixed segments. But not every host can share others.
        return {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{not shares_tensors}"}

    def prepare_megatron(self, settings: Mapping[str, Any]) -> None:
        # Megatron would fall back to its own layers with a warning, and fail much later.
        import transformer_engine.pytorch  # noqa: F401
        from megatron.core.tensor_parallel import layers

        # Transformer Engine fuses gradient accumulation by itself. Only the output layer asks for Apex to do that,
        # and the trainer never calls that layer.
        layers._grad_accum_fusion_available = True

    def attention_kernel(self, scale: float) -> AttentionKernel:
        return partial(_flash_attention, scale)


def _flash_attention(
    scale: float, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, queries: Sequences, keys: Sequences
) -> torch.Tensor:
    """FlashAttention 2, as torch ships it. Transformer Engine would need flash-attn compiled, or else use cuDNN's.

    This is the operator behind `varlen_attn`, which has no one way to take grouped heads in all releases.
    """
    import torch

    bounds = queries.bounds, keys.bounds, queries.longest, keys.longest
    options = {"dropout_p": 0.0, "is_causal": True, "return_debug_mask": False, "scale": scale}
    return torch.ops.aten._flash_attention_forward(query, key, value, *bounds, **options)[0]


def _detect() -> list[Device]:
    tool = find_tool("nvidia-smi", "NVIDIA GPU")
    gpus = _query(tool)
    divided = [fields.get("mig.mode.current") == "Enabled" for fields in gpus]
    listing = run_tool(tool, "-L").text if any(divided) else ""
    devices: list[Device] = []
    by_index, by_uuid = {}, {}
    for position, fields in enumerate(gpus):
        gpu = _gpu(fields, position)
        parts = _instances(gpu, listing) if divided[position] else [gpu]
        devices += parts
        # To CUDA, a divided GPU's own id means its first instance.
        by_index[gpu.id] = by_uuid[fields.get("uuid", "")] = parts[0]
        by_uuid |= {part.id: part for part in parts}

    def find(listed: str) -> Device | None:
        if not listed.startswith(("GPU-", "MIG-")):
            return by_index.get(listed)
        matches = [device for uuid, device in by_uuid.items() if uuid.startswith(listed)]
        return by_uuid.get(listed) or (matches[0] if len(matches) == 1 else None)

    return visible_devices(devices, _VARIABLE, find, _ID_ADVICE)


def _query(tool: str) -> list[dict[str, str]]:
    """Each GPU's fields. An old driver refuses a whole query for one field that it does not know."""
    wanted = [*_IDENTITY, *_FAULTS]
    while True:
        output = run_tool(tool, f"--query-gpu={','.join(wanted)}", "--format=csv")
        refused = _REFUSED_FIELD.search(output.text)
        if not refused or refused[1] not in wanted:
            return _rows(output)
        wanted.remove(refused[1])


def _rows(output: ToolOutput) -> list[dict[str, str]]:
    if "No devices were found" in output.text:
        raise InputError(
            f"This machine shows no NVIDIA GPU: {output.tool} found none. Choose another `pool.accelerator`."
        )
    # Warnings come as lines of their own. The tool quotes nothing.
    lines = [line for line in output.text.splitlines() if re.search(r"\w.*,", line) and not line.startswith("WARNING")]
    header, *rows = list(csv.reader(lines, quoting=csv.QUOTE_NONE)) or [[]]
    names = [name.partition("[")[0].strip().lower() for name in header]
    # It exits with 14 for a damaged infoROM, after a complete output.
    if output.exit_code not in (0, 14) or "name" not in names or {len(row) for row in rows} != {len(names)}:
        raise output.unusable()
    return [dict(zip(names, map(str.strip, row), strict=True)) for row in rows]


def _gpu(fields: dict[str, str], position: int) -> Device:
    total, used, free = (_gib(fields.get(f"memory.{kind}", "")) for kind in ("total", "used", "free"))
    if free is None and total is not None and used is not None:
        free = total - used
    faults = [name for name, bad in _FAULTS.items() if re.fullmatch(bad, fields.get(name, ""))]
    faults += [name for name in (*_IDENTITY, *_FAULTS) if _UNREACHABLE.search(fields.get(name, ""))][:1]
    reported = ", ".join(f"{name} as {fields[name]}" for name in dict.fromkeys(faults))
    return Device(
        id=fields.get("index", str(position)),
        name=fields["name"],
        memory_gib=total,
        free_gib=free,
        problem=f"nvidia-smi gives {reported}" if reported else None,
        model=next((model for model, (_, name) in _MODELS.items() if re.search(rf"\b{name}\b", fields["name"])), None),
    )


def _gib(amount: str) -> float | None:
    mebibytes = re.fullmatch(r"(\d+)\s*(MiB)?", amount)
    return int(mebibytes[1]) / 1024 if mebibytes else None


def _instances(gpu: Device, listing: str) -> list[Device]:
    """The MIG instances of a GPU. The listing gives an instance's memory only in its profile's name."""
    section = re.search(rf"^GPU {re.escape(gpu.id)}:.*((?:\n +MIG .*)*)", listing, re.MULTILINE)
    if section is None:
        return [replace(gpu, name=f"{gpu.name} (MIG mode)")]
    instances = [
        Device(found["uuid"], f"{gpu.name} MIG {found['profile']}", float(found["size"]), None, gpu.problem)
        for found in _INSTANCE.finditer(section[1])
    ]
    return instances or [replace(gpu, problem=gpu.problem or "it is in MIG mode, and has no instance")]
