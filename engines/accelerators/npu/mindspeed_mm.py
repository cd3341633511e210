"""Builds Qwen3.5 from MindSpeed-MM's classes, which call the NPU's fused kernels. Not run on hardware.

Only its models are used. Its trainer would bring sharding, an optimizer and checkpoints of its own.
"""

import os
import sys
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from transformers import PreTrainedConfig, masking_utils

from reprise.artifacts.errors import InputError

# The models that MindSpeed-MM has classes for. For any other, it would use transformers' class too.
_MODEL_TYPES = ("qwen3_5", "qwen3_5_moe")
# Importing it would apply these. One replaces parts of torch's FSDP, and fails on any torch but 2.7.1 and 2.9.0.
# The other adds an attention that the trainer does not use.
_UNWANTED_PATCHES = {"fully_shard": "apply_fully_shard_patch", "flash_attn": "apply_transformers_attention_patch"}


def build_with_mindspeed_mm(folder: Path, precision: str) -> Any | None:
    kind = PreTrainedConfig.get_config_dict(folder)[0].get("model_type")
    if kind not in _MODEL_TYPES:
        return None
    _load(kind)
    from mindspeed_mm.fsdp.models.modelhub import ModelHub
    from mindspeed_mm.fsdp.params.feature_args import FeatureArguments
    from mindspeed_mm.fsdp.params.model_args import ModelArguments

    fused = precision == "bfloat16"  # the delta rule's kernel refuses float32
    arguments = ModelArguments(
        model_id=kind,
        model_name_or_path=str(folder),
        attn_implementation="sdpa",
        gdn_implementation="triton" if fused else "eager",
        use_grouped_expert_matmul=fused,
    )
    # Its TrainingArguments would want torchrun's variables, and the hub reads only this of them.
    model = ModelHub.build(arguments, FeatureArguments(), SimpleNamespace(init_model_with_meta_device=True))
    model.tie_weights()  # building without values has untied them
    for name, module in model.named_modules():
        if name.endswith(".mlp.experts"):
            _lay_out_as_transformers(module)
    return model.eval()


def _load(kind: str) -> None:
    os.environ["NON_MEGATRON"] = "true"
    for module, function in _UNWANTED_PATCHES.items():
        nothing: Any = SimpleNamespace(**{function: lambda: None})
        sys.modules[f"mindspeed_mm.fsdp.ops.{module}.{module}"] = nothing
    try:
        with redirect_stdout(None):  # transformers prints its objections to the docstrings as errors
            modeling: Any = import_module(f"mindspeed_mm.fsdp.models.{kind}.modeling_{kind}")
    except ModuleNotFoundError as error:
        raise InputError(
            f"On Ascend, FSDP builds {kind} with MindSpeed-MM, but the engines lack the module `{error.name}`. "
            "Use the image that `reprise image build` makes for this recipe."
        ) from None
    modeling.create_causal_mask = _causal_mask
    # Its layers ask whether to divide a row or the experts, which the trainer has done around them.
    state: Any = import_module("mindspeed_mm.fsdp.distributed.parallel_state")
    off = {f"is_{each}_enable": lambda: False for each in ("cp", "ep", "ulysses")}
    state._PARALLEL_STATE = SimpleNamespace(**off, get_ulysses_group_size=lambda: 1)


def _causal_mask(cache_position: torch.Tensor, **inputs: Any) -> Any:
    """Its classes are written for transformers 5.2, which took one more argument."""
    return masking_utils.create_causal_mask(**inputs)


def _lay_out_as_transformers(stack: Any) -> None:
    """MindSpeed-MM stores each expert transposed. This stores them as transformers does, and gives it views."""
    for name, parameter in list(stack.named_parameters()):
        setattr(stack, name, torch.nn.Parameter(parameter.new_empty(parameter.mT.shape)))
    stack.is_concatenated = True
    stack.forward = partial(_with_transposed_views, stack)


def _with_transposed_views(stack: Any, *inputs: torch.Tensor, **_: Any) -> torch.Tensor:
    views = {name: parameter.mT for name, parameter in stack.named_parameters()}
    return type(stack).forward(SimpleNamespace(**vars(stack), **stack._modules, **views), *inputs)
