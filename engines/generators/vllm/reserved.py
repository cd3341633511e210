from reprise.engines.generators.raw import Dialect

VLLM = Dialect("vLLM", "vllm serve", {}, {})
