"""A torch_npu that has only the names below. `make vendor-check` finds each of them in every pinned release."""

from types import ModuleType
from types import SimpleNamespace as Names
from unittest.mock import Mock

MODULES = ("torch_npu", "torch_npu.contrib", "torch_npu.npu", "torch_npu.utils", "torch_npu.utils.collect_env")
NAMES = (
    "torch_npu._C",
    "torch_npu.contrib.transfer_to_npu",
    "torch_npu.npu.Stream",
    "torch_npu.npu._lazy_call",
    "torch_npu.npu.config",
    "torch_npu.npu.device",
    "torch_npu.npu.empty_cache",
    "torch_npu.npu.is_available",
    "torch_npu.npu.mstx",
    "torch_npu.npu.set_device",
    "torch_npu.npu_fusion_attention",
    "torch_npu.npu_grouped_matmul",
    "torch_npu.npu_moe_token_permute",
    "torch_npu.npu_moe_token_unpermute",
    "torch_npu.npu_rms_norm",
    "torch_npu.npu_rotary_mul",
    "torch_npu.npu_swiglu",
    "torch_npu.unsupported_dtype",
    "torch_npu.utils.collect_env.get_cann_version",
)


def modules_of_torch_npu(*kernels):
    """For `sys.modules`. Each kernel takes the place of the name that it has, and other calls are only recorded."""
    modules = {name: ModuleType(name) for name in MODULES}
    members = {name: Mock(spec_set=[]) for name in NAMES}
    members["torch_npu.npu.mstx"] = Mock(spec_set=["range_start", "range_end"])
    members["torch_npu.npu.config"] = Mock(spec_set=["allow_internal_format"])
    members["torch_npu._C"] = Names(_distributed_c10d=Names(ProcessGroupHCCL=Names(Options=object)))
    members["torch_npu.unsupported_dtype"] = []
    for kernel in kernels:
        name = f"torch_npu.{kernel.__name__}"
        assert name in members, f"add {name} to NAMES"
        members[name] = kernel
    for name, member in (modules | members).items():
        if "." in name:
            parent, _, own = name.rpartition(".")
            setattr(modules[parent], own, member)
    return modules
