"""The SGLang server's main module. A child that it spawns imports this again, before anything of SGLang's."""

import argparse
import gc
import json
import os
import sys
from datetime import timedelta
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from reprise.engines.accelerators import find_accelerator
from reprise.engines.inference.flags import Flag, flags_of, read_raw, with_raw
from reprise.engines.inference.process import Start, serve_for_owner
from reprise.engines.inference.sglang.backend import SGLANG
from reprise.engines.inference.sglang.model_classes import refuse_silent_fallback
from reprise.engines.inference.sglang.server import ASKED_FILE, OTHER_SERVERS
from reprise.engines.inference.sglang.worker import serve_rank_methods
from reprise.engines.system.access import REFUSAL, Guard, has_key, take_key
from reprise.engines.system.process_groups import set_timeout_of_all_groups
from reprise.engines.system.processes import GC_THRESHOLD


def _prepare_process() -> None:
    gc.set_threshold(GC_THRESHOLD)
    start = Start.of_this_process()
    find_accelerator(start.accelerator).prepare_sglang()
    set_timeout_of_all_groups(timedelta(seconds=start.timeout_seconds))


def installed_command_line() -> tuple[argparse.ArgumentParser, dict[str, Flag]]:
    """The parser of the installed SGLang, and its flags."""
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser(prog="sglang")
    ServerArgs.add_cli_args(parser)
    return parser, flags_of(parser, dir(ServerArgs))


def _arguments(start: Start) -> list[str]:
    """Adds the raw settings, and leaves their values, as this release reads them, for the owner."""
    parser, flags = installed_command_line()
    settings = read_raw(start.raw, flags, SGLANG, version("sglang"))
    arguments = with_raw(sys.argv[1:], settings, flags)
    parsed = vars(parser.parse_args(arguments))
    asked = {
        field: parsed.get(parser._option_string_actions[f"--{setting.name}"].dest)
        for field, setting in settings.items()
    }
    Path(start.scratch, ASKED_FILE).write_text(json.dumps(asked, default=str))
    return arguments


def _demand_key(key: str) -> None:
    """SGLang would log its own `--api-key`, and leave some routes open, one of which generates."""
    from sglang.srt.entrypoints import http_server

    admits = lambda _, headers: has_key(headers, key)  # noqa: E731
    http_server.app.add_middleware(Guard, admits=admits, challenge="Bearer", refusal=REFUSAL)
    # It would call its own `/freeze_gc` without the key. The owner makes that call.
    http_server._freeze_gc_after_server_warmup = lambda *_: None


def main() -> None:
    start, key = Start.of_this_process(), take_key()
    for name in OTHER_SERVERS:
        os.environ.pop(name, None)
    from sglang.launch_server import run_server
    from sglang.srt.server_args import prepare_server_args

    if find_spec("sglang.srt.plugins"):  # since 0.5.11
        from sglang.srt.plugins import load_plugins

        load_plugins()
    find_accelerator(start.accelerator).verify_sglang()
    arguments = prepare_server_args(_arguments(start))
    _demand_key(key)
    serve_rank_methods()
    refuse_silent_fallback()
    run_server(arguments)


if __name__ == "__main__":
    _prepare_process()
    serve_for_owner(main)
elif __name__ == "__mp_main__":
    _prepare_process()
    serve_rank_methods()
    refuse_silent_fallback()
