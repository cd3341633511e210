"""Gives each episode standard streams of its own to redirect.

A tool that runs Python catches its output by setting `sys.stdout`, which all threads share. Two such tools at once
would read each other's output.
"""

import sys
from contextvars import ContextVar
from types import ModuleType
from typing import Any

_NAMES = ("stdin", "stdout", "stderr")
_OF_THE_JOB: dict[str, Any] = {}
_OF_THE_EPISODE: ContextVar[dict[str, Any]] = ContextVar("streams")


def separate_streams() -> None:
    """For the current task, and for all that it starts."""
    _OF_THE_EPISODE.set({})


def allow_separate_streams() -> None:
    """Call it before any episode starts."""
    if not _OF_THE_JOB:
        _OF_THE_JOB.update({name: getattr(sys, name) for name in _NAMES})
        # `print` and `input` look in the module's dictionary, and an assignment goes through its class.
        vars(sys).update({name: _Current(name) for name in _NAMES})
        sys.__class__ = type("module", (ModuleType,), {name: _redirectable(name) for name in _NAMES})


def _stream(name: str) -> Any:
    return _OF_THE_EPISODE.get({}).get(name, _OF_THE_JOB[name])


def _redirectable(name: str) -> property:
    original = _OF_THE_JOB[name]

    def redirect(_: ModuleType, stream: Any) -> None:
        # `mock.patch` puts back what it found in the dictionary.
        _OF_THE_EPISODE.get(_OF_THE_JOB)[name] = original if isinstance(stream, _Current) else stream

    return property(lambda _: _stream(name), redirect)


class _Current:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(_stream(self._name), attribute)
