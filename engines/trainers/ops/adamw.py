"""torch's fused AdamW, with moments that exist from the start and can live in the host's memory."""

from __future__ import annotations

from itertools import cycle
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.adamw import adamw

from reprise.engines.trainers.ops.host_memory import host_tensor_like

if TYPE_CHECKING:
    from reprise.artifacts.recipe.sections.train import Optimizer


MOMENTS = ("exp_avg", "exp_avg_sq")


class AdamW(torch.optim.AdamW):
    def __init__(self, groups: list[dict[str, Any]], settings: Optimizer, offload: bool) -> None:
        # The parameters come in afterwards: a shard may be a view of one, which the constructor refuses.
        empty = [{**group, "params": []} for group in groups]
        super().__init__(empty, settings.learning_rate, (settings.beta1, settings.beta2), settings.epsilon, fused=True)
        self._offload = offload
        self._streams: list[Any] = []
        empty_like = host_tensor_like if offload else torch.empty_like
        for group, given in zip(self.param_groups, groups, strict=True):
            group["params"] = given["params"]
            for parameter in group["params"]:
                moments = {name: empty_like(parameter).zero_() for name in MOMENTS}
                self.state[parameter] = {"step": parameter.new_zeros(()), **moments}

    @torch.no_grad()
    def step(self) -> None:
        if not self._offload:
            super().step()
        elif parameters := [(parameter, group) for group in self.param_groups for parameter in group["params"]]:
            device = torch.get_device_module(parameters[0][0].device)
            # On two streams, one parameter's moments arrive while another's leave.
            self._streams = self._streams or [device.Stream(), device.Stream()]
            device.synchronize()
            for (parameter, group), stream in zip(parameters, cycle(self._streams)):
                with device.stream(stream):
                    self._step_from_host(parameter, group)
            device.synchronize()

    def _step_from_host(self, parameter: torch.Tensor, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        mean, square = (state[name].to(parameter.device, non_blocking=True, copy=True) for name in MOMENTS)
        beta1, beta2 = group["betas"]
        options = {name: group[name] for name in ("lr", "weight_decay", "eps", "fused", "amsgrad", "maximize")}
        adamw([parameter], [parameter.grad], [mean], [square], [], [state["step"]], beta1=beta1, beta2=beta2, **options)
        for name, moment in zip(MOMENTS, (mean, square), strict=True):
            state[name].copy_(moment, non_blocking=True)
