"""How a server around vLLM's engine is started."""

import json
import os

from pydantic import BaseModel

from reprise.artifacts.data.tokens.image_processor import image_marks
from reprise.artifacts.recipe.section import RawSettings
from reprise.engines.accelerators import find_accelerator
from reprise.engines.inference.base import CONTEXT_MARGIN, GeneratorSettings
from reprise.engines.inference.process import ServerProcess
from reprise.engines.system.processes import LOOPBACK

_START_VARIABLE = "REPRISE_VLLM_START"
OWN_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    # A replica's ranks are on one node. Without this, vLLM finds its address by a route to the internet.
    "VLLM_HOST_IP": LOOPBACK,
    "VLLM_USE_V2_MODEL_RUNNER": "0",  # whose sampler has no place between the temperature and the cuts
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}


class Start(BaseModel):
    """What every process of the server needs besides its flags."""

    accelerator: str
    host: str
    port: int
    cache_tokens: int
    timeout_seconds: int
    raw: RawSettings
    scratch: str

    @classmethod
    def of_this_process(cls) -> "Start":
        return cls.model_validate_json(os.environ[_START_VARIABLE])


class VllmServer(ServerProcess):
    title = "vLLM"

    def _command(self, host: str, port: int) -> tuple[list[str], dict[str, str]]:
        settings = self._settings
        start = Start(
            accelerator=settings.accelerator,
            host=host,
            port=port,
            cache_tokens=settings.cache_tokens,
            timeout_seconds=settings.timeout_seconds,
            raw=settings.raw,
            scratch=self._scratch,
        )
        variables = {
            **find_accelerator(settings.accelerator).vllm_environment(settings.tensor),
            **OWN_VARIABLES,
            _START_VARIABLE: start.model_dump_json(),
            "VLLM_CONFIGURE_LOGGING": "0",  # its prefix on each line would hide the error in a log
            "VLLM_ENGINE_READY_TIMEOUT_S": str(settings.timeout_seconds),
            "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": str(settings.timeout_seconds),
        }
        return ["reprise.engines.inference.vllm.launch", *flags(settings)], variables


def flags(settings: GeneratorSettings) -> list[str]:
    """All but the raw ones, which only the engine's own parser can write."""
    # The processor of images needs the tokenizer, though it gets no text.
    image_processor = [f"--limit-mm-per-prompt={json.dumps({'video': 0})}", "--skip-mm-profiling"]
    return [
        f"--model={settings.model}",
        f"--dtype={settings.precision}",
        f"--max-model-len={min(settings.context_tokens + CONTEXT_MARGIN, settings.cache_tokens)}",
        f"--tensor-parallel-size={settings.tensor}",
        f"--load-format={'dummy' if settings.starts_empty else 'auto'}",
        f"--max-num-seqs={settings.concurrency + 1}",  # a probe need not wait for an answer to end
        "--gpu-memory-utilization=0.01",  # only asked to be free: the cache has a size of its own
        "--logprobs-mode=processed_logprobs",
        "--generation-config=vllm",
        "--worker-extension-cls=reprise.engines.inference.vllm.worker.Rank",
        *(image_processor if image_marks(settings.model) else ["--skip-tokenizer-init"]),
        *["--enable-return-routed-experts"] * settings.records_experts,
        *find_accelerator(settings.accelerator).vllm_flags(settings.releases_memory),
    ]
