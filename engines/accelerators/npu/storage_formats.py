"""The doctor's extra check on Ascend: all-gather of tensors in each storage format, as torch_npu tests it."""

import math
from collections.abc import Iterator

import torch
import torch.distributed as dist
import torch_npu

_NCHW, _ND, _NC1HWC0, _FRACTAL_NZ = 0, 2, 3, 29
_PRIVATE = (_NC1HWC0, _FRACTAL_NZ)
_FLOATS = (torch.float32, torch.float16)
# No side is a multiple of 16, so a private format pads its storage.
_CASES = {
    _NCHW: ((2, 3, 4, 9), (*_FLOATS, torch.int32, torch.int8)),
    _ND: ((4, 9), (*_FLOATS, torch.int32)),
    _NC1HWC0: ((2, 3, 4, 9), _FLOATS),
    _FRACTAL_NZ: ((31, 31), _FLOATS),
}
_OFFSET_ERROR = "For a tensor of internal format, it's storage_offset must be 0"
_UNWRITTEN = -128


def check_storage_formats() -> list[str]:
    """Every rank of the default group makes the same calls, whatever it finds."""
    # Without this, a cast to a private format gives a plain tensor. The setting cannot be read back.
    torch_npu.npu.config.allow_internal_format = True
    try:
        return [*_wrong_values(), *_accepted_offsets()]
    finally:
        torch_npu.npu.config.allow_internal_format = False


def _wrong_values() -> Iterator[str]:
    for storage_format, (shape, dtypes) in _CASES.items():
        for dtype in dtypes:
            case = f"storage format {storage_format} in {str(dtype).removeprefix('torch.')}"
            expected = [_values(rank, shape).to(dtype) for rank in range(dist.get_world_size())]
            own = torch_npu.npu_format_cast(expected[dist.get_rank()].npu(), storage_format)
            if storage_format in _PRIVATE and (made := int(torch_npu.get_npu_format(own))) != storage_format:
                yield f"a cast to {case} gave format {made}"
            # HCCL converts what it reads, but writes a whole output as it lies. So the outputs are plain.
            parts = [torch.full_like(part, _UNWRITTEN).npu() for part in expected]
            whole = torch.full_like(torch.cat(expected), _UNWRITTEN).npu()
            dist.all_gather(parts, own)
            dist.all_gather_into_tensor(whole, own)
            gathered = {"list": [part.cpu() for part in parts], "into a tensor": whole.cpu().split(shape[0])}
            for form, received in gathered.items():
                if wrong := [rank for rank, part in enumerate(received) if not torch.equal(part, expected[rank])]:
                    yield f"all-gather ({form}) of {case} gave wrong values from rank {wrong[0]}"


def _values(rank: int, shape: tuple[int, ...]) -> torch.Tensor:
    return ((torch.arange(math.prod(shape)) + 17 * rank) % 251 - 125).reshape(shape)


def _accepted_offsets() -> Iterator[str]:
    """HCCL sends a private format's whole storage, so it must refuse a view that starts inside one."""
    ranks, side = dist.get_world_size(), 31

    def plain(rows: int) -> torch.Tensor:
        return torch.zeros(rows, side).npu()

    def offset(rows: int) -> torch.Tensor:
        return torch_npu.npu_format_cast(plain(2 * rows), _FRACTAL_NZ)[rows:]

    calls = {
        "(list), as input": (dist.all_gather, [plain(side) for _ in range(ranks)], offset(side)),
        "(list), as output": (dist.all_gather, [offset(side) for _ in range(ranks)], plain(side)),
        "(into a tensor), as input": (dist.all_gather_into_tensor, plain(ranks * side), offset(side)),
        "(into a tensor), as output": (dist.all_gather_into_tensor, offset(ranks * side), plain(side)),
    }
    for form, (gather, output, own) in calls.items():
        case = f"a private-format tensor with a storage offset in all-gather {form}"
        try:
            gather(output, own)
        except RuntimeError as error:
            if _OFFSET_ERROR not in str(error):
                yield f"{case}, raised another error than the expected one: {str(error).strip().splitlines()[0]}"
        else:
            yield f"{case}, was accepted, and should have been refused"
