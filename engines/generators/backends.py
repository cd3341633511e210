"""The engines that `rollout.backend` names."""

from collections.abc import Callable
from typing import NamedTuple

from reprise.artifacts.recipe.schema import Recipe
from reprise.engines.generators.base import Generator, GeneratorSettings
from reprise.engines.generators.process import ServerProcess
from reprise.engines.generators.sglang.client import SglangGenerator
from reprise.engines.generators.sglang.release import require_sglang
from reprise.engines.generators.sglang.server import SglangServer
from reprise.engines.generators.vllm.client import VllmGenerator
from reprise.engines.generators.vllm.release import require_vllm
from reprise.engines.generators.vllm.server import VllmServer


class Backend(NamedTuple):
    server: type[ServerProcess]
    client: Callable[[str, GeneratorSettings], Generator]
    require: Callable[[str, Recipe], None]
    """Raises InputError for what the recipe asks and this release cannot do."""


GENERATORS = {
    "sglang": Backend(SglangServer, SglangGenerator, require_sglang),
    "vllm": Backend(VllmServer, VllmGenerator, require_vllm),
}
