"""The main module of a server around vLLM. A child that it spawns imports this again, before anything of vLLM's."""

import argparse
import asyncio
import gc
import logging
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any

from reprise.artifacts.files.model_files import read_json
from reprise.engines.accelerators import find_accelerator
from reprise.engines.inference.flags import Flag, flags_of, read_raw, with_raw
from reprise.engines.inference.process import Start, serve_for_owner
from reprise.engines.inference.vllm.backend import VLLM
from reprise.engines.inference.vllm.cache import cache_bytes
from reprise.engines.inference.vllm.server import LEAST_SHARE
from reprise.engines.system.access import take_key
from reprise.engines.system.process_groups import set_timeout_of_all_groups
from reprise.engines.system.processes import GC_THRESHOLD


def installed_command_line() -> tuple[argparse.ArgumentParser, dict[str, Flag]]:
    """The parser of the installed vLLM, and its flags."""
    from vllm import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(prog="vllm"))
    return parser, flags_of(parser, dir(AsyncEngineArgs))


def _prepare_process() -> None:
    gc.set_threshold(GC_THRESHOLD)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(processName)s %(levelname)s %(message)s")
    start = Start.of_this_process()
    find_accelerator(start.accelerator).prepare_transformers()
    set_timeout_of_all_groups(timedelta(seconds=start.timeout_seconds))

    from vllm.utils import network_utils

    # Before 0.29, the ranks' torch store would listen on every interface.
    network_utils.get_distributed_init_method = lambda *_: f"file://{start.scratch}/store"


def _configuration(start: Start) -> Any:
    import vllm
    from vllm.usage.usage_lib import UsageContext

    parser, flags = installed_command_line()
    arguments = with_raw(sys.argv[1:], read_raw(start.raw, flags, VLLM, vllm.__version__), flags)
    parsed = parser.parse_args(arguments)
    find_accelerator(start.accelerator).prepare_vllm(parsed, read_json(Path(parsed.model, "config.json")))
    # The context picks the default size of a pass.
    config = vllm.AsyncEngineArgs.from_cli_args(parsed).create_engine_config(UsageContext.OPENAI_API_SERVER)
    if start.cache_tokens:
        config.cache_config.gpu_memory_utilization = LEAST_SHARE  # a served model may have its training's raw share
        config.cache_config.kv_cache_memory_bytes = cache_bytes(config, start.cache_tokens)
    return config


async def _serve(start: Start, key: str) -> None:
    from aiohttp import web
    from vllm.v1.engine.async_llm import AsyncLLM

    from reprise.engines.inference.vllm.routes import Routes

    config = _configuration(start)
    try:
        engine = AsyncLLM.from_vllm_config(config, disable_log_stats=True)
    except RuntimeError as error:
        if "See root cause above" in str(error):
            return  # so that the cause is the log's last error
        raise
    await engine.collective_rpc("prepare_for_requests")
    # A request whose caller has gone is cancelled, and vLLM then aborts it.
    runner = web.AppRunner(Routes(engine).application(key), handler_cancellation=True, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, start.host, start.port, backlog=4096).start()
    # A call that waits for a core which has died would never end.
    while not engine.errored:  # noqa: ASYNC110 (it has no event for that)
        await asyncio.sleep(0.5)


if __name__ in ("__main__", "__mp_main__"):
    _prepare_process()
if __name__ == "__main__":
    serve_for_owner(lambda: asyncio.run(_serve(Start.of_this_process(), take_key())))
