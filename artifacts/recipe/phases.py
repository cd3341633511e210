"""A recipe's `phases`: each is the recipe's own settings, with some of them replaced."""

import re
from collections.abc import Sequence
from copy import deepcopy
from functools import reduce
from typing import Any

Settings = dict[str, Any]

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
    """`shared` are the recipe's settings that differ from their defaults."""
    settings = deepcopy(shared)
    for name in ("algorithm", "reward"):  # their other keys belong to the name
        if "name" in _section(phase, name):
            settings.pop(name, None)
    if "path" in _section(phase, "data", "train"):
        _section(settings, "data").pop("train", None)
    if any(_section(phase, "train").get(key) is not None for key in _LENGTH):
        for key in _LENGTH:
            _section(settings, "train").pop(key, None)
    if _section(phase, "algorithm").get("name") == "sft":  # these are for an RL phase
        for key in ("reference", "old_policy"):
            _section(settings, "placement").pop(key, None)
        for key in ("updates_per_step", "replay_experts"):
            _section(settings, "train").pop(key, None)
    _merge(settings, {key: value for key, value in phase.items() if key != "name"})
    return settings


def with_sft_defaults(settings: Settings) -> Settings:
    """The settings are not validated yet."""
    if _section(settings, "algorithm").get("name") != "sft":
        return settings
    result = {"train": _sft_defaults(settings)}
    _merge(result, settings)
    return result


def drop_algorithms_defaults(stored: Settings, rl_defaults: Settings) -> None:
    """From a recipe with all its keys, so that they follow an override of the algorithm."""
    is_sft = _section(stored, "algorithm").get("name") == "sft" and not stored.get("phases")
    for section, key, _ in _set_to(stored["train"], _sft_defaults(stored) if is_sft else rl_defaults):
        del _section(stored, "train", *section)[key]


def keep_for_sft_phases(settings: Settings, rl_defaults: Settings) -> None:
    """Writes into them what the user has set to RL's default. Once validated, that would look like not being set."""
    phases = settings.get("phases")
    for phase in phases if isinstance(phases, list) else []:
        if (_section(phase, "algorithm") or _section(settings, "algorithm")).get("name") == "sft":
            for section, key, value in _set_to(_section(settings, "train"), rl_defaults):
                result = reduce(lambda inner, name: {name: inner}, reversed(["train", *section]), {key: value})
                _merge(result, phase)
                phase.update(result)


def _sft_defaults(settings: Settings) -> Settings:
    """Of `train`. Its steps are far quicker than RL's, and can move the weights far more."""
    has_adapters = str(_section(settings, "train", "lora").get("rank") or 0) != "0"
    return {"save_every": 500, "optimizer": {"learning_rate": 2e-4 if has_adapters else 2e-5, "decay": "linear"}}


def _set_to(train: Settings, defaults: Settings) -> list[tuple[tuple[str, ...], str, Any]]:
    """Those of the defaults that `train` states, each with its section."""
    places = [((), "save_every"), (("optimizer",), "learning_rate"), (("optimizer",), "decay")]
    usual = [(section, key, _section(defaults, *section)[key]) for section, key in places]
    return [
        (section, key, value) for section, key, value in usual if _is_same(_section(train, *section).get(key), value)
    ]


def _is_same(written: Any, value: Any) -> bool:
    try:
        return bool(type(value)(written) == value)
    except (TypeError, ValueError):
        return False


def _section(settings: Any, *parts: str) -> Settings:
    for part in parts:
        settings = settings.get(part) if isinstance(settings, dict) else None
    return settings if isinstance(settings, dict) else {}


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
