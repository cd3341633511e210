"""The flags of the installed vLLM."""

import argparse

from vllm import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from reprise.engines.generators.flags import Flag, flags_of


def installed_command_line() -> tuple[argparse.ArgumentParser, dict[str, Flag]]:
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(prog="vllm"))
    return parser, flags_of(parser, dir(AsyncEngineArgs))
