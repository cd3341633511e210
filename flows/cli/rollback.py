"""`reprise rollback`: moves the registry's alias `champion` to an earlier version."""

from argparse import Namespace

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.documents import DamagedError
from reprise.artifacts.store.workspace import Workspace
from reprise.flows.cli.outcome import Outcome
from reprise.flows.servers.registry_access import registry_held


def rollback(arguments: Namespace) -> Outcome:
    workspace = Workspace.from_environment()
    name = arguments.name or _only_name(workspace)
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


def _only_name(workspace: Workspace) -> str:
    names = sorted({each["verdict"]["name"] for each in workspace.summaries()[0] if each["verdict"]})
    if len(names) != 1:
        raise InputError(f"Give the model's name. This workspace has registered: {', '.join(names) or 'none'}.")
    return names[0]
