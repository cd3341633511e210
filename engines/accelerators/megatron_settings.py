"""How a setting of `train.raw` is declared, by the trainer and by accelerators."""

from dataclasses import dataclass
from typing import Any, Literal

Condition = Literal["experts", "pipeline", "tensor", "full recompute", "selective recompute", "overlap", "bfloat16"]


@dataclass(frozen=True)
class RawSetting:
    """A field of Megatron's configuration that `train.raw` may set."""

    kind: Any
    """Its type, which pydantic must be able to parse from text. An `int` must be positive."""
    needs: Condition | None = None
    """What the run must use for the setting to have an effect. Without that, the setting is refused."""
    default: Any = None
    """The value to use when `train.raw` has none. None leaves Megatron's default."""
    target: Literal["model", "buffers"] = "model"
    """Where it goes: `model` is TransformerConfig, and `buffers` is DistributedDataParallelConfig."""
