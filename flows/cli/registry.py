"""`rollback` and `serve`: the commands that act on a registered model."""

import json
import logging
import os
import socket
import sys
from argparse import Namespace
from contextlib import ExitStack, closing, suppress

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.documents import DamagedError
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.serving.access import KEY_VARIABLE, Access
from reprise.flows.cli.outcome import Outcome
from reprise.flows.servers.local import MLFLOW, Services
from reprise.flows.servers.registry_access import registry_held


def rollback(arguments: Namespace) -> Outcome:
    workspace = Workspace.from_environment()
    if not (name := arguments.name):
        registered = {each["verdict"]["name"] for each in workspace.summaries()[0] if each["verdict"]}
        name = _only(sorted(registered), "This workspace has registered")
    with registry_held(workspace, "roll back") as server:
        from reprise.artifacts.tracking.registry import CHAMPION, PREVIOUS, Registry, weights_of

        registry = Registry(server, name)
        champion = registry.aliased(CHAMPION)
        wanted = registry.aliased(PREVIOUS) if arguments.to is None else registry.version(str(arguments.to))
        if wanted is None:
            lacking = "previous champion" if arguments.to is None else f"version {arguments.to}"
            raise InputError(f"The registry has no {lacking} of `{name}`. Check the name, or give --to VERSION.")
        if champion and champion.number == wanted.number:
            raise InputError(f"Version {wanted.number} of `{name}` is the champion already. Give another with --to.")
        try:
            folder = weights_of(wanted, workspace)
        except DamagedError as error:
            raise InputError(f"{error} Restore them, or give another version with --to.") from None
        registry.roll_back(champion, wanted)
    data = {"name": name, "champion": wanted.number, "previous": champion and champion.number, "model": str(folder)}
    return Outcome(data, f"Version {wanted.number} of {name} is the champion: {folder}")


def serve(arguments: Namespace) -> Outcome:
    # Taken out of the environment, so that no child process has it.
    access = Access.of(arguments.host, arguments.port, os.environ.pop(KEY_VARIABLE, "").strip())
    if arguments.version is not None and not 0 < arguments.version < 2**31:
        raise InputError(f"--version is {arguments.version}. Versions count from 1.")
    services = Services(Workspace.from_environment())
    # Without the registry's lock, which promotions and rollbacks need meanwhile.
    with access.listen() as listener, services.running([MLFLOW]):
        os.environ.update(services.mlflow_variables(), MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR="false")
        _serve(arguments, access, listener, services)
    return Outcome({}, "")


def _serve(arguments: Namespace, access: Access, listener: socket.socket, services: Services) -> None:
    from reprise.artifacts.tracking.registry import Registry, model_names
    from reprise.artifacts.tracking.server import MlflowServer, mlflow_errors
    from reprise.engines.serving.api import Api
    from reprise.engines.system.concurrency import LoopThread
    from reprise.flows.runtime.serving import ChampionFollower, log_info

    for library in ("mlflow", "urllib3"):
        logging.getLogger(library).setLevel(logging.ERROR)
    server = MlflowServer(services.api_url(MLFLOW))
    with mlflow_errors("list its models"):
        name = arguments.name or _only(model_names(server), "The registry has")
    with ExitStack() as stack:
        loop = stack.enter_context(closing(LoopThread()))
        try:
            follower = ChampionFollower(Registry(server, name), arguments.version, services.workspace, loop)
        except DamagedError as error:
            raise InputError(f"{error} Restore it, or give another version with --version.") from None
        stack.callback(follower.close)
        api = Api(follower.switch, access)
        loop.run(api.start(listener))
        stack.callback(lambda: loop.run(api.stop()))

        version, url = follower.switch.current.version, access.url(listener.getsockname()[1])
        ready = {"name": name, "version": version, "url": url, "mlflow": services.shown_url(MLFLOW)}
        text = f"Serving version {version} of {name} at {url}. Ctrl-C stops it."
        with suppress(KeyboardInterrupt):  # the usual end of a server
            with suppress(BrokenPipeError):
                # Printed here, since the command returns only when it is stopped.
                print(json.dumps(ready) if arguments.json else text, file=sys.__stdout__, flush=True)
            follower.follow()
        log_info("stopping")


def _only(names: list[str], source: str) -> str:
    if len(names) != 1:
        raise InputError(f"Give the model's name. {source}: {', '.join(names) or 'none'}.")
    return names[0]
