"""Runs that follow each other on a schedule: never two at once, and none that would only repeat the last."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.chat_template import read_chat_template
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.files.locks import locked
from reprise.artifacts.files.model_files import locate_model, model_digest
from reprise.artifacts.store.runs import Run
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.pools.base import pool_lease
from reprise.tasks.base.user_functions import UserFunctions, functions_digest


class Skipped(Exception):
    """The run has nothing to do, for the reason given."""


@contextmanager
def series_lock(workspace: Workspace, run: Run, *, may_skip: bool) -> Iterator[None]:
    with ExitStack() as stack:
        if series := run.record.series:
            try:
                stack.enter_context(locked(workspace.series / digest_of(series)[:16], wait=False))
                # A flow that was killed has let go of the lock, and its job trains on.
                busy = [each.id for each in _others(workspace, run) if pool_lease(each.cluster_folder).is_wanted()]
                problem = f"The job of run {busy[0]} is still running." if busy else None
            except BlockingIOError:
                problem = f"Another run of `{series}` is still running."
            if problem:
                raise Skipped(problem) if may_skip else InputError(f"{problem} Wait for it, or cancel it.")
        yield


def series_digests_of(workspace: Workspace, run: Run) -> dict[str, str]:
    """The digests of the inputs whose change makes a series train again. Reprise's own version is not among them."""
    recipe, snapshots = run.record.recipe, run.record.snapshots
    functions = [UserFunctions(each) for each in recipe.each_phase().values()]

    def digest(model: str) -> str:
        return model_digest(locate_model(run.pinned(model)), workspace.digests)

    template = recipe.model.chat_template
    is_unversioned = any(own.has_unversioned_reward for own in functions)
    return {
        "the recipe": digest_of(recipe.model_dump(mode="json", exclude={"retention"}, exclude_defaults=True)),
        "the base model": digest(recipe.model.path),
        **({"the chat template": digest_of(read_chat_template(template))} if template else {}),
        **{f"the teacher {each}": digest(each) for each in recipe.teachers},
        **({"possibly the reward, which has no `version`": run.id} if is_unversioned else {}),
        "your own functions": functions_digest(functions),
        **{path: snapshot.parent.name for path, snapshot in snapshots.items()},
    }


def require_changes(workspace: Workspace, run: Run) -> str:
    """Says what has changed since the last completed run of the series, or raises Skipped."""
    last = next((each for each in _others(workspace, run) if each.record.progress.state == "completed"), None)
    if last is None:
        return "no run of the series has completed yet"
    changed = [
        name for name, digest in run.record.series_digests.items() if last.record.series_digests.get(name) != digest
    ]
    if champion := run.record.champion:
        # The last run's own champion is no change, or a series would retrain on the same data for ever.
        started, verdict = last.record.champion, last.record.progress.verdict
        if champion.version not in (started and started.version, verdict.version if verdict else ""):
            changed.append("the champion")
    if not changed:
        raise Skipped(f"Nothing has changed since run {last.id}.")
    return f"since run {last.id}, these have changed: {', '.join(changed)}"


def _others(workspace: Workspace, run: Run) -> list[Run]:
    """Newest first."""
    return [each for each in workspace.all_runs()[0] if each.record.series == run.record.series and each.id != run.id]
