"""The command line and `runtime_env` of a Ray job, quoted so that every path and variable arrives unchanged."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reprise.artifacts.recipe.sections.pool import Pool
from reprise.artifacts.redaction import DECLARED_NAMES, declared_names
from reprise.engines.accelerators import find_accelerator
from reprise.engines.system.processes import FIXED_NAMES

_SEARCH_PATH = "PYTHONPATH"


@dataclass(frozen=True)
class JobVariables:
    """The environment variables of every process of a job."""

    defaults: Mapping[str, str] = field(default_factory=dict)
    """The accelerator's, which an actor may override."""
    fixed: Mapping[str, str] = field(default_factory=dict)
    """The recipe's, which nothing overrides."""

    @classmethod
    def of(cls, pool: Pool) -> "JobVariables":
        accelerator, interface = find_accelerator(pool.accelerator), pool.network_interface
        interfaces = dict.fromkeys(accelerator.interface_variables, interface) if interface else {}
        return cls(accelerator.pool_environment(pool.timeout_seconds), interfaces | pool.environment)


def shell_line(command: Sequence[str], log: Path) -> str:
    return f"exec {shlex.join(command)} >> {shlex.quote(str(log))} 2>&1"


def runtime_env(python: str, code: Path, variables: JobVariables) -> dict[str, Any]:
    """Ray expands `$` in `env_vars` and drops some `RAY_` names, so a shell wrapper in `py_executable` exports those.

    Ray runs that wrapper for each actor, and for the job supervisor from which the driver inherits its variables.
    """
    # Episodes start processes from several threads at once, which uvloop refuses. Ray would install it in an actor.
    merged = {"PYTHONUNBUFFERED": "1", "RAY_USE_UVLOOP": "0", **variables.defaults, **variables.fixed}
    merged.pop(_SEARCH_PATH, None)
    merged[FIXED_NAMES] = " ".join(variables.fixed)
    merged[DECLARED_NAMES] = " ".join(declared_names())
    folders = [str(code), variables.fixed.get(_SEARCH_PATH), variables.defaults.get(_SEARCH_PATH)]
    exported = [name for name in merged if name in variables.fixed or name.startswith("RAY_") or "$" in merged[name]]
    assignments = [shlex.quote(f"{name}={merged.pop(name)}") for name in exported]
    # The node's own path stays behind ours: a vendor's toolkit puts its modules there.
    ours = shlex.quote(":".join(filter(None, folders)))
    assignments.append(f'{_SEARCH_PATH}={ours}"${{{_SEARCH_PATH}:+:${_SEARCH_PATH}}}"')
    script = f'export {" ".join(assignments)}; exec {shlex.quote(python)} "$@"'
    return {"env_vars": merged, "py_executable": shlex.join(["bash", "--posix", "-c", script, "python"])}
