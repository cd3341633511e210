"""What both ends of a weight transfer agree on. Needs no torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from reprise.artifacts.recipe.schema import Precision


@dataclass(frozen=True)
class Rendezvous:
    """Where the members of a process group meet."""

    host: str
    port: int
    size: int
    backend: str

    @property
    def group(self) -> str:
        return f"reprise_weights_{self.port}"


@dataclass(frozen=True)
class Bucket:
    """Hugging Face tensors that are sent together, in this order."""

    shapes: dict[str, tuple[int, ...]]
    precision: Precision
