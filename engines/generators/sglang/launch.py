"""The SGLang server's main module. A child that it spawns imports this again, before anything of SGLang's."""

import os
import signal
import sys
import threading
import traceback

from reprise.engines.accelerators import find_accelerator
from reprise.engines.generators.sglang.server import ACCELERATOR_VARIABLE

accelerator = find_accelerator(os.environ[ACCELERATOR_VARIABLE])
accelerator.prepare_sglang()


def _end_with_owner() -> None:
    """The owner holds the other end of standard input, which closes however the owner dies."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    _end_group()


def _end_group() -> None:
    os.killpg(os.getpid(), signal.SIGKILL)


def main() -> None:
    threading.Thread(target=_end_with_owner, daemon=True).start()

    from sglang.launch_server import run_server
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    load_plugins()
    accelerator.verify_sglang()
    run_server(prepare_server_args(sys.argv[1:]))


if __name__ == "__main__":
    try:
        main()
    except Exception:
        traceback.print_exc()
    finally:
        _end_group()  # a plain exit would wait for ever for the children that are still alive
