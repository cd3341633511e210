"""The base class and value types of a recipe's sections, and access to settings that are not validated yet."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, lt=1)]
RawSettings = dict[str, str | tuple[str, ...]]
"""An engine's own settings, as the recipe wrote them. The engine's module gives them their types."""


Settings = dict[str, Any]
"""A recipe or one of its sections before validation. Any value in it may be of the wrong type."""


class Section(BaseModel):
    # The docstring under a key is its entry in the manual's recipe reference. `keys.description_of` reads it on demand,
    # since pydantic's `use_attribute_docstrings` would double the time that importing the schema takes.
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def mapping_at(settings: Any, *parts: str) -> Settings:
    """The mapping under these nested keys, or an empty one if there is none."""
    for part in parts:
        settings = settings.get(part) if isinstance(settings, dict) else None
    return settings if isinstance(settings, dict) else {}


def mappings_in(value: Any) -> list[Settings]:
    """The mappings in a value that should be one mapping or a list of them."""
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict)]
