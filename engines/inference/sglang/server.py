"""Starts an SGLang server with the right flags and variables, and checks that it has kept them."""

import json
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx

from reprise.artifacts.errors import EngineError
from reprise.engines.accelerators import find_accelerator
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.inference.base import GeneratorSettings, memory_share
from reprise.engines.inference.flags import is_on, raw_value
from reprise.engines.inference.process import ServerProcess
from reprise.engines.inference.sglang.client import LOADER
from reprise.engines.system.access import key_header
from reprise.engines.system.processes import LOOPBACK

ASKED_FILE = "asked.json"
# These start servers that would not ask for the key.
OTHER_SERVERS = ("SGLANG_RUST_SERVER", "SGLANG_GRPC_PORT")
# SGLang rounds its cache down to pages and a prompt up, and keeps a page free.
_PAGES_LOST = 3
# With data-parallel attention, SGLang's processes talk over ports that it counts from one, up to 13 past it.
# These lie above Ray's workers, and below the ports that the kernel gives to connections.
_BLOCKS = range(20000, 30000, 16)
# With data-parallel attention, SGLang reports each rank's share of these.
_SHARED_OUT = ("chunked_prefill_size", "schedule_conservativeness")


class SglangServer(ServerProcess):
    title = "SGLang"

    @staticmethod
    def variables(accelerator: Accelerator) -> dict[str, str]:
        return accelerator.sglang_environment(1)

    def _command(self, host: str, port: int) -> tuple[list[str], dict[str, str]]:
        arguments = ["reprise.engines.inference.sglang.launch", *flags(self._settings, host, port)]
        if is_on(self._settings.raw, "enable-dp-attention"):
            arguments.append(f"--dist-init-addr={LOOPBACK}:{self._reservation.enter_context(reserved_block())}")
        return arguments, environment(self._settings, host, self._scratch)

    def wait_until_ready(self) -> str:
        url = super().wait_until_ready()
        self._require_settings()
        self._ask("POST", "/freeze_gc")
        return url

    def _ask(self, method: str, route: str) -> httpx.Response:
        settings = self._settings
        try:
            return httpx.request(
                method,
                self.url + route,
                headers=key_header(settings.key),
                timeout=settings.timeout_seconds,
                trust_env=False,
            ).raise_for_status()
        except httpx.HTTPError as error:
            raise EngineError(f"SGLang did not reply to {route}: {error}", settings.log) from None

    def _require_settings(self) -> None:
        settings, info = self._settings, self._ask("GET", "/server_info").json()
        # The scheduler's own copy has what it changed when it loaded the model.
        used = {**info, **info["internal_states"][0]}
        if changes := overridden(json.loads(Path(self._scratch, ASKED_FILE).read_text()), used):
            problem = f"SGLang {info['version']} did not keep all of `rollout.raw`: {'; '.join(changes)}"
            raise EngineError(f"{problem}. Remove what it cannot use here.", settings.log)
        room = info["max_total_num_tokens"] - (_PAGES_LOST - 1) * (used["page_size"] - 1)
        if room < (needed := settings.fixed_cache_tokens or settings.longest):
            what = "`rollout.cache_tokens`" if settings.cache_tokens else "the longest prompt with its `max_new_tokens`"
            raise EngineError(
                f"SGLang has memory for {room} of the {needed} tokens of {what}. "
                "Lower that, or raise `rollout.tensor` or `rollout.raw.mem-fraction-static`.",
                settings.log,
            )


def flags(settings: GeneratorSettings, host: str, port: int) -> list[str]:
    """The command line without `rollout.raw`, which launch.py adds with the help of SGLang's own parser."""
    defaults = find_accelerator(settings.accelerator).sglang_flags(settings.releases_memory)
    default_page = next((each.partition("=")[2] for each in defaults if each.startswith("--page-size=")), "1")
    page = int(str(raw_value(settings.raw, "page-size") or default_page))
    # It takes the lesser of this and what fits. No more than this can be in use at once.
    tokens = settings.fixed_cache_tokens or (settings.concurrency + 1) * (settings.longest + page)
    share = f"--mem-fraction-static={memory_share(settings.releases_memory)}"
    return [
        f"--model-path={settings.model}",
        "--served-model-name=policy",  # by default the path, in which it refuses a colon
        f"--dtype={settings.precision}",
        f"--host={host}",
        f"--port={port}",
        f"--context-length={settings.longest}",
        f"--max-total-tokens={tokens + _PAGES_LOST * (page - 1)}",
        f"--tp-size={settings.tensor}",
        f"--load-format={'dummy' if settings.starts_empty else 'auto'}",
        f"--max-running-requests={settings.concurrency + 1}",  # a probe need not wait for a response to end
        f"--watchdog-timeout={settings.timeout_seconds}",
        f"--dist-timeout={settings.timeout_seconds}",
        f"--custom-weight-loader={LOADER}",
        "--weight-version=0",
        "--skip-tokenizer-init",
        # A server that cannot bind its port would wait minutes for its own warm-up request.
        "--skip-server-warmup",
        "--log-level-http=warning",
        *["--enable-return-routed-experts"] * settings.records_experts,
        *[share] * (not settings.fixed_cache_tokens),
        *defaults,
    ]


def environment(settings: GeneratorSettings, host: str, scratch: str) -> dict[str, str]:
    return {
        **find_accelerator(settings.accelerator).sglang_environment(settings.tensor),
        "SGLANG_HOST_IP": host,
        # Its own torch store would listen on every interface.
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/store",
        "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
        # A shell that has this on would get log-probabilities without the temperature.
        "SGLANG_RETURN_ORIGINAL_LOGPROB": "0",
        # The last inputs of linear attention would be kept in bfloat16, whatever the precision.
        "SGLANG_MAMBA_CONV_DTYPE": settings.precision,
        # A response that was retracted is scored again in one pass: 1.2 MB of Qwen3's logits for each token.
        "SGLANG_ENABLE_LOGITS_PROCESSER_CHUNK": "1",
        # The trainer's ranks leave different amounts of memory on their devices.
        "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": str(int(not settings.releases_memory)),
        # With these dumps, a crashed server lingers for a minute.
        "SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0",
        "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",
    }


@contextmanager
def reserved_block() -> Iterator[int]:
    """Gives the first of some free ports. Holding the last keeps other replicas from all of them."""
    for first in _BLOCKS:
        *ports, last = range(first, first + _BLOCKS.step)
        with socket.socket() as holder:
            try:
                holder.bind((LOOPBACK, last))
                for port in ports:
                    socket.create_server((LOOPBACK, port)).close()
            except OSError:
                continue
            yield first
            return
    raise EngineError(f"SGLang needs {_BLOCKS.step} free ports in a row from {_BLOCKS.start} to {_BLOCKS.stop}.")


def overridden(asked: Mapping[str, Any], used: Mapping[str, Any]) -> list[str]:
    """Describes the raw settings that SGLang changed to suit the device or the model, which it does silently."""
    return [
        f"`{field.replace('_', '-')}` is {used[field]} instead of {value}"
        for field, value in asked.items()
        if field in used and not _holds(value, used[field]) and not (used["dp_size"] > 1 and field in _SHARED_OUT)
    ]


def _holds(asked: Any, used: Any) -> bool:
    if isinstance(asked, dict) and isinstance(used, dict):
        return all(_holds(value, used.get(key)) for key, value in asked.items())
    return asked in (used, "auto", None)
