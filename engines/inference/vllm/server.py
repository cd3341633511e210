"""Starts a server around vLLM's engine with the right flags and variables."""

import json

from reprise.artifacts.data.tokens.image_processor import image_marks
from reprise.engines.accelerators import find_accelerator
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.inference.base import GeneratorSettings, memory_share
from reprise.engines.inference.process import ServerProcess
from reprise.engines.system.processes import LOOPBACK

LEAST_SHARE = 0.01
"""Of a device's memory. vLLM demands that its share be free, even if the cache has a size of its own."""
OWN_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    # A replica's ranks are on one node. Without this, vLLM finds its address by a route to the internet.
    "VLLM_HOST_IP": LOOPBACK,
    "VLLM_USE_V2_MODEL_RUNNER": "0",  # whose sampler has no place between the temperature and top-k
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}


class VllmServer(ServerProcess):
    title = "vLLM"

    @staticmethod
    def variables(accelerator: Accelerator) -> dict[str, str]:
        return accelerator.vllm_environment(1) | OWN_VARIABLES

    def _command(self, host: str, port: int) -> tuple[list[str], dict[str, str]]:
        settings = self._settings
        variables = {
            **find_accelerator(settings.accelerator).vllm_environment(settings.tensor),
            **OWN_VARIABLES,
            "VLLM_CONFIGURE_LOGGING": "0",  # its prefix on each line would hide the error in a log
            "VLLM_ENGINE_READY_TIMEOUT_S": str(settings.timeout_seconds),
            "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": str(settings.timeout_seconds),
        }
        return ["reprise.engines.inference.vllm.launch", *flags(settings)], variables


def flags(settings: GeneratorSettings) -> list[str]:
    """The command line without `rollout.raw`, which launch.py adds with the help of vLLM's own parser."""
    # The processor of images needs the tokenizer, though it gets no text.
    image_processor = [f"--limit-mm-per-prompt={json.dumps({'video': 0})}", "--skip-mm-profiling"]
    share = LEAST_SHARE if settings.fixed_cache_tokens else memory_share(settings.releases_memory)
    return [
        f"--model={settings.model}",
        f"--dtype={settings.precision}",
        f"--max-model-len={min(settings.longest, settings.cache_tokens or settings.longest)}",
        f"--tensor-parallel-size={settings.tensor}",
        # With `auto`, vLLM would prefer the files in Mistral's own format, which its folders have too.
        "--config-format=hf",
        f"--load-format={'dummy' if settings.starts_empty else 'hf'}",
        f"--max-num-seqs={settings.concurrency + 1}",  # a probe need not wait for a response to end
        f"--gpu-memory-utilization={share}",
        "--logprobs-mode=processed_logprobs",
        "--generation-config=vllm",
        "--worker-extension-cls=reprise.engines.inference.vllm.worker.Rank",
        *(image_processor if image_marks(settings.model) else ["--skip-tokenizer-init"]),
        *["--enable-return-routed-experts"] * settings.records_experts,
        *find_accelerator(settings.accelerator).vllm_flags(settings.releases_memory),
    ]
