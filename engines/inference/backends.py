"""The engines that `rollout.backend` names."""

from collections.abc import Callable
from typing import NamedTuple

from reprise.artifacts.recipe.schema import Recipe
from reprise.engines.inference.base import Generator, GeneratorSettings
from reprise.engines.inference.process import ServerProcess
from reprise.engines.inference.sglang.client import SglangGenerator
from reprise.engines.inference.sglang.release import require_sglang
from reprise.engines.inference.sglang.server import SglangServer
from reprise.engines.inference.vllm.client import VllmGenerator
from reprise.engines.inference.vllm.release import require_vllm
from reprise.engines.inference.vllm.server import VllmServer


class Backend(NamedTuple):
    server: type[ServerProcess]
    client: Callable[[str, GeneratorSettings], Generator]
    require: Callable[[str, Recipe], None]
    """Raises InputError for what the recipe asks and this release cannot do."""


GENERATORS = {
    "sglang": Backend(SglangServer, SglangGenerator, require_sglang),
    "vllm": Backend(VllmServer, VllmGenerator, require_vllm),
}
