"""Moves weights between a model that FSDP has sharded and whole Hugging Face tensors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from reprise.engines.models.weight_map import Weight
from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.fsdp.model import Policy
from reprise.engines.trainers.fsdp.world import World
from reprise.engines.trainers.worker.engine import Assembly, Weights


@dataclass(frozen=True)
class RowShard:
    """This rank's rows of one parameter. Each axis of the mesh cuts what the one before has left."""

    parameter: torch.nn.Parameter
    mesh: DeviceMesh
    shape: torch.Size
    """The shape of the whole parameter, with all experts."""

    @property
    def values(self) -> torch.Tensor:
        return self.parameter.detach().to_local()

    @property
    def place(self) -> slice:
        return self._place_at(self.mesh.get_coordinate())

    def places(self) -> dict[int, slice]:
        """Those of all ranks."""
        coordinates = product(*map(range, self.mesh.shape))
        return dict(zip(self.mesh.mesh.flatten().tolist(), map(self._place_at, coordinates), strict=True))

    def _place_at(self, coordinate: Sequence[int]) -> slice:
        rows = range(self.shape[0])
        for ranks, rank in zip(self.mesh.shape, coordinate, strict=True):
            size = -(-len(rows) // ranks)
            rows = rows[rank * size :][:size]
        return slice(rows.start, rows.start + len(rows))

    def spread(self, values: torch.Tensor) -> DTensor:
        """Says where values that are shaped like this rank's belong in the whole."""
        stride = torch.empty(self.shape, device="meta").stride()
        # Given the values themselves, this would copy offloaded ones to the device.
        like = DTensor.from_local(
            values.to("meta"), self.mesh, [Shard(0)] * self.mesh.ndim, shape=self.shape, stride=stride
        )
        return DTensor(values, like._spec, requires_grad=False)


class FsdpWeights(Weights):
    def __init__(self, policy: Policy, settings: TrainerSettings, world: World) -> None:
        """Loads the model of the settings."""
        self._state_dict, self._adapters = policy.state_dict_adapter, policy.adapters
        self._device, self._dtype = world.device, getattr(torch, settings.precision)
        self._buffers = dict(policy.model.named_buffers())
        self.weights = policy.state_dict_adapter.weights
        divided = {parameter for stack in policy.stacks for parameter in stack.parameters()}
        self.rows: dict[str, RowShard] = {}
        for name, parameter in policy.model.named_parameters():
            mesh, parts = (world.experts, world.experts.size(0)) if parameter in divided else (world.all_ranks, 1)
            self.rows[name] = RowShard(parameter, mesh, torch.Size([parts * len(parameter), *parameter.shape[1:]]))
        self.load(settings.model)
        for name in self._adapters.names:
            self._keep(name, self._adapters.initial(name, self.rows[name].shape, settings.seed))

    def take(self, weights: Iterable[Weight], read: Callable[[str], torch.Tensor]) -> None:
        for weight in weights:
            self._keep(weight.name, self._state_dict.join(weight, read))

    def _assembly(self, weight: Weight) -> Assembly:
        missing: list[tuple[torch.Tensor, int]] = []
        whole, *factors = [self._whole(name, dtype, missing) for name, dtype in self._needed_for(weight).items()]
        merged = self._adapters.merged
        return Assembly(missing, lambda: self._state_dict.split(weight, merged(whole, *factors) if factors else whole))

    def _shards_for(self, rank: int, weight: Weight) -> list[torch.Tensor]:
        own = [(self.rows[name].values, dtype) for name, dtype in self._needed_for(weight).items() if name in self.rows]
        return [values.to(self._device, dtype) for values, dtype in own if len(values)]

    def _needed_for(self, weight: Weight) -> dict[str, torch.dtype]:
        """A LoRA adapter is merged into its weight."""
        return {weight.name: self._dtype} | dict.fromkeys(self._adapters.factors.get(weight.name, ()), torch.float32)

    def _keep(self, name: str, whole: torch.Tensor) -> None:
        if rows := self.rows.get(name):
            rows.values.copy_(whole[rows.place])
        else:
            self._buffers[name].copy_(whole)

    def _whole(self, name: str, dtype: torch.dtype, missing: list[tuple[torch.Tensor, int]]) -> torch.Tensor:
        """Has only this rank's rows so far, and adds the others to `missing`."""
        if name not in self.rows:
            return self._buffers[name].to(self._device, dtype)
        rows = self.rows[name]
        if len(rows.values) == rows.shape[0]:
            return rows.values.to(self._device, dtype)
        whole = torch.empty(rows.shape, dtype=dtype, device=self._device)
        whole[rows.place] = rows.values
        places = rows.places().items()
        missing += [(whole[at], rank) for rank, at in places if rank != dist.get_rank() and at.stop > at.start]
        return whole
