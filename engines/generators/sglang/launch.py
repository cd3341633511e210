"""The SGLang server's main module. A child that it spawns imports this again, before anything of SGLang's."""

import gc
import json
import os
import sys
from datetime import timedelta
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from reprise.engines.accelerators import find_accelerator
from reprise.engines.generators.keys import REFUSAL, has_key, take_key
from reprise.engines.generators.process import serve_for_owner
from reprise.engines.generators.raw import read_raw, with_raw
from reprise.engines.generators.sglang.checksums import answer_with_checksums
from reprise.engines.generators.sglang.command_line import installed_command_line
from reprise.engines.generators.sglang.reserved import SGLANG
from reprise.engines.generators.sglang.server import ASKED_FILE, OTHER_SERVERS, START_VARIABLE, Start
from reprise.engines.generators.timeouts import time_every_group
from reprise.engines.guard import Guard

gc.set_threshold(50_000)  # the default slows the imports, and then every pass
start = Start.model_validate_json(os.environ[START_VARIABLE])
accelerator = find_accelerator(start.accelerator)
accelerator.prepare_sglang()
time_every_group(timedelta(seconds=start.timeout_seconds))


def _arguments() -> list[str]:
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


def _demand(key: str) -> None:
    """SGLang would log its own `--api-key`, and leave some routes open, one of which generates."""
    from sglang.srt.entrypoints import http_server

    admits = lambda _, headers: has_key(headers, key)  # noqa: E731
    http_server.app.add_middleware(Guard, admits=admits, challenge="Bearer", refusal=REFUSAL)
    # It would call its own `/freeze_gc` without the key. The owner makes that call.
    http_server._freeze_gc_after_server_warmup = lambda *_: None


def main() -> None:
    key = take_key()
    for name in OTHER_SERVERS:
        os.environ.pop(name, None)
    from sglang.launch_server import run_server
    from sglang.srt.server_args import prepare_server_args

    if find_spec("sglang.srt.plugins"):  # since 0.5.11
        from sglang.srt.plugins import load_plugins

        load_plugins()
    accelerator.verify_sglang()
    arguments = prepare_server_args(_arguments())
    _demand(key)
    answer_with_checksums()
    run_server(arguments)


if __name__ == "__main__":
    serve_for_owner(main)
elif __name__ == "__mp_main__":
    answer_with_checksums()
