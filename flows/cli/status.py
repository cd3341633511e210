"""`reprise status`, `runs` and `scale`: they need only the workspace, and no server."""

import time
from argparse import Namespace
from contextlib import suppress
from fnmatch import fnmatchcase

from reprise.artifacts.errors import InputError
from reprise.artifacts.formats.jobs import Attempt, Scale
from reprise.artifacts.formats.manifests import LOGS
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.pools.placement import Devices
from reprise.flows.cli.outcome import Outcome
from reprise.flows.runtime.labels import parsed_tag
from reprise.flows.runtime.summaries import Summary, describe_failure, describe_run, describe_runs, run_row, table_lines


def status(arguments: Namespace) -> Outcome:
    workspace = Workspace.from_environment()
    if arguments.run:
        summary = _summary_of(arguments.run, workspace)
        failure = f"\n\n{describe_failure(summary)}" if summary["failure"] else ""
        return Outcome(summary, describe_run(summary) + failure)
    summaries, warnings = workspace.summaries()
    return Outcome({"runs": summaries}, describe_runs(summaries), problem="\n".join(warnings))


def runs(arguments: Namespace) -> Outcome:
    workspace, tags = Workspace.from_environment(), dict(map(parsed_tag, arguments.tags))
    sweep = workspace.find_run(arguments.sweep).id if arguments.sweep else None
    summaries, warnings = workspace.summaries()

    def matches(run: Summary) -> bool:
        text = " ".join(filter(None, [run["name"], run["note"]])).lower()
        return all(
            [
                run["parent"] == sweep,  # a sweep stands for its trials
                not arguments.name or fnmatchcase(run["name"] or "", arguments.name),
                all(key in run["tags"] and value in (None, run["tags"][key]) for key, value in tags.items()),
                arguments.state in (None, run["state"]),
                arguments.series in (None, run["series"]),
                arguments.trial in (None, run["trial"]),
                not arguments.promoted or run["promoted"],
                arguments.days is None or run["created"] > time.time() - arguments.days * 24 * 3600,
                (arguments.text or "").lower() in text,
            ]
        )

    found = list(filter(matches, summaries))
    text = "\n".join(table_lines(f"{len(found)} run(s)", list(map(run_row, found)))).strip()
    return Outcome({"runs": found}, text or "No run matches.", problem="\n".join(warnings))


def _summary_of(name: str, workspace: Workspace) -> Summary:
    """Rehearsals are not listed with the runs, but can be shown by their id."""
    try:
        return workspace.find_run(name).summary()
    except InputError:
        from reprise.flows.runtime.rehearsals import rehearsal_summary, rehearsals_in

        with suppress(InputError):
            return rehearsal_summary(rehearsals_in(workspace).find_run(name))
        raise


def scale(arguments: Namespace) -> Outcome:
    run, replicas = Workspace.from_environment().find_run(arguments.run), arguments.replicas
    if replicas < 1:
        raise InputError(f"A run needs at least one replica, and {replicas} were asked for.")
    stages, phases = run.summary()["stages"], run.record.recipe.each_phase()
    phase = next((name for name in phases if stages.get(f"train.{name}", {}).get("state") == "running"), None)
    train, recipe = (stages[f"train.{phase}"], phases[phase]) if phase else (stages.get("train", {}), run.recipe)
    logs = run.folder / "train" / (train.get("fingerprint") or "") / LOGS
    if train.get("state") != "running" or not Attempt.count(logs):
        raise InputError(f"Run {run.id} is not training now. Set `rollout.replicas` when you start or retry it.")
    if recipe.algorithm.is_supervised:
        raise InputError(f"Run {run.id} is in supervised fine-tuning, which has no replicas.")
    Devices.of(recipe).require_room_for(replicas)
    Scale(replicas=replicas).write(Attempt.numbered(logs, Attempt.count(logs)).scale)
    return Outcome({"run": run.id, "replicas": replicas}, f"Run {run.id} is changing its replicas to {replicas}.")
