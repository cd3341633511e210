"""Reads the flags of the installed SGLang from its own parser."""

import argparse

from reprise.engines.generators.flags import Flag, flags_of


def installed_command_line() -> tuple[argparse.ArgumentParser, dict[str, Flag]]:
    """Imports SGLang."""
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser(prog="sglang")
    ServerArgs.add_cli_args(parser)
    return parser, flags_of(parser, dir(ServerArgs))
