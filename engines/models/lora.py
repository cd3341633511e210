"""LoRA: low-rank adapters (Hu et al., 2021), under the names that PEFT gives them."""

import zlib
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.functional import linear

from reprise.artifacts.errors import InputError

if TYPE_CHECKING:
    from reprise.artifacts.recipe.sections.train import Lora


class Adapters:
    def __init__(self, model: Any, settings: "Lora") -> None:
        """Gives the chosen linear layers of the language model their two factors, without values."""
        self._settings = settings
        self.enabled = True
        self.factors: dict[str, tuple[str, str]] = {}
        """The names of the two factors, by the name of the weight that they adapt."""
        if not settings.rank:
            return
        inside = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
        layers = {
            name: each for name, each in model.named_modules() if isinstance(each, torch.nn.Linear) and each in inside
        }
        kinds = sorted({name.rpartition(".")[2] for name in layers})
        if not kinds:
            raise InputError("The model has no linear layers that can take adapters. Remove `train.lora`.")
        for target in set(settings.targets) - set(kinds):
            raise InputError(f"`train.lora.targets` has `{target}`, which is no linear layer. Use: {', '.join(kinds)}.")
        for name, layer in layers.items():
            if name.rpartition(".")[2] in (settings.targets or kinds):
                layer.lora_A = torch.nn.Linear(layer.in_features, settings.rank, bias=False, device="meta")
                layer.lora_B = torch.nn.Linear(settings.rank, layer.out_features, bias=False, device="meta")
                layer.register_forward_hook(self._add)
                self.factors[f"{name}.weight"] = f"{name}.lora_A.weight", f"{name}.lora_B.weight"

    @property
    def names(self) -> list[str]:
        return [name for pair in self.factors.values() for name in pair]

    def initial(self, name: str, shape: torch.Size, seed: int) -> torch.Tensor:
        """The same under any layout. The second factor is zero, so training starts from the model itself."""
        values, bound = torch.zeros(shape), shape[1] ** -0.5
        source = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        return values if name.endswith("lora_B.weight") else values.uniform_(-bound, bound, generator=source)

    def merged(self, weight: torch.Tensor, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        return torch.addmm(weight.float(), second.float(), first.float(), alpha=self._settings.scale).to(weight.dtype)

    def _add(self, layer: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        if not self.enabled:
            return output
        return output + self._settings.scale * linear(linear(inputs[0], layer.lora_A.weight), layer.lora_B.weight)
