"""Brings a registered version up on this machine."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from reprise.artifacts.exports import weights_in_use
from reprise.artifacts.registry import Version
from reprise.artifacts.serving import ServingSettings
from reprise.artifacts.workspace import Workspace
from reprise.engines.serving.chat import Chat
from reprise.engines.serving.engine import running_engine
from reprise.engines.serving.loop_thread import LoopThread
from reprise.engines.serving.prompting import Prompter
from reprise.engines.serving.protocol import ChatRequest
from reprise.engines.serving.switch import Served

_TRIAL = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}


def say(message: str) -> None:
    logging.getLogger("reprise").info("%-9s %s", "serve", message)


@contextmanager
def loaded(
    name: str, version: Version, settings: ServingSettings, workspace: Workspace, loop: LoopThread
) -> Iterator[Served]:
    """It has answered once, so a version that cannot takes nobody's place."""
    with weights_in_use(version, workspace) as model:
        prompter = Prompter(model, settings)
        with running_engine(
            model, settings, workspace, lambda text: say(f"version {version.number}: {text}")
        ) as engine:
            chat = Chat(model, settings, prompter, engine.generator)
            loop.run(chat.respond(chat.question(ChatRequest.parse(_TRIAL)), seed=0))
            yield Served(name, version.number, chat, engine)
