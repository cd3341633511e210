"""`status`: reads the workspace, and needs no server."""

from argparse import Namespace
from contextlib import suppress

from reprise.artifacts.errors import InputError
from reprise.artifacts.workspace import Workspace
from reprise.flows.commands.outcome import Outcome
from reprise.flows.reports import Summary, describe_failure, describe_run, describe_runs


def status(arguments: Namespace) -> Outcome:
    workspace = Workspace.from_environment()
    if arguments.run:
        summary = _summary_of(arguments.run, workspace)
        failure = f"\n\n{describe_failure(summary)}" if summary["failure"] else ""
        return Outcome(summary, describe_run(summary) + failure)
    summaries, warnings = workspace.summaries()
    return Outcome({"runs": summaries}, describe_runs(summaries), problem="\n".join(warnings))


def _summary_of(name: str, workspace: Workspace) -> Summary:
    """A rehearsal is in no list, but is shown to whoever names it."""
    try:
        return workspace.find_run(name).summary()
    except InputError:
        from reprise.flows.rehearsals import rehearsal_summary, rehearsals_in

        with suppress(InputError):
            return rehearsal_summary(rehearsals_in(workspace).find_run(name))
        raise
