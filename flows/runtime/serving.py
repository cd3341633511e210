"""Serving: loads a registered version, and follows the champion through promotions, rollbacks, outages and crashes."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NoReturn

from reprise.artifacts.errors import InputError, RepriseError
from reprise.artifacts.formats.serving import ServingSettings
from reprise.artifacts.redaction import without_secrets
from reprise.artifacts.store.workspace import Workspace
from reprise.artifacts.tracking.packaging import package, settings_of
from reprise.artifacts.tracking.registry import CHAMPION, SETTINGS, Registry, Version, model_names, weights_in_use
from reprise.artifacts.tracking.server import mlflow_errors
from reprise.engines.chat.openai import ChatRequest
from reprise.engines.serving.chat import Chat, Prompter
from reprise.engines.serving.engine import running_engine
from reprise.engines.serving.switch import Served, Switch
from reprise.engines.system.concurrency import LoopThread
from reprise.flows.runtime.full_disk import explain_full_disk

_TRIAL = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
_POLL_SECONDS = 2
_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 15, 900


def log_info(message: str) -> None:
    logging.getLogger("reprise").info("%-9s %s", "serve", message)


@contextmanager
def loaded(
    name: str, version: Version, settings: ServingSettings, workspace: Workspace, loop: LoopThread
) -> Iterator[Served]:
    """It serves one trial request first, so that a broken version never replaces a working one."""
    with weights_in_use(version, workspace) as model:
        prompter = Prompter(model, settings)
        with running_engine(
            model, settings, workspace, lambda text: log_info(f"version {version.number}: {text}")
        ) as engine:
            chat = Chat(model, settings, prompter, engine.generator)
            loop.run(chat.respond(chat.tokenize(ChatRequest.parse(_TRIAL)), seed=0))
            yield Served(name, version.number, chat, engine)


@dataclass(frozen=True)
class _Running:
    version: Version
    settings: ServingSettings
    served: Served
    resources: ExitStack


@dataclass(frozen=True)
class _Failure:
    problem: str
    wait: float
    until: float


class ChampionFollower:
    """Polls the registry, and switches to a new champion without dropping a request."""

    def __init__(self, registry: Registry, pinned: int | None, workspace: Workspace, loop: LoopThread) -> None:
        """Returns once the first version serves. `pinned` is served in place of the champion."""
        self._registry = registry
        self._pinned = pinned
        self._workspace = workspace
        self._loop = loop
        self._failures: dict[str, _Failure] = {}
        self._finishing: list[_Running] = []
        self._current = self._start(self._wanted())
        self.switch = Switch(self._current.served)

    def follow(self) -> NoReturn:
        while True:
            time.sleep(_POLL_SECONDS)
            self.poll()

    def poll(self) -> None:
        for each in [each for each in self._finishing if not each.served.requests]:
            each.resources.close()
            self._finishing.remove(each)
        problem = None if self._pinned is not None else self._follow_the_champion()
        current = self._current
        if not current.served.engine.is_alive:
            if current.version.number not in self._failures:
                log_info(
                    f"the engine of version {current.version.number} has stopped. Log: {current.served.engine.log}"
                )
            problem = self._change_to(current.version, current.settings) or problem
        elif problem:
            problem = f"{problem.rstrip('.')}. Version {current.version.number} goes on serving."
        if problem != self.switch.problem:
            log_info(problem or f"version {self._current.version.number} is serving, and the problem is over")
        self.switch.problem = problem

    def close(self) -> None:
        for each in (*self._finishing, self._current):
            each.resources.close()

    def _follow_the_champion(self) -> str | None:
        """Gives the problem, if there is one."""
        try:
            champion = self._wanted()
        except InputError:
            return f"`{self._registry.name}` has no champion any more"
        except Exception:  # whatever it says, which may differ each time
            return "MLflow does not answer, so a new champion would go unnoticed"
        relevant = (champion.number, self._current.version.number)  # one that is promoted again is tried at once
        self._failures = {number: each for number, each in self._failures.items() if number in relevant}
        return None if champion.number == self._current.version.number else self._change_to(champion)

    def _change_to(self, version: Version, settings: ServingSettings | None = None) -> str | None:
        """Gives the problem, if there is one."""
        failure = self._failures.get(version.number)
        if failure and time.monotonic() < failure.until:
            return failure.problem
        try:
            running = self._start(version, settings)
        except Exception as error:  # nothing about a new version may end the one that serves
            cause = str(error) if isinstance(error, RepriseError) else without_secrets(repr(error))
            cause = explain_full_disk(error) or cause
            log = f" Log: {error.log}" if isinstance(error, RepriseError) and error.log else ""
            problem = f"Version {version.number} cannot be served: {cause}{log}"
            wait = min(2 * failure.wait, _LONGEST_WAIT_SECONDS) if failure else _FIRST_WAIT_SECONDS
            self._failures[version.number] = _Failure(problem, wait, time.monotonic() + wait)
            return problem
        self._failures.pop(version.number, None)
        self._finishing.append(self._current)
        self._current = running
        self.switch.change_to(running.served)
        log_info(f"version {version.number} is serving from now on")
        return None

    def _wanted(self) -> Version:
        registry, name = self._registry, self._registry.name
        with mlflow_errors("name the version to serve"):
            if found := registry.aliased(CHAMPION) if self._pinned is None else registry.version(str(self._pinned)):
                return found
            if not (numbers := ", ".join(map(str, registry.numbers()))):
                known = ", ".join(model_names(registry.server)) or "none"
                raise InputError(f"The registry has no model `{name}`. It has: {known}.")
        if self._pinned is None:
            raise InputError(f"`{name}` has no champion: no version has passed the gate. Give --version: {numbers}.")
        raise InputError(f"`{name}` has no version {self._pinned}. It has: {numbers}.")

    def _start(self, version: Version, settings: ServingSettings | None = None) -> _Running:
        is_unpackaged = settings is None and SETTINGS not in version.tags
        with mlflow_errors(f"give the settings of version {version.number}"):
            settings = settings or settings_of(self._registry, version, self._workspace)
        with ExitStack() as stack:
            served = stack.enter_context(loaded(self._registry.name, version, settings, self._workspace, self._loop))
            if is_unpackaged:
                self._package(version, settings)
            return _Running(version, settings, served, stack.pop_all())

    def _package(self, version: Version, settings: ServingSettings) -> None:
        try:
            with mlflow_errors(f"store the serving settings of version {version.number}"):
                package(self._registry, version, settings, self._workspace)
            log_info(f"version {version.number} now has its settings in the registry, so `mlflow.pyfunc` loads it too")
        except (RepriseError, OSError) as error:  # a registry may be read-only
            log_info(str(error))
