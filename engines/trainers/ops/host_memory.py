"""Offloading: moves tensors between a device and the host's pinned memory."""

from collections.abc import Iterable, Iterator

import torch

# torch rounds pinned memory up to a power of two, so a large buffer is held in pieces of one.
_PIECE_BYTES = 1 << 28


def host_tensor_like(tensor: torch.Tensor) -> torch.Tensor:
    """Pinned, so that a copy runs at the bus's full speed, and the host need not wait for it."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=not tensor.is_cpu)


class Offloader:
    """Frees the device memory under tensors, and later fills it again. The tensors and their views stay valid."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._freed: list[tuple[torch.Tensor, list[torch.Tensor]]] = []

    def offload(self, tensors: Iterable[torch.Tensor], but: Iterable[torch.Tensor] = ()) -> None:
        """Moves their values to the host's memory. Whatever shares memory with a tensor of `but` stays."""
        staying = {tensor.untyped_storage().data_ptr() for tensor in but}
        for whole in self._whole_storages(tensors):
            if whole.untyped_storage().data_ptr() not in staying:
                # The allocator gives freed memory only to later work of this stream, which follows the copies.
                self._free(whole, [host_tensor_like(each).copy_(each, non_blocking=True) for each in _pieces(whole)])
        torch.get_device_module(self._device).synchronize()

    def drop(self, tensors: Iterable[torch.Tensor]) -> None:
        """Frees them without keeping their values."""
        for whole in self._whole_storages(tensors):
            self._free(whole, [])

    def restore(self) -> None:
        while self._freed:
            whole, values = self._freed.pop()
            whole.untyped_storage().resize_(whole.nbytes)
            for piece, own in zip(_pieces(whole), values, strict=False):
                piece.copy_(own, non_blocking=True)
        torch.get_device_module(self._device).synchronize()

    def _whole_storages(self, tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
        """As flat tensors, since torch_npu cannot be relied on to copy a bare storage."""
        for tensor in tensors:
            if tensor.device.type == self._device.type and (size := tensor.untyped_storage().nbytes()):
                yield tensor.detach().as_strided([size // tensor.itemsize], [1], 0)

    def _free(self, whole: torch.Tensor, values: list[torch.Tensor]) -> None:
        self._freed.append((whole, values))
        whole.untyped_storage().resize_(0)


def _pieces(whole: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return whole.split(_PIECE_BYTES // whole.itemsize)
