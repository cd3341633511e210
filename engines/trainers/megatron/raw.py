"""The settings of Megatron's that `train.raw` passes on. Needs no torch.

They are listed one by one: most of Megatron's others belong to parts that this trainer replaces, and would do nothing.
"""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from reprise.artifacts.errors import InputError
from reprise.engines.accelerators import find_accelerator
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.accelerators.megatron_settings import Condition, RawSetting
from reprise.engines.models.architecture import ModelConfig
from reprise.engines.models.config import read_family_config
from reprise.engines.trainers.base import TrainerSettings

if TYPE_CHECKING:
    from reprise.artifacts.recipe.sections.train import Parallel, Train

EVERYWHERE = {
    "recompute_method": RawSetting(Literal["uniform", "block"], "full recompute"),
    "recompute_num_layers": RawSetting(int, "full recompute"),
    "recompute_modules": RawSetting(list[Literal["core_attn", "mlp", "moe"]], "selective recompute"),
    "num_layers_in_first_pipeline_stage": RawSetting(int, "pipeline"),
    "num_layers_in_last_pipeline_stage": RawSetting(int, "pipeline"),
    "batch_p2p_comm": RawSetting(bool, "pipeline"),
    "batch_p2p_sync": RawSetting(bool, "pipeline"),
    "clone_scatter_output_in_embedding": RawSetting(bool, "tensor"),
    "bias_activation_fusion": RawSetting(bool),
    "bias_dropout_fusion": RawSetting(bool),
    "bucket_size": RawSetting(int, "overlap", target="buffers"),
    "grad_reduce_in_fp32": RawSetting(bool, "bfloat16", target="buffers"),
}

_OWN_KEYS = {
    "tensor_model_parallel_size": "train.parallel.tensor",
    "sequence_parallel": "train.parallel.tensor",
    "pipeline_model_parallel_size": "train.parallel.pipeline",
    "context_parallel_size": "train.parallel.context",
    "expert_model_parallel_size": "train.parallel.expert",
    "recompute_granularity": "train.recompute",
    "overlap_grad_reduce": "train.overlap_reduce",
    "overlap_param_gather": "train.overlap_gather",
    "optimizer_cpu_offload": "train.offload_optimizer",
    "lr": "train.optimizer.learning_rate",
    "clip_grad": "train.optimizer.max_grad_norm",
    "weight_decay": "train.optimizer.weight_decay",
    "bf16": "model.precision",
    "params_dtype": "model.precision",
    "distributed_timeout_minutes": "pool.timeout_seconds",
}
_NEEDED: dict[Condition, str] = {
    "experts": "a model with experts",
    "pipeline": "`train.parallel.pipeline` above 1",
    "tensor": "`train.parallel.tensor` above 1",
    "full recompute": "`train.recompute: full`",
    "selective recompute": "`train.recompute: selective`",
    "overlap": "`train.overlap_reduce`",
    "bfloat16": "`model.precision: bfloat16`",
}


def raw_settings_of(settings: TrainerSettings) -> dict[str, dict[str, Any]]:
    accelerator, model = find_accelerator(settings.accelerator), read_family_config(settings.model)
    return raw_settings(settings.train, accelerator, model, settings.precision)


def raw_settings(
    train: Train, accelerator: Accelerator, model: ModelConfig, precision: str
) -> dict[str, dict[str, Any]]:
    """The accelerator's defaults for this run, overridden by `train.raw`, for the `model` and for the `buffers`."""
    known, holding = {**EVERYWHERE, **accelerator.megatron_settings}, _conditions(train, model, precision)
    values = {name: each.default for name, each in known.items() if each.default is not None and holding[each.needs]}
    for written, text in train.raw.items():
        name = written.replace("-", "_")
        setting = known.get(name)
        if setting is None:
            raise InputError(_unknown(name, known, accelerator))
        if setting.needs and not holding[setting.needs]:
            raise InputError(f"`train.raw.{name}` would have no effect without {_NEEDED[setting.needs]}. Remove it.")
        values[name] = _parsed(name, text, setting)
    _require_fitting(values, train, model)
    return {
        target: {name: value for name, value in values.items() if known[name].target == target}
        for target in ("model", "buffers")
    }


def with_layout(train: Train, layout: Parallel) -> Train:
    """Leaves out the raw settings that only suit the trainer's own layout."""
    bound = {name for name, setting in EVERYWHERE.items() if setting.needs in ("pipeline", "tensor")}
    raw = {name: text for name, text in train.raw.items() if name.replace("-", "_") not in bound}
    return train.model_copy(update={"parallel": layout, "raw": raw})


def _parsed(name: str, text: object, setting: RawSetting) -> Any:
    from pydantic import PositiveInt, TypeAdapter, ValidationError

    try:
        return TypeAdapter(PositiveInt if setting.kind is int else setting.kind).validate_python(text)
    except ValidationError as error:
        raise InputError(f"`train.raw.{name}` is {text!r}. {error.errors()[0]['msg']}.") from None


def _require_fitting(values: Mapping[str, Any], train: Train, model: ModelConfig) -> None:
    if (idle := "mlp" if model.experts else "moe") in values.get("recompute_modules", ()):
        raise InputError(f"`train.raw.recompute_modules` has `{idle}`, which this model lacks. Remove it.")
    given = [values[name] for name in values if name.endswith("_pipeline_stage")]
    layers, stages = model.layers - sum(given), train.parallel.pipeline - len(given)
    if given and (layers < stages or (layers % stages if stages else layers)):
        raise InputError(
            f"The first and last stage of `train.raw` leave {layers} of the {model.layers} layers for {stages} other "
            "stages. Each of those must get as many as the next, and at least one."
        )


def _conditions(train: Train, model: ModelConfig, precision: str) -> dict[Condition | None, bool]:
    return {
        None: True,
        "experts": model.experts is not None,
        "pipeline": train.parallel.pipeline > 1,
        "tensor": train.parallel.tensor > 1,
        "full recompute": train.recompute == "full",
        "selective recompute": train.recompute == "selective",
        "overlap": train.overlap_reduce,
        "bfloat16": precision == "bfloat16",
    }


def _unknown(name: str, known: Mapping[str, RawSetting], accelerator: Accelerator) -> str:
    if name in _OWN_KEYS:
        return f"`train.raw.{name}` is set by the recipe. Use `{_OWN_KEYS[name]}`."
    problem = f"`train.raw.{name}` is no setting that Megatron takes on `{accelerator.name}`."
    if nearest := difflib.get_close_matches(name, known, n=1, cutoff=0.85):
        return f"{problem} Did you mean `{nearest[0]}`?"
    return f"{problem} Those are: {', '.join(sorted(known))}."
