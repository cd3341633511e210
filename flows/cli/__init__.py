"""The `reprise` command. A command's module is imported only once it is called, so that `--help` is instant."""

import gc
import importlib
import io
import json
import logging
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from typing import NoReturn

from reprise.artifacts.certificates import share_certificates
from reprise.artifacts.errors import RepriseError
from reprise.flows.cli.outcome import INTERRUPTED, Outcome
from reprise.flows.cli.parser import parse_arguments
from reprise.tasks.base import skip_last_checkpoint

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# A parent process may pass on the Ctrl-C that both received. Within this time, it counts as the same one.
_ECHO_SECONDS = 1


def main() -> int:
    progress = logging.getLogger("reprise")
    progress.addHandler(logging.StreamHandler(sys.stderr))
    progress.setLevel(logging.INFO)
    progress.propagate = False
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    gc.set_threshold(50_000)  # the default costs seconds while Prefect, MLflow and transformers are imported
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    for stop_signal in _STOP_SIGNALS:
        if signal.getsignal(stop_signal) != signal.SIG_IGN:  # as under nohup
            signal.signal(stop_signal, _interrupt)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path may have letters that the locale lacks

    outcome = _execute(sys.argv[1:])
    if result := json.dumps(outcome.data) if "--json" in sys.argv and outcome.data else outcome.text:
        try:
            print(result, flush=True)
        except BrokenPipeError:  # as with `| head`. Python would try again as it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            print(f"The result could not be written to standard output: {error.strerror}.", file=sys.stderr)
            outcome = replace(outcome, exit_code=outcome.exit_code or 1)
    if outcome.problem:
        print(outcome.problem, file=sys.stderr)
    return outcome.exit_code


def _interrupt(*_: object) -> NoReturn:
    """Raises only for the first signal. A second Ctrl-C ends the wait for a checkpoint, but not the clean-up."""
    first = time.monotonic()

    def again(number: int, _: object) -> None:
        if number == signal.SIGINT and time.monotonic() - first > _ECHO_SECONDS:
            skip_last_checkpoint.set()

    for stop_signal in _STOP_SIGNALS:
        signal.signal(stop_signal, again)
    raise KeyboardInterrupt


def _execute(argv: Sequence[str]) -> Outcome:
    """Runs a command. An expected failure becomes its outcome, and any other error keeps its traceback."""
    try:
        arguments = parse_arguments(argv)
        share_certificates()
        module, _, function = arguments.handler.partition(":")
        handler = getattr(importlib.import_module(f"reprise.flows.cli.{module}"), function)
        with redirect_stdout(sys.stderr):  # standard output is for the result alone
            return handler(arguments)
    except Exception as error:
        if not (failure := _explained(error)):
            raise
        problem = f"{failure}\nLog: {failure.log}" if failure.log else str(failure)
        return Outcome({"state": "failed", "error": problem}, "", problem, failure.exit_code)
    except KeyboardInterrupt:
        return Outcome({"state": "cancelled"}, "", "Cancelled.", INTERRUPTED)


def _explained(error: Exception) -> RepriseError | None:
    """The error to show, if it is an expected one. A full disk is named as the cause, whatever it made fail."""
    from reprise.flows.runtime.full_disk import explain_full_disk

    ours = error if isinstance(error, RepriseError) else None
    if not (problem := explain_full_disk(error)):
        return ours
    explained = RepriseError(problem, ours.log if ours else None)
    explained.exit_code = ours.exit_code if ours else explained.exit_code
    return explained
