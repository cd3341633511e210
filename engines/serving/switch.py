"""Switches the served version of a model without dropping requests: each stays with the version that it began on."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from reprise.engines.serving.chat import Chat
from reprise.engines.serving.engine import Engine


@dataclass
class Served:
    name: str
    version: str
    chat: Chat
    engine: Engine
    since: int = field(default_factory=lambda: int(time.time()))
    requests: int = 0
    """Those that are under way."""

    @property
    def title(self) -> str:
        return f"{self.name}/{self.version}"


class Switch:
    """One thread handles requests, and another changes the version."""

    def __init__(self, first: Served) -> None:
        self.current = first
        self.problem: str | None = None
        """Why the current version may not be the wanted one."""
        self._lock = threading.Lock()

    def change_to(self, served: Served) -> None:
        """After this, the earlier version gets no new request."""
        with self._lock:
            self.current = served

    @contextmanager
    def in_use(self) -> Iterator[Served]:
        with self._lock:
            served = self.current
            served.requests += 1
        try:
            yield served
        finally:
            served.requests -= 1
