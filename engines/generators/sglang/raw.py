"""What SGLang would make of `rollout.raw` without a word."""

from collections.abc import Mapping, Sequence
from typing import Any

from reprise.artifacts.errors import InputError
from reprise.engines.generators.raw import Setting

# With data-parallel attention, SGLang reports each rank's share of these.
_SHARED_OUT = ("chunked_prefill_size", "schedule_conservativeness")


def require_ranks(settings: Mapping[str, Setting], sizes: Sequence[int]) -> None:
    """SGLang may divide a replica's ranks among itself, but not add any."""
    data, experts = (int(settings[field].values[0]) if field in settings else 1 for field in ("dp_size", "ep_size"))
    attention, head = (
        field in settings and settings[field].is_on for field in ("enable_dp_attention", "enable_dp_lm_head")
    )
    if data > 1 and not attention:
        raise InputError(
            "`rollout.raw.dp-size` alone adds ranks that no weight update reaches. "
            "Use `rollout.replicas`, or add `enable-dp-attention: true`."
        )
    if (attention and data == 1) or (head and not attention):
        raise InputError(
            "SGLang ignores `rollout.raw.enable-dp-attention` and `enable-dp-lm-head` unless the first is on and "
            "`dp-size` is above 1. Set both of those, or remove them."
        )
    for name, parts in (("dp-size", data), ("ep-size", experts)):
        if uneven := [size for size in sizes if parts < 1 or size % parts]:
            raise InputError(f"`rollout.raw.{name}` is {parts}. It must divide `rollout.tensor`, which is {uneven[0]}.")


def overridden(asked: Mapping[str, Any], used: Mapping[str, Any]) -> list[str]:
    """Both are by field. SGLang changes some arguments to suit the device or the model, at most with a log line."""
    return [
        f"`{field.replace('_', '-')}` is {used[field]} instead of {value}"
        for field, value in asked.items()
        if field in used and not _holds(value, used[field]) and not (used["dp_size"] > 1 and field in _SHARED_OUT)
    ]


def _holds(asked: Any, used: Any) -> bool:
    if isinstance(asked, dict) and isinstance(used, dict):
        return all(_holds(value, used.get(key)) for key, value in asked.items())
    return asked in (used, "auto", None)
