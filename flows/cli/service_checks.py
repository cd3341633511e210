"""The doctor's checks of services: each that the variables or the recipe name is asked for what a run will need."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import httpx

from reprise.artifacts.data.readers.hub import HubDataset
from reprise.artifacts.errors import RepriseError
from reprise.artifacts.faults import retried, service_error
from reprise.artifacts.files.model_files import require_on_hub
from reprise.artifacts.formats.doctor import Check
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.recipe.sections.data import HUB_PREFIX
from reprise.artifacts.recipe.sections.image import Image
from reprise.artifacts.redaction import without_credentials, without_secrets
from reprise.artifacts.store.object_store import ObjectStore
from reprise.artifacts.store.workspace import Workspace
from reprise.artifacts.tracking.webhook import WEBHOOK_VARIABLE, webhook_url
from reprise.engines.images.registry import Repository, pinned_reference
from reprise.engines.pools.backends import POOLS
from reprise.engines.rewards.composite import check_services
from reprise.flows.servers.local import MLFLOW, PREFECT, QUIET, Services, require_answer

_SECONDS = 40


class _Caveat(Exception):
    """The service works, but not as a team would expect."""


def check_configured_services(recipe: Recipe, workspace: Workspace, has_recipe: bool) -> list[Check]:
    """All at once, so that a dead service costs its timeout only once."""
    os.environ.update(QUIET)
    trials = dict(_trials(recipe, workspace, has_recipe))
    checks = {name: Check(name=name, state="failed", detail=f"no answer in {_SECONDS} s") for name in trials}

    def run(name: str) -> None:
        checks[name] = _check(name, trials[name])

    threads = [threading.Thread(target=run, args=[name], daemon=True) for name in trials]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + _SECONDS
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return list(checks.values())


def _check(name: str, trial: Callable[[], str]) -> Check:
    try:
        return Check(name=name, state="passed", detail=without_secrets(trial()))
    except _Caveat as caveat:
        return Check(name=name, state="warning", detail=without_secrets(str(caveat)))
    except Exception as error:
        cause = str(error) if isinstance(error, RepriseError) else f"{type(error).__name__}: {error}"
        return Check(name=name, state="failed", detail=without_secrets(cause))


def _trials(recipe: Recipe, workspace: Workspace, has_recipe: bool) -> Iterator[tuple[str, Callable[[], str]]]:
    """The libraries are imported here, since threads that import the same modules can deadlock."""
    services = Services(workspace)
    if (url := os.environ.get(PREFECT.variable, "").rstrip("/")) and not services.serves(PREFECT, url):
        from reprise.flows.runtime.deployments import describe_access

        yield "prefect", partial(_prefect, url, partial(describe_access, workspace))
    if (uri := os.environ.get(MLFLOW.variable, "").rstrip("/")) and not services.serves(MLFLOW, uri):
        from reprise.artifacts.tracking.requirements import require_usable
        from reprise.artifacts.tracking.server import MlflowServer

        logging.getLogger("mlflow").setLevel(logging.ERROR)
        name = recipe.registered_name if has_recipe else None
        yield "mlflow", partial(_mlflow, uri, name, partial(require_usable, MlflowServer(uri), name))
    if os.environ.get(WEBHOOK_VARIABLE, "").strip():
        yield "webhook", _webhook
    if recipe.storage.uri:
        yield "object store", partial(_object_store, recipe.storage.uri)
    if recipe.image.prebuilt or recipe.image.repository:
        yield "image registry", partial(_registry, recipe.image)
    if not recipe.pool.is_local:
        yield f"{recipe.pool.kind} pool", partial(_pool, recipe, workspace.root)
    if has_recipe:
        yield from _inputs(recipe)


def _inputs(recipe: Recipe) -> Iterator[tuple[str, Callable[[], str]]]:
    for path in [recipe.model.path, *recipe.teachers]:
        if not Path(path).is_absolute():
            yield f"hub model {path}", partial(_hub_model, path)
    for phase_name, phase in recipe.each_phase().items():
        for source in phase.sources:
            if source.path.startswith(HUB_PREFIX):
                name = source.path.removeprefix(HUB_PREFIX)
                yield f"hub data {name}", partial(_hub_data, name, source.revision)
        if any(part.url for part in phase.reward.all_parts.values()):
            yield f"reward services {phase_name}".rstrip(), partial(_rewards, phase)


def _prefect(url: str, describe: Callable[[], str]) -> str:
    require_answer(PREFECT, url)
    return f"{without_credentials(url)} takes flows. {describe()}"


def _mlflow(uri: str, name: str | None, require_usable: Callable[[], list[str]]) -> str:
    require_answer(MLFLOW, uri)
    for warning in require_usable():
        raise _Caveat(warning)
    return f"{without_credentials(uri)} takes runs and their files" + f", and versions of `{name}`" * bool(name)


def _webhook() -> str:
    url = webhook_url() or ""

    def ask() -> None:
        try:
            httpx.head(url, timeout=10)
        except httpx.HTTPError as error:  # its text may have the URL
            problem = f"{WEBHOOK_VARIABLE} names a host that does not answer ({type(error).__name__})."
            raise service_error(problem, error) from None

    retried(ask)
    return "its host answers. No message was sent"


def _object_store(uri: str) -> str:
    ObjectStore(uri).require_writable()
    return f"{uri} can be written and read"


def _registry(image: Image) -> str:
    if image.prebuilt:
        return f"it has {pinned_reference(image.prebuilt, image.insecure_registry)}"
    Repository(image.repository or "", image.insecure_registry).require_pushable()
    return f"{image.repository} can be pushed to"


def _pool(recipe: Recipe, workspace: Path) -> str:
    POOLS[recipe.pool.kind].require_access(recipe, workspace)
    return "the cluster would take this run"


def _hub_model(path: str) -> str:
    require_on_hub(path)
    return "it can be downloaded"


def _hub_data(name: str, revision: str | None) -> str:
    return f"its {len(HubDataset(name, revision).files)} file(s) can be listed"


def _rewards(recipe: Recipe) -> str:
    if recipe.pool.is_local:
        check_services(recipe.reward)
        return "they answer"
    try:
        check_services(recipe.reward)
    except RepriseError as error:
        raise _Caveat(f"{error} The pool's nodes, which are the ones that ask, may fare better.") from None
    return "they answer this machine"
