"""The engines that `rollout.backend` names. Code outside them asks a `Backend`, and never tests its name."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from reprise.artifacts.recipe.schema import Precision, Recipe
from reprise.artifacts.recipe.sections.base import RawSettings
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.inference.base import CacheLayout
from reprise.engines.inference.client import ServerClient
from reprise.engines.inference.flags import Dialect, Flag, Setting
from reprise.engines.inference.process import ServerProcess
from reprise.engines.inference.sglang.backend import Sglang
from reprise.engines.inference.vllm.backend import Vllm


class Backend(Protocol):
    """What is known of an engine without importing it. Each `require` method raises InputError for what it lacks."""

    server: type[ServerProcess]
    client: type[ServerClient]
    dialect: Dialect
    batch_tokens_flag: tuple[str, int]
    """The flag that limits the tokens of one forward pass, and its default."""
    memory_share_flag: str
    """The flag that limits its share of a device's memory."""
    copies_weights_on_host: bool
    """Whether it keeps a second, packed copy of the weights where the devices are the host's processors."""

    def flags(self, release: str) -> dict[str, Flag]:
        """The flags that this release takes, by name."""

    def default_flags(self, accelerator: Accelerator) -> list[str]:
        """The accelerator's own flags that bear on a plan's estimate of memory."""

    def cache_layout(self, raw: RawSettings, tokens: int, token_bytes: int, state_bytes: float) -> CacheLayout:
        """What it allocates for a cache of `tokens`. The sizes are those of one layer on one rank."""

    def require(self, release: str, recipe: Recipe) -> None:
        """Checks the recipe's settings, `rollout.raw` among them."""

    def require_ranks(self, settings: Mapping[str, Setting], sizes: Sequence[int]) -> None:
        """Checks the raw settings that divide the ranks of replicas of these sizes."""

    def require_model(self, release: str, model: Path) -> None:
        """Checks that it can load the model of this folder."""

    def require_images(self, release: str) -> None:
        """Checks that it can take prompts with images."""

    def require_kernels(
        self, accelerator: Accelerator, recipe: Recipe, linear_attention: bool, precision: Precision
    ) -> None:
        """Checks that it has the kernels for the recipe on this accelerator."""


GENERATORS: dict[str, Backend] = {"sglang": Sglang(), "vllm": Vllm()}
