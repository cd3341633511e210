"""Frees the device memory under tensors, and fills it again. The tensors and their views stay valid."""

from collections.abc import Iterable, Iterator

import torch


class Offloader:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._away: list[tuple[torch.UntypedStorage, int, torch.UntypedStorage | None]] = []

    def park(self, tensors: Iterable[torch.Tensor], but: Iterable[torch.Tensor] = ()) -> None:
        """Their values wait in the host's memory. Whatever shares memory with a tensor of `but` stays."""
        staying = {tensor.untyped_storage().data_ptr() for tensor in but}
        for storage in self._present(tensors):
            if storage.data_ptr() not in staying:
                self._free(storage, torch.UntypedStorage(storage.nbytes(), device="cpu").copy_(storage))

    def drop(self, tensors: Iterable[torch.Tensor]) -> None:
        """Their values are lost."""
        for storage in self._present(tensors):
            self._free(storage, None)

    def restore(self) -> None:
        while self._away:
            storage, size, values = self._away.pop()
            storage.resize_(size)
            if values is not None:
                storage.copy_(values)

    def _present(self, tensors: Iterable[torch.Tensor]) -> Iterator[torch.UntypedStorage]:
        for tensor in tensors:
            if tensor.device.type == self._device.type and tensor.untyped_storage().nbytes():
                yield tensor.untyped_storage()

    def _free(self, storage: torch.UntypedStorage, values: torch.UntypedStorage | None) -> None:
        self._away.append((storage, storage.nbytes(), values))
        storage.resize_(0)
