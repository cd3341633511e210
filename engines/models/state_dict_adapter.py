"""Builds a transformers model without its weights, and maps its state dict to the tensors in its files."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion

from reprise.artifacts.errors import InputError
from reprise.engines.models.hugging_face import model_class
from reprise.engines.models.weight_map import Shape, Weight


def build_skeleton(folder: Path) -> Any:
    """Its parameters are on the meta device. Its buffers, of which most are in no file, are real."""

    def without_values(_: torch.nn.Module, __: str, parameter: torch.nn.Parameter) -> torch.nn.Parameter:
        return parameter if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.nn.modules.module.register_module_parameter_registration_hook(without_values):
            return model_class(config).from_config(config, dtype=torch.float32).eval()
    except ValueError as error:
        problem = str(error).partition("\n")[0]
        raise InputError(f"transformers {transformers.__version__} cannot build {folder}: {problem}") from None


class StateDictAdapter:
    """The weight map of a transformers model, found by applying its own rules for renaming and stacking tensors."""

    def __init__(self, model: Any, stored: Mapping[str, Shape]) -> None:
        self._model = model
        self._stored = stored
        rules = get_model_conversion_mapping(model, add_legacy=False)
        self._loading = [deepcopy(rule) for rule in rules if not isinstance(rule, PrefixChange)]
        for operation in (each for rule in self._loading for each in getattr(rule, "operations", ())):
            operation.check_dims = False  # else a transposition would never be undone
        self._saving = [rule.reverse_transform() for rule in reversed(self._loading)]
        # Early models were saved without their head, and so without the prefix.
        prefix = f"{model.base_model_prefix}."
        self._absent_prefix = "" if any(name.startswith(prefix) for name in stored) else prefix
        self._converted: set[str] = set()
        self.weights: list[Weight] = []
        self.repeats: dict[str, str] = {}
        """A stored tensor that is tied to another, and the name of that one's weight."""
        first_names: dict[int, str] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            first, parts = first_names.setdefault(id(tensor), name), self._parts_of(name, tensor.shape)
            if first != name:
                self.repeats |= dict.fromkeys(parts.keys() & stored.keys(), first)
                continue
            for part, shape in parts.items():
                if stored.get(part) != shape:
                    problem = f"has shape {stored[part]}, not {shape}" if part in stored else "is missing"
                    raise InputError(
                        f"The tensor {part} {problem}. Check that config.json and the weights belong together."
                    )
            self.weights.append(Weight(name, parts))

    def split(self, weight: Weight, whole: torch.Tensor) -> dict[str, torch.Tensor]:
        """The stored tensors in one of the model's, in the order of its parts."""
        pieces = self._apply(self._loading, {weight.name: whole}) if weight.name in self._converted else {"": whole}
        return {part: piece.contiguous() for part, piece in zip(weight.parts, pieces.values(), strict=True)}

    def join(self, weight: Weight, read: Callable[[str], torch.Tensor]) -> torch.Tensor:
        parts = {name: read(name) for name in weight.parts}
        (whole,) = (self._apply(self._saving, parts) if weight.name in self._converted else parts).values()
        return whole

    def _parts_of(self, name: str, shape: torch.Size) -> dict[str, Shape]:
        if self._stored.get(plain := name.removeprefix(self._absent_prefix)) == tuple(shape):
            return {plain: tuple(shape)}
        self._converted.add(name)
        pieces = self._apply(self._loading, {name: torch.empty(shape, device="meta")})
        return {part.removeprefix(self._absent_prefix): tuple(piece.shape) for part, piece in pieces.items()}

    def _apply(self, undone: list[Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        self._model._weight_conversions = undone
        return revert_weight_conversion(self._model, tensors)
