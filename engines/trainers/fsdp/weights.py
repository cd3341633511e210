"""Moves weights between a model that FSDP has sharded and whole Hugging Face tensors."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from reprise.engines.models.weight_map import Weight
from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.fsdp.model import Policy
from reprise.engines.trainers.fsdp.world import World
from reprise.engines.trainers.ops.collectives import from_all_ranks
from reprise.engines.trainers.worker.engine import Weights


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
        rows = range(self.shape[0])
        for ranks, rank in zip(self.mesh.shape, self.mesh.get_coordinate(), strict=True):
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
        self._places = from_all_ranks({name: rows.place for name, rows in self.rows.items()})
        self.load(settings.model)
        for name in self._adapters.names:
            self._keep(name, self._adapters.initial(name, self.rows[name].shape, settings.seed))

    def take(self, weights: Iterable[Weight], read: Callable[[str], torch.Tensor]) -> None:
        for weight in weights:
            self._keep(weight.name, self._state_dict.join(weight, read))

    def gather(self, weight: Weight) -> dict[str, torch.Tensor]:
        """A LoRA adapter is merged into its weight."""
        whole = self._whole(weight.name, self._dtype)
        factors = [self._whole(name, torch.float32) for name in self._adapters.factors.get(weight.name, ())]
        if dist.get_rank():
            return {}
        return self._state_dict.split(weight, self._adapters.merged(whole, *factors) if factors else whole)

    def _keep(self, name: str, whole: torch.Tensor) -> None:
        if rows := self.rows.get(name):
            rows.values.copy_(whole[rows.place])
        else:
            self._buffers[name].copy_(whole)

    def _whole(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        """Only rank 0 gets the whole tensor."""
        if name not in self.rows:
            return self._buffers[name].to(dtype)
        rows = self.rows[name]
        own = rows.values.to(self._device, dtype)
        if dist.get_rank() and len(own):
            dist.send(own, dst=0)
        if dist.get_rank() or len(own) == rows.shape[0]:
            return own
        whole = own.new_empty(rows.shape)
        whole[rows.place] = own
        for rank, places in enumerate(self._places):
            if rank and len(part := whole[places[name]]):
                dist.recv(part, src=rank)
        return whole
