"""Training phases, each of which overrides some of the recipe's settings, and the defaults that differ for SFT."""

import re
from collections.abc import Sequence
from copy import deepcopy
from functools import reduce
from typing import Any

from reprise.artifacts.recipe.sections.base import Settings, mapping_at, mappings_in

PHASE_SECTIONS = ("data", "reward", "algorithm", "train", "rollout", "validation", "placement", "alarms")
_NAME = re.compile(r"[A-Za-z][\w-]{0,29}", re.ASCII)
_LENGTH = ("steps", "epochs", "max_minutes")
_TAKEN_WHOLE = ("raw", "template_options")


def require_phases(phases: Sequence[Settings]) -> None:
    names = [phase.get("name") for phase in phases]
    for index, (phase, name) in enumerate(zip(phases, names, strict=True)):
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise ValueError(f"item {index} needs a `name` of up to 30 letters, digits and dashes, such as `sft`")
        if names.count(name) > 1:
            raise ValueError(f"two phases are called `{name}`; give each its own `name`")
        for key in sorted(phase.keys() - {"name", *PHASE_SECTIONS}):
            raise ValueError(
                f"the phase `{name}` sets `{key}`, but a phase can set only {', '.join(PHASE_SECTIONS)}; "
                "move it to the top of the recipe"
            )


def settings_of(phase: Settings, shared: Settings) -> Settings:
    """The whole settings of a phase. `shared` are the recipe's top-level settings that differ from their defaults."""
    settings = deepcopy(shared)
    for name in ("algorithm", "reward"):  # their other keys belong to the name
        if "name" in mapping_at(phase, name):
            settings.pop(name, None)
    if "path" in mapping_at(phase, "data", "train"):
        mapping_at(settings, "data").pop("train", None)
    if any(mapping_at(phase, "train").get(key) is not None for key in _LENGTH):
        for key in _LENGTH:
            mapping_at(settings, "train").pop(key, None)
    if mapping_at(phase, "algorithm").get("name") == "sft":  # these are for an RL phase
        for key in ("reference", "old_policy"):
            mapping_at(settings, "placement").pop(key, None)
        for key in ("updates_per_step", "replay_experts"):
            mapping_at(settings, "train").pop(key, None)
    _merge(settings, {key: value for key, value in phase.items() if key != "name"})
    return settings


def with_sft_defaults(settings: Settings) -> Settings:
    """If the algorithm is `sft`, fills in its own defaults for the keys that the user has not set."""
    if mapping_at(settings, "algorithm").get("name") != "sft":
        return settings
    result = {"train": _sft_defaults(settings)}
    _merge(result, settings)
    return result


def drop_algorithms_defaults(stored: Settings, rl_defaults: Settings) -> None:
    """Removes its algorithm's defaults from a stored recipe, so that an override of the algorithm brings its own."""
    is_sft = mapping_at(stored, "algorithm").get("name") == "sft" and not stored.get("phases")
    for section, key, _ in _set_to(stored["train"], _sft_defaults(stored) if is_sft else rl_defaults):
        del mapping_at(stored, "train", *section)[key]


def keep_for_sft_phases(settings: Settings, rl_defaults: Settings) -> None:
    """Copies into each SFT phase the top-level values that equal RL's defaults, which would otherwise look unset."""
    for phase in mappings_in(settings.get("phases")):
        if (mapping_at(phase, "algorithm") or mapping_at(settings, "algorithm")).get("name") == "sft":
            for section, key, value in _set_to(mapping_at(settings, "train"), rl_defaults):
                result = reduce(lambda inner, name: {name: inner}, reversed(["train", *section]), {key: value})
                _merge(result, phase)
                phase.update(result)


def _sft_defaults(settings: Settings) -> Settings:
    """The defaults of `train` for SFT, whose steps are far quicker than RL's, and can move the weights far more."""
    has_adapters = str(mapping_at(settings, "train", "lora").get("rank") or 0) != "0"
    return {"save_every": 500, "optimizer": {"learning_rate": 2e-4 if has_adapters else 2e-5, "decay": "linear"}}


def _set_to(train: Settings, defaults: Settings) -> list[tuple[tuple[str, ...], str, Any]]:
    """The keys that `train` sets to these defaults, as (section, key, value)."""
    places = [((), "save_every"), (("optimizer",), "learning_rate"), (("optimizer",), "decay")]
    usual = [(section, key, mapping_at(defaults, *section)[key]) for section, key in places]
    return [
        (section, key, value) for section, key, value in usual if _is_same(mapping_at(train, *section).get(key), value)
    ]


def _is_same(written: Any, value: Any) -> bool:
    try:
        return bool(type(value)(written) == value)
    except (TypeError, ValueError):
        return False


def _merge(settings: Settings, over: Settings) -> None:
    """Null means the default, but leaves a section: one whose keys are all commented out reads as null too."""
    for key, value in over.items():
        if isinstance(value, dict) and key not in _TAKEN_WHOLE:
            if not isinstance(settings.get(key), dict):
                settings[key] = {}
            _merge(settings[key], value)
        elif value is not None:
            settings[key] = deepcopy(value)
        elif not isinstance(settings.get(key), dict):
            settings.pop(key, None)
